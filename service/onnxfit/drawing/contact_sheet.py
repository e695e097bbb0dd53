"""Draws a gallery as one picture: its images in a grid, under their legend."""

import posixpath
import textwrap

from anyascii import anyascii
from PIL import Image, ImageDraw, ImageFont, ImageOps

from onnxfit.drawing.annotations import decoded
from onnxfit.schemas.galleries import Annotation, Box, Gallery, GalleryItem

_CELL, _GAP, _LINE = 360, 12, 20  # in pixels
_COLUMNS = 3  # which the truth, before and after fill
_WIDTH = _COLUMNS * (_CELL + _GAP) + _GAP
_LETTERS_IN_A_LINE, _LETTERS_IN_A_NAME = 150, 28
_MOST_BOXES_NAMED = 12  # the names of more would hide the image
_INK = "#1a2230"
_FONT = ImageFont.load_default(13)


def contact_sheet(gallery: Gallery) -> Image.Image:
    """Draw a page. Each image has one cell, or for a job, a row of three."""
    colours = {entry.name: entry.colour for entry in gallery.legend}
    cells = [_cell(item, title, shown, colours) for item in gallery.items for title, shown in _views(item)]
    rows = [cells[start : start + _COLUMNS] for start in range(0, len(cells), _COLUMNS)]
    heights = [max(cell.height for cell in row) + _GAP for row in rows]
    heading = _heading(gallery)

    sheet = Image.new("RGB", (_WIDTH, heading.height + sum(heights)), "white")
    sheet.paste(heading)
    top = heading.height
    for row, height in zip(rows, heights, strict=True):
        for column, cell in enumerate(row):
            sheet.paste(cell, (_GAP + column * (_CELL + _GAP), top))
        top += height
    return sheet


def _views(item: GalleryItem) -> list[tuple[str, Annotation]]:
    """The title and the annotation of each of an image's cells."""
    name = _short(posixpath.basename(item.name)) if item.name else f"Row {item.row}"
    if item.part:
        name += f" ({item.part})"
    if item.before and item.after:
        return [(f"Truth of {name}", item.truth), ("Before", item.before), ("After", item.after)]
    return [(name, item.truth)]


def _heading(gallery: Gallery) -> Image.Image:
    """The notes, and under them the legend."""
    lines = [line for note in gallery.notes for line in textwrap.wrap(note.detail, _LETTERS_IN_A_LINE)]
    left, top = _GAP, _GAP + len(lines) * _LINE
    places = []
    for entry in gallery.legend:
        width = _LINE + round(_FONT.getlength(_short(entry.name))) + 2 * _GAP
        if left + width > _WIDTH:
            left, top = _GAP, top + _LINE
        places.append((left, top))
        left += width

    heading = Image.new("RGB", (_WIDTH, top + bool(places) * _LINE + _GAP // 2), "white")
    pen = ImageDraw.Draw(heading)
    for number, line in enumerate(lines):
        pen.text((_GAP, _GAP + number * _LINE), line, _INK, _FONT)
    for entry, (left, top) in zip(gallery.legend, places, strict=True):
        pen.rectangle((left, top + 2, left + 12, top + 14), entry.colour, entry.colour or _INK)
        pen.text((left + _LINE, top), _short(entry.name), _INK, _FONT)
    return heading


def _cell(item: GalleryItem, title: str, annotation: Annotation, colours: dict[str, str | None]) -> Image.Image:
    """One image with one annotation, under its title."""
    image = decoded(item.image).convert("RGBA")
    if annotation.mask:
        image.alpha_composite(decoded(annotation.mask))
    scale = _CELL / max(image.size)
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    image = image.resize(size, Image.Resampling.NEAREST if scale > 2 else Image.Resampling.BICUBIC)
    boxes = annotation.boxes or []
    for box in reversed(boxes):  # so that the best lies on top
        _draw_box(image, box, colours[box.label], is_named=len(boxes) <= _MOST_BOXES_NAMED)

    cell = ImageOps.expand(image.convert("RGB"), (0, _LINE, _CELL - image.width, 0), "white")
    if annotation.label is not None:
        title += f": {_short(annotation.label)}"
    ImageDraw.Draw(cell).text((0, 1), title, _INK, _FONT)
    return cell


def _draw_box(image: Image.Image, box: Box, colour: str | None, is_named: bool) -> None:
    pen = ImageDraw.Draw(image)
    left, right = sorted(share * (image.width - 1) for share in box.corners[0::2])
    top, bottom = sorted(share * (image.height - 1) for share in box.corners[1::2])
    pen.rectangle((left, top, right, bottom), outline=colour, width=1 if box.is_crowd else 2)
    if not is_named:
        return
    text = _short(box.label)
    if box.score is not None:
        text += f" {box.score:.2f}"
    pen.rectangle((left, top, left + _FONT.getlength(text) + 5, top + 16), colour)
    pen.text((left + 3, top), text, "black", _FONT)


def _short(name: str) -> str:
    """Fit a user's text into a part of one line. It is transliterated, since Pillow's own font has little but ASCII."""
    line = " ".join(anyascii(name).split())
    if len(line) <= _LETTERS_IN_A_NAME:
        return line
    return f"{line[: _LETTERS_IN_A_NAME - 3]}..."
