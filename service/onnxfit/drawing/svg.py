"""Draws a picture as SVG. It has no scripts, links or style sheets, so it shows under the strictest content policy."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

from onnxfit.drawing.layers import Layers, Slot, TooLargeToDraw, layered
from onnxfit.drawing.picture import FAINT_INK, INK, LINE, PAPER, Box, Picture
from onnxfit.drawing.placement import place
from onnxfit.drawing.text import caption, text_width, xml_text

MOST_BOXES = 10_000
_TITLE_SIZE, _TITLE_WIDTH, _TEXT_SIZE = 12, 13.5, 10  # bold letters are as wide as larger ones
_TITLE_HEIGHT, _LINE_HEIGHT = 26, 14
_MARGIN, _PADDING, _ARROW, _PORT_GAP = 24, 12, 6, 18
_SHELF_WIDTH = 1000


@dataclass(frozen=True)
class _Figure:
    """Markup that fills a rectangle from the origin."""

    width: float
    height: float
    markup: str

    def at(self, left: float, top: float) -> str:
        return f'<g transform="translate({left:.1f} {top:.1f})">{self.markup}</g>\n'


def to_svg(picture: Picture) -> str:
    """Lay out and draw a picture. Raises `TooLargeToDraw` past `MOST_BOXES` boxes or `layers.MOST_SLOTS` slots."""
    if (count := sum(1 for _ in picture.walk())) > MOST_BOXES:
        raise TooLargeToDraw(f"it has {count:,} boxes, and the limit is {MOST_BOXES:,}")
    figure = _picture(picture)
    width, height = round(figure.width + 2 * _MARGIN), round(figure.height + 2 * _MARGIN)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        f'font-family="Helvetica, Arial, sans-serif" font-size="{_TEXT_SIZE}" text-anchor="middle" '
        f'fill="{FAINT_INK}">\n<title>{xml_text(picture.title)}</title>\n'
        f'<rect width="{width}" height="{height}" fill="{PAPER}"/>\n{figure.at(_MARGIN, _MARGIN)}</svg>\n'
    )


def _picture(picture: Picture) -> _Figure:
    """Draw the boxes that have edges, and the others in rows below them."""
    joined = {box for edge in picture.edges for box in (edge.source, edge.target)}
    flow = _flow(layered(picture.edges))
    shelves: list[list[_Figure]] = []
    for figure in (_box(box) for box in picture.boxes if box not in joined):
        if not shelves or sum(each.width + _PADDING for each in shelves[-1]) + figure.width > _SHELF_WIDTH:
            shelves.append([])
        shelves[-1].append(figure)
    rows = [_side_by_side(shelf) for shelf in shelves]
    if joined:
        rows.insert(0, flow)
    return _stacked(rows, _MARGIN)


def _flow(layers: Layers) -> _Figure:
    """Measure, place and draw the boxes and labels of a layered graph, with the lines between them."""
    figures = {}
    for slot in chain.from_iterable(layers):
        if slot.box:
            figure = _box(slot.box)
        elif slot.label:
            figure = _label(slot.label)
        else:
            continue
        figures[slot] = figure
        slot.width, slot.height = figure.width, figure.height
    width, height = place(layers)
    placed = (figure.at(slot.x - slot.width / 2, slot.y - slot.height / 2) for slot, figure in figures.items())
    return _Figure(width, height, "".join([*_lines(layers), *placed]))


def _lines(layers: Layers) -> Iterator[str]:
    """Draw the lines that come to each box, and their arrowheads."""
    reaches = [max((slot.height for slot in layer), default=0) / 2 for layer in layers]
    drawn: set[Slot] = set()
    for target in chain.from_iterable(layers):
        if not target.box or not target.above:
            continue
        lines, heads = [], []
        tip = target.y - target.height / 2
        step = min(_PORT_GAP, target.width / (len(target.above) + 1))
        for port, upper in enumerate(sorted(target.above, key=lambda slot: slot.x)):
            x = target.x + step * (port - (len(target.above) - 1) / 2)
            heads.append(f"M{x:.1f} {tip:.1f}l-3.5 -{_ARROW}h7z")
            lines.append(f"M{x:.1f} {tip - _ARROW:.1f}")
            lines += _climb(x, min(target.y - reaches[target.layer], tip - _ARROW), upper, reaches, drawn)
        yield f'<path d="{"".join(lines)}" fill="none" stroke="{LINE}"/><path d="{"".join(heads)}" fill="{LINE}"/>\n'


def _climb(x: float, y: float, slot: Slot, reaches: list[float], drawn: set[Slot]) -> Iterator[str]:
    """Yield path commands up through `slot`, to the line's source or to a part of it that is already drawn."""
    while True:
        if abs(slot.x - x) > 0.05:
            end = slot.y + reaches[slot.layer]
            yield f"V{y:.1f}C{x:.1f} {(y + end) / 2:.1f} {slot.x:.1f} {(y + end) / 2:.1f} {slot.x:.1f} {end:.1f}"
        if slot.box or slot in drawn:
            yield f"V{slot.y:.1f}"
            return
        drawn.add(slot)
        x, y, slot = slot.x, slot.y - reaches[slot.layer], slot.above[0]


