"""Columns that move with a column of images: its boxes, its masks, and the mask of its padding."""

import numpy as np
from PIL import Image

from onnxfit.data import boxes, masks
from onnxfit.data.images.decoded import DecodedImages, PlacedColumn
from onnxfit.data.images.files import open_upright
from onnxfit.data.images.placement import MOST_RESIZED_PIXELS, Size, Span
from onnxfit.data.images.transform import Resized
from onnxfit.data.lazy import Array, FileColumn

_LEAST_VISIBLE_SHARE = 0.2  # of a box's area
_TOTALS = ("rows", "counts")


class PlacedBoxes(PlacedColumn):
    """Each image's objects, as `data/boxes.py` describes them for a loss. Those that are in view come first."""

    files: FileColumn

    def __init__(self, files: FileColumn, images: DecodedImages) -> None:
        shape = len(files), max(files.facts["most"], 1), boxes.FIELDS
        super().__init__(images.transform, np.dtype(np.float32), shape)
        self.files, self.images = files, images

    def _make(self, row: int) -> Array:
        made = np.zeros(self.shape[1:], self.dtype)
        made[:, boxes.LABEL] = boxes.NO_OBJECT
        objects = boxes.unpack(self.files[row])
        if not len(objects):
            return made

        placement = self._placement(row, self.images.original_size(row))
        corners = objects["corners"].astype(np.float64)
        visible_share = np.ones(len(objects))
        for edges, span in ((corners[:, 0::2], placement.across), (corners[:, 1::2], placement.down)):
            whole = (edges[:, 1] - edges[:, 0]) * span.length / span.side
            edges[:] = span.moved(edges)
            visible_share *= (edges[:, 1] - edges[:, 0]) / np.maximum(whole, 1e-12)
        # What is left of a crowd is still a crowd.
        is_kept = visible_share > np.where(objects["is_crowd"], 0, _LEAST_VISIBLE_SHARE)

        kept = made[: is_kept.sum()]
        kept[:, boxes.CORNERS] = corners[is_kept]
        kept[:, boxes.LABEL] = objects["label"][is_kept]
        kept[:, boxes.IS_CROWD] = objects["is_crowd"][is_kept]
        return made


class PlacedMasks(PlacedColumn):
    """The class number of each pixel of the model's input. Padding, and pixels stored as 255, get `ignored`."""

    files: FileColumn

    def __init__(self, files: FileColumn, images: DecodedImages, ignored: int) -> None:
        super().__init__(images.transform, np.dtype(np.int16), (len(files), *images.transform.crop))
        self.files, self.images, self.ignored = files, images, ignored
        self._numbers: list[int] | None = None  # the new class number for each stored one

    def take_classes_of(self, other: FileColumn) -> None:
        """Number the classes as another column of masks does, if the values that were uploaded tell how."""
        facts = self.files.facts
        if (numbers := masks.numbers_in(facts, other.facts)) is None:
            return
        self._numbers = numbers + [masks.IGNORED] * (256 - len(numbers))
        count = len(other.facts["classes"])
        totals = {key: np.bincount(numbers, facts[key], count)[:count].astype(int).tolist() for key in _TOTALS}
        facts = other.facts | totals | {"shape": facts["shape"]}
        self.files = FileColumn(masks.KIND, self.files.offsets, self.files.content, facts)

    def _make(self, row: int) -> Array:
        mask, original_size = self.images.kept.get(self.files, row, self._decode)
        placement = self._placement(row, original_size)
        made = np.full(self.shape[1:], masks.IGNORED, self.dtype)
        made[placement.on_input] = placement.visible(mask, Image.Resampling.NEAREST)
        made[made == masks.IGNORED] = self.ignored
        return made

    def _decode(self, content: bytes) -> Resized:
        mask = open_upright(content)
        if self._numbers:
            mask = mask.point(self._numbers)
        original_size = mask.height, mask.width
        height, width = self.transform.resized(original_size)
        # Taking the nearest pixel twice would make edges ragged, so a random scaling starts from the whole mask.
        if not self.transform.random_scale and height * width <= MOST_RESIZED_PIXELS:
            mask = mask.resize((width, height), Image.Resampling.NEAREST)
        return Resized(mask, original_size)


class RealPixels(PlacedColumn):
    """1 where the model's input shows the image, and 0 on the padding. Its `size` may differ from the input's."""

    def __init__(self, images: DecodedImages, size: Size) -> None:
        super().__init__(images.transform, np.dtype(np.uint8), (len(images), *size))
        self.images = images
        self.files = images.files

    def _make(self, row: int) -> Array:
        down, across = self._placement(row, self.images.original_size(row))
        return np.outer(_covered(down, self.shape[1]), _covered(across, self.shape[2]))


def _covered(span: Span, cells: int) -> Array:
    """Divide the input's side into cells, and tell which show any of the image."""
    starts = np.arange(cells) * span.side
    return np.asarray((starts < span.on_input.stop * cells) & (starts + span.side > span.on_input.start * cells))
