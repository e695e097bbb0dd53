"""Shows a dataset's images as they are stored. It needs no torch."""

from pathlib import Path

import numpy as np
from PIL import Image

from onnxfit.data import boxes
from onnxfit.data.columns import ColumnDataset, open_dataset
from onnxfit.data.images.files import open_upright
from onnxfit.data.lazy import Array, FileColumn
from onnxfit.data.parts import Part
from onnxfit.data.preview import cell
from onnxfit.drawing.annotations import Legend, encoded, thumbnail
from onnxfit.errors import InvalidInput
from onnxfit.schemas.galleries import Annotation, GalleryItem
from onnxfit.schemas.tasks import ShowDataset
from onnxfit.tasks.galleries.pages import rows_on, write_page

_MOST_COLUMNS_IN_A_LABEL = 3


@ShowDataset.implementation
def show_dataset(task: ShowDataset) -> Path:
    stored = StoredImages(open_dataset(task.file))
    rows, legend = stored.rows_of(task.part), stored.legend()
    items = []
    for row in rows_on(task.page, rows).tolist():
        item, size = stored.item_of(row, open_upright(stored.images[row]))
        item.truth.label = stored.label_of(row)
        if objects := stored.first("boxes"):
            item.truth.boxes = [
                legend.box(corners, objects.facts["classes"][label], is_crowd=bool(is_crowd))
                for corners, label, is_crowd in boxes.unpack(objects[row])
            ]
        if (masks := stored.first("mask")) and masks[row]:
            item.truth.mask = legend.overlay(np.asarray(open_upright(masks[row])), masks.facts["classes"], size)
        items.append(item)
    return write_page(task.page, len(rows), items, legend, [], task.scratch)


class StoredImages:
    """A dataset's first column of images, with what the dataset says of each. Raises `InvalidInput` if it has none."""

    def __init__(self, dataset: ColumnDataset) -> None:
        self._dataset = dataset
        if not (images := self.first("image")):
            raise InvalidInput("This dataset has no image files, so there are none to show.", "no_images")
        self.images = images
        self.column = next(name for name, column in dataset.columns.items() if column is images)

    def first(self, kind: str) -> FileColumn | None:
        """Find the first column of files of this kind."""
        files = (column for column in self._dataset.columns.values() if isinstance(column, FileColumn))
        return next((column for column in files if column.kind == kind), None)

    def legend(self) -> Legend:
        """Start a legend, in which the dataset's classes have their colours."""
        classes = []
        if objects := self.first("boxes"):
            classes += objects.facts["classes"]
        if masks := self.first("mask"):
            classes += masks.facts["classes"][1:]  # the first is left clear
        return Legend(classes)

    def rows_of(self, part: str | None) -> Array:
        """List the rows that have an image, in one part or in all."""
        is_shown = ~self.images.missing()
        if part:
            parts = self._dataset.parts
            if parts is None or Part[part.upper()] not in parts:
                raise InvalidInput(f"This dataset has no {part} part.", "unknown_part")
            is_shown &= parts == Part[part.upper()]
        return np.flatnonzero(is_shown)

    def item_of(self, row: int, image: Image.Image) -> tuple[GalleryItem, tuple[int, int]]:
        """Make a row's item from its picture, with no annotation yet. Also returns the size to draw its masks at."""
        small = thumbnail(image)
        item = GalleryItem(
            row=row + 1,
            name=self._dataset.file_name_of(row),
            part=self._dataset.part_of(row),
            width=image.width,
            height=image.height,
            image=encoded(small),
            truth=Annotation(),
        )
        return item, small.size

    def label_of(self, row: int) -> str | None:
        """Give a row's label, or in a table with several other columns, the values of the first few."""
        columns = self._dataset.as_uploaded
        names = [name for name, column in columns.items() if not isinstance(column, FileColumn) and column.ndim == 1]
        values = {name: cell(columns[name], row) for name in names[:_MOST_COLUMNS_IN_A_LABEL]}
        prefixes = {name: f"{name}: " if len(names) > 1 else "" for name in values}
        return ", ".join(f"{prefixes[name]}{value}" for name, value in values.items() if value is not None) or None
