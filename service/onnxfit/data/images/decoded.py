"""Columns that decode files on demand. They prefetch the rows that they expect, and keep some between epochs."""

import copy
import os
from abc import abstractmethod
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np

from onnxfit.data.images.files import upright_size
from onnxfit.data.images.placement import Placement, Size
from onnxfit.data.images.transform import ImageTransform, Resized
from onnxfit.data.lazy import Array, FileColumn, LazyColumn
from onnxfit.random_streams import row_generator
from onnxfit.system.cores import usable_threads

_MOST_THREADS = 4
MOST_BYTES_AHEAD = 2**28
MOST_BYTES_KEPT = 2**29
_BYTES_BESIDE_PIXELS = 1024  # what Python and Pillow need to hold one image


def decoding_threads() -> int:
    return min(_MOST_THREADS, usable_threads())


@cache
def _pool(process_id: int) -> ThreadPoolExecutor:
    """The decoding threads of this process. Threads do not survive a fork, so each process has its own."""
    return ThreadPoolExecutor(decoding_threads(), "decode")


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


class PlacedColumn(LazyColumn):
    """A column whose rows follow their image's place on the model's input: the images, their boxes or their masks.

    `variation` is the seed and the epoch of random augmentation, if there is any. A row's values depend neither on the
    thread that makes it nor on the rows that are taken with it.
    """

    is_checked = True

    def __init__(self, transform: ImageTransform, dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
        self.transform, self.dtype, self.shape = transform, dtype, shape
        self.variation: tuple[int, int] | None = None
        self._ahead: dict[tuple[int, int], Future[Array]] = {}  # by process and row

    @abstractmethod
    def _make(self, row: int) -> Array:
        """Make one row. Several threads may call it at once."""

    def take(self, rows: Array, axis: int = 0) -> Array:
        taken = np.empty((len(rows), *self.shape[1:]), self.dtype)
        process = os.getpid()
        # From the back, so that this thread decodes what the pool has not come to, instead of waiting.
        for place, row in reversed(list(enumerate(rows.tolist()))):
            started = self._ahead.pop((process, row), None)
            if started and not started.cancel():
                taken[place] = started.result()
            else:
                taken[place] = self._make(row)
        return taken

    def expect(self, rows: Array) -> None:
        earlier = self._ahead
        process = os.getpid()
        wanted = dict.fromkeys(rows[: max(1, MOST_BYTES_AHEAD // self.row_bytes)].tolist())
        self._ahead = {}
        for row in wanted:
            started = earlier.pop((process, row), None)
            self._ahead[process, row] = started or _pool(process).submit(self._make, row)
        for (owner, _), unwanted in earlier.items():
            if owner == process:
                unwanted.cancel()

    def missing(self) -> Array:
        return super().missing() if self.files is None else self.files.missing()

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
