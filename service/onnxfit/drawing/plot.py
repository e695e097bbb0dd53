"""Plots curves as SVG, in panels that share their x axis. The SVG has no scripts, links or style sheets."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxfit.drawing.axes import Axis, counting_axis, value_axis
from onnxfit.drawing.picture import FAINT_INK, INK, PAPER
from onnxfit.drawing.text import caption, text_width, xml_text
from onnxfit.drawing.thinning import thinned

_WIDTH, _MARGIN, _GUTTER, _TICK_ROOM = 880, 24, 32, 56
_MAIN_HEIGHT, _SMALL_HEIGHT = 280, 120
_TEXT_SIZE, _LINE_HEIGHT, _SWATCH = 11, 18, 16
_TICK_GAP_X, _TICK_GAP_Y = 75, 30
_DOT_GAP = 24  # points are marked where they have this much room
_GRID, _BASELINE = "#e8eaee", "#9aa1ad"
# Okabe and Ito's colours, which stay apart for colour-blind readers.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_STROKES = [(colour, dashes) for dashes in ("none", "6 4", "1 4") for colour in _COLOURS]


@dataclass(frozen=True)
class Series:
    """One curve."""

    name: str
    x: NDArray[Any]  # rising whole numbers
    y: NDArray[Any]  # what is not finite leaves a gap


@dataclass(frozen=True)
class Panel:
    """Curves that share a y axis."""

    title: str
    series: Sequence[Series]
    log: bool = True  # where all values are positive
    first_colour: int = 0

    def styled(self) -> Iterator[tuple[Series, str, str]]:
        """Each series with its colour and its dashes."""
        for number, series in enumerate(self.series, self.first_colour):
            yield series, *_STROKES[number % len(_STROKES)]


@dataclass(frozen=True)
class _Area:
    """The rectangle that a panel's lines fill."""

    left: float
    top: float
    width: float
    height: float
    x_axis: Axis
    y_axis: Axis

    def x(self, values: Any) -> Any:
        return self.left + self.width * self.x_axis.share(values)

    def y(self, values: Any) -> Any:
        return self.top + self.height * (1 - self.y_axis.share(values))


def plot_svg(title: str, x_name: str, panels: Sequence[Panel]) -> str:
    """Plot the panels as one SVG document. The first is large, and the others follow in pairs."""
    ends = []
    for panel in panels:
        for series in panel.series:
            if len(series.x):
                ends += [float(series.x[0]), float(series.x[-1])]
    x_range = min(ends, default=0), max(ends, default=0)
    parts = [_text(caption(title), _MARGIN, _MARGIN + 12, f'font-size="16" font-weight="bold" fill="{INK}"')]
    top = _MARGIN + 28
    pairs = [panels[start : start + 2] for start in range(1, len(panels), 2)]
    for number, row in enumerate([panels[:1], *pairs]):
        width = (_WIDTH - 2 * _MARGIN - _GUTTER * (len(row) - 1)) / len(row)
        height = _SMALL_HEIGHT if number else _MAIN_HEIGHT
        legends = [_legend(panel, width) for panel in row]
        head = _LINE_HEIGHT * (1 + max(lines for _, lines in legends)) + 12
        for column, (panel, (legend, _)) in enumerate(zip(row, legends, strict=True)):
            area = _area(panel, x_range, head, width, height)
            parts += [f'<g transform="translate({_MARGIN + column * (width + _GUTTER):g} {top})">', legend]
            parts += [*_panel(panel, area, x_name), "</g>"]
        top += head + height + 56
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{top}" viewBox="0 0 {_WIDTH} {top}" '
            f'font-family="Helvetica, Arial, sans-serif" font-size="{_TEXT_SIZE}" fill="{FAINT_INK}" '
            'stroke-linejoin="round" stroke-linecap="round">',
            f'<title>{xml_text(title)}</title><rect width="{_WIDTH}" height="{top}" fill="{PAPER}"/>',
            *parts,
            "</svg>\n",
        ]
    )


