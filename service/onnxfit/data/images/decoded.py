"""Columns that decode images on demand, and keep some between epochs."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from onnxfit.data.images.files import upright_size
from onnxfit.data.images.placement import Placement, Size
from onnxfit.data.images.transform import ImageTransform, Resized
from onnxfit.data.lazy import Array, FileColumn, LazyColumn
from onnxfit.data.media.prefetching import PrefetchedColumn
from onnxfit.random_streams import row_generator

MOST_BYTES_KEPT = 2**29
_BYTES_BESIDE_PIXELS = 1024  # what Python and Pillow need to hold one image


class KeptPixels:
    """Decoded images and masks, kept for later epochs in up to `MOST_BYTES_KEPT`.

    A file is kept when it is decoded for the second time, so a single pass over the data takes no memory. Nothing is
    evicted: an epoch reads every row once, so no row is more worth keeping than another.
    """

    def __init__(self) -> None:
        self._kept: dict[tuple[FileColumn, int], Resized | None] = {}  # None for a file that was decoded once
        self._room = MOST_BYTES_KEPT

    def get(self, files: FileColumn, row: int, decode: Callable[[bytes], Resized]) -> Resized:
        key = files, row
        if kept := self._kept.get(key):
            return kept
        decoded = decode(files[row])
        image = decoded.image
        size = image.width * image.height * (1 if image.mode == "L" else 4) + _BYTES_BESIDE_PIXELS
        # There is no lock, which a fork could inherit while it is held. A race only miscounts the room by an image.
        if size <= self._room and key in self._kept:
            self._room -= size
            self._kept[key] = decoded._replace(image=image.copy())  # a copy lets go of the file's bytes
        elif size <= self._room:
            self._kept[key] = None
        return decoded


class PlacedColumn(PrefetchedColumn):
    """A column whose rows follow their image's place on the model's input: the images, their boxes or their masks.

    `variation` is the seed and the epoch of random augmentation, if there is any.
    """

    def __init__(self, transform: ImageTransform, dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
        super().__init__(dtype, shape)
        self.transform = transform
        self.variation: tuple[int, int] | None = None

    @property
    def varies(self) -> bool:
        return self.transform.moves

    def varied(self, seed: int, epoch: int) -> LazyColumn:
        if not self.varies:
            return self
        column = copy.copy(self)
        column.variation, column._ahead = (seed, epoch), {}
        return column

    def _generator(self, row: int) -> np.random.Generator | None:
        return row_generator(*self.variation, row) if self.variation else None

    def _placement(self, row: int, size: Size) -> Placement:
        """Where a row's image, of this size, lies in this epoch. Every column makes the same draws for it."""
        return self.transform.place(size, self._generator(row))


class DecodedImages(PlacedColumn):
    """A column of image files, as the arrays that a model takes."""

    files: FileColumn

    def __init__(self, files: FileColumn, transform: ImageTransform, dtype: np.dtype[Any]) -> None:
        super().__init__(transform, dtype, (len(files), *transform.shape))
        self.files, self.kept = files, KeptPixels()
        self._sizes: dict[int, Size] = {}

    @property
    def varies(self) -> bool:
        return self.transform.varies

    def original_size(self, row: int) -> Size:
        """The height and the width of a row's upright image."""
        height, width = self.files.facts["shape"][:2]
        if height and width:
            return height, width
        if row not in self._sizes:
            self._sizes[row] = upright_size(self.files[row])
        return self._sizes[row]

    def _make(self, row: int) -> Array:
        resized = self.kept.get(self.files, row, self.transform.decode)
        return self.transform.finish(resized, self.dtype, self._generator(row))
