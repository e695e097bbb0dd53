"""A column that decodes image files on demand, and prefetches the rows that it is told to expect."""

import os
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np

from onnxfit.data.images.transform import ImageTransform
from onnxfit.data.lazy import Array, FileColumn, LazyColumn
from onnxfit.random_streams import row_generator
from onnxfit.system.cores import usable_threads

_MOST_THREADS = 4
MOST_BYTES_AHEAD = 2**28


def decoding_threads() -> int:
    return min(_MOST_THREADS, usable_threads())


@cache
def _pool(process_id: int) -> ThreadPoolExecutor:
    """The decoding threads of this process. Threads do not survive a fork, so each process has its own."""
    return ThreadPoolExecutor(decoding_threads(), "decode")


class DecodedImages(LazyColumn):
    """A column of image files, as the arrays that a model takes.

    `variation` is the seed and the epoch of random augmentation, if there is any. A row's values depend neither on the
    thread that decodes it nor on the rows that are taken with it.
    """

    is_checked = True
    files: FileColumn

    def __init__(
        self,
        files: FileColumn,
        transform: ImageTransform,
        dtype: np.dtype[Any],
        variation: tuple[int, int] | None = None,
    ) -> None:
        self.files, self.transform, self.variation = files, transform, variation
        self.dtype, self.shape = dtype, (len(files), *transform.shape)
        self._ahead: dict[tuple[int, int], Future[Array]] = {}  # by process and row

    def take(self, rows: Array, axis: int = 0) -> Array:
        taken = np.empty((len(rows), *self.shape[1:]), self.dtype)
        process = os.getpid()
        # From the back, so that this thread decodes what the pool has not come to, instead of waiting.
        for place, row in reversed(list(enumerate(rows.tolist()))):
            started = self._ahead.pop((process, row), None)
            if started and not started.cancel():
                taken[place] = started.result()
            else:
                taken[place] = self._decode(row)
        return taken

    def expect(self, rows: Array) -> None:
        earlier = self._ahead
        process = os.getpid()
        wanted = dict.fromkeys(rows[: max(1, MOST_BYTES_AHEAD // self.row_bytes)].tolist())
        self._ahead = {}
        for row in wanted:
            started = earlier.pop((process, row), None)
            self._ahead[process, row] = started or _pool(process).submit(self._decode, row)
        for (owner, _), unwanted in earlier.items():
            if owner == process:
                unwanted.cancel()

    def missing(self) -> Array:
        return self.files.missing()

    @property
    def varies(self) -> bool:
        return self.transform.varies

    def varied(self, seed: int, epoch: int) -> LazyColumn:
        if not self.transform.varies:
            return self
        return DecodedImages(self.files, self.transform, self.dtype, (seed, epoch))

    def _decode(self, row: int) -> Array:
        rng = row_generator(*self.variation, row) if self.variation else None
        return self.transform.apply(self.files[row], self.dtype, rng)