def _area(panel: Panel, x_range: tuple[float, float], top: float, width: float, height: float) -> _Area:
    finite = (series.y[np.isfinite(series.y)] for series in panel.series)
    ends = [float(end) for values in finite if len(values) for end in (values.min(), values.max())]
    y_axis = Axis(0, 1, {})
    if ends:
        y_axis = value_axis(min(ends), max(ends), int(height / _TICK_GAP_Y), panel.log)
    inner = width - _TICK_ROOM - 12  # the last label on the x axis sticks out
    return _Area(_TICK_ROOM, top, inner, height, counting_axis(*x_range, round(inner / _TICK_GAP_X)), y_axis)


def _panel(panel: Panel, area: _Area, x_name: str) -> Iterator[str]:
    scale = f'<tspan dx="8" font-size="{_TEXT_SIZE}" font-weight="normal" fill="{FAINT_INK}">log scale</tspan>'
    yield (
        f'<text y="13" font-size="13" font-weight="bold" fill="{INK}">'
        f"{xml_text(caption(panel.title))}{scale if area.y_axis.log else ''}</text>"
    )
    middle, bottom = area.left + area.width / 2, area.top + area.height
    for tick, label in area.y_axis.ticks.items():
        yield f'<path d="M{area.left} {area.y(tick):.1f}h{area.width:g}" stroke="{_GRID}"/>'
        yield _text(label, area.left - 8, area.y(tick) + 4, 'text-anchor="end"')
    yield f'<path d="M{area.left} {bottom}h{area.width:g}" stroke="{_BASELINE}"/>'
    for tick, label in area.x_axis.ticks.items():
        yield f'<path d="M{area.x(tick):.1f} {bottom}v4" stroke="{_BASELINE}"/>'
        yield _text(label, area.x(tick), bottom + 17, 'text-anchor="middle"')
    yield _text(x_name, middle, bottom + 33, 'text-anchor="middle"')
    if not area.y_axis.ticks:
        yield _text("No values to show", middle, area.top + area.height / 2, 'text-anchor="middle"')
    for series, colour, dashes in panel.styled():
        yield _line(series, area, colour, dashes)


def _line(series: Series, area: _Area, colour: str, dashes: str) -> str:
    kept = thinned(series.y, int(area.width))
    points = zip(np.isfinite(series.y[kept]), area.x(series.x[kept]), area.y(series.y[kept]), strict=True)
    runs = [[(x, y) for _, x, y in run] for finite, run in groupby(points, key=lambda point: point[0]) if finite]
    path = "".join("M" + "L".join(f"{x:.1f} {y:.1f}" for x, y in run) for run in runs)
    has_room = len(kept) * _DOT_GAP <= area.width
    dots = []
    for run in runs:
        if has_room or len(run) == 1:  # a point between two gaps has no line to show it
            dots += run
    return (
        f'<g fill="{colour}"><title>{xml_text(series.name)}</title>'
        f'<path d="{path}" fill="none" stroke="{colour}" stroke-width="1.75" stroke-dasharray="{dashes}"/>'
        + "".join(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="2.5"/>' for x, y in dots)
        + "</g>"
    )


def _legend(panel: Panel, width: float) -> tuple[str, int]:
    """Lay out a panel's legend. Returns its markup, and how many lines it takes."""
    parts, left, line = [], 0.0, 1
    for series, colour, dashes in panel.styled():
        name = caption(series.name)
        room = _SWATCH + 6 + text_width(name, _TEXT_SIZE)
        if left and left + room > width:
            left, line = 0, line + 1
        baseline = 13 + line * _LINE_HEIGHT
        stroke = f'stroke="{colour}" stroke-width="2.5" stroke-dasharray="{dashes}"'
        parts += [f'<path d="M{left + 1:.1f} {baseline - 4}h{_SWATCH - 1}" {stroke}/>']
        parts += [_text(name, left + _SWATCH + 6, baseline, f'fill="{INK}"')]
        left += room + 14
    return "".join(parts), line


def _text(text: str, x: float, baseline: float, attributes: str) -> str:
    return f'<text x="{x:.1f}" y="{baseline:.1f}" {attributes}>{xml_text(text)}</text>'
