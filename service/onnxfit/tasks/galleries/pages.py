"""What the galleries share: which rows are on a page, a model's input as a picture, and the file that is sent."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from onnxfit import spec
from onnxfit.data import boxes
from onnxfit.data.lazy import Array
from onnxfit.drawing.annotations import Legend
from onnxfit.drawing.contact_sheet import contact_sheet
from onnxfit.schemas.descriptions import Notice
from onnxfit.schemas.galleries import Box, Gallery, GalleryItem, PageOfImages


def rows_on(page: PageOfImages, rows: Array) -> Array:
    """Pick a page's rows. They are shuffled, since a dataset is often sorted by class."""
    shuffled = np.random.default_rng(0).permutation(rows)
    return shuffled[page.start : page.start + page.limit]


def input_as_image(values: Array, settings: spec.Image) -> Image.Image:
    """Undo the normalisation, the layout and the channel order of one row of a model's input."""
    if settings.layout == "nchw":
        values = values.transpose(1, 2, 0)
    pixels = (values * np.array(settings.std) + np.array(settings.mean)) / np.array(settings.scale)
    if settings.channels == "bgr":
        pixels = pixels[..., ::-1]
    if settings.channels == "grey":
        pixels = pixels[..., 0]
    return Image.fromarray(pixels.round().clip(0, 255).astype(np.uint8))


def true_boxes(objects: Array, classes: Sequence[object], legend: Legend) -> list[Box]:
    """Describe one row's objects, given as a loss takes them."""
    return [
        legend.box(each[boxes.CORNERS], classes[int(each[boxes.LABEL])], is_crowd=bool(each[boxes.IS_CROWD]))
        for each in objects
        if each[boxes.LABEL] != boxes.NO_OBJECT
    ]


def write_page(
    page: PageOfImages, total: int, items: list[GalleryItem], legend: Legend, notes: list[Notice], scratch: Path
) -> Path:
    """Write the items as JSON or as a contact sheet. `total` counts the images of all pages."""
    end = page.start + page.limit
    next_cursor = str(end) if end < total else None
    gallery = Gallery(items=items, next_cursor=next_cursor, total=total, legend=legend.entries(), notes=notes)
    path = scratch / "gallery"
    if page.format == "json":
        path.write_bytes(gallery.model_dump_json().encode())
    else:
        contact_sheet(gallery).save(path, "PNG", compress_level=3)
    return path