def _label(label: str) -> _Figure:
    text = caption(label)
    width = text_width(text, _TEXT_SIZE)
    ground = f'<rect width="{width:.1f}" height="{_LINE_HEIGHT}" fill="{PAPER}"/>'
    return _Figure(width, _LINE_HEIGHT, ground + _text(text, width / 2, 10.5))


def _box(box: Box) -> _Figure:
    title, lines = caption(box.title), [caption(line) for line in box.lines]
    insets = _side_by_side([_inset(inset, box.tone.border) for inset in box.insets])
    widths = [text_width(title, _TITLE_WIDTH), *(text_width(line, _TEXT_SIZE) for line in lines), insets.width, 28]
    width = max(widths) + 2 * _PADDING
    head = _TITLE_HEIGHT + _LINE_HEIGHT * len(lines)
    height: float = head
    if box.insets:
        height += insets.height + _PADDING
    parts = [
        f"<title>{xml_text(box.tooltip or box.title)}</title>",
        _frame(width, height, _TITLE_HEIGHT / 2 if box.terminal else 4, box.tone.fill, box.tone.border),
        _text(title, width / 2, 17, f' font-size="{_TITLE_SIZE}" font-weight="bold" fill="{INK}"'),
        *(_text(line, width / 2, 17 + _LINE_HEIGHT * number) for number, line in enumerate(lines, 1)),
    ]
    if box.insets:
        parts.append(insets.at((width - insets.width) / 2, head))
    return _Figure(width, height, "".join(parts))


def _inset(picture: Picture, border: str) -> _Figure:
    content = _stacked([_label(picture.title), _picture(picture)], _PADDING / 2)
    width, height = content.width + 2 * _PADDING, content.height + 1.5 * _PADDING
    return _Figure(width, height, _frame(width, height, 3, PAPER, border) + content.at(_PADDING, _PADDING / 2))


def _frame(width: float, height: float, radius: float, fill: str, border: str) -> str:
    return f'<rect width="{width:.1f}" height="{height:.1f}" rx="{radius:g}" fill="{fill}" stroke="{border}"/>'


def _text(text: str, x: float, baseline: float, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{baseline:g}"{attributes}>{xml_text(text)}</text>'


def _side_by_side(figures: Iterable[_Figure]) -> _Figure:
    parts, left, height = [], 0.0, 0.0
    for figure in figures:
        parts.append(figure.at(left, 0))
        left = left + figure.width + _PADDING
        height = max(height, figure.height)
    return _Figure(max(left - _PADDING, 0), height, "".join(parts))


def _stacked(figures: list[_Figure], gap: float) -> _Figure:
    width = max((figure.width for figure in figures), default=0)
    parts, top = [], 0.0
    for figure in figures:
        parts.append(figure.at((width - figure.width) / 2, top))
        top += figure.height + gap
    return _Figure(width, max(top - gap, 0), "".join(parts))
