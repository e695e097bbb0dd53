"""A column that decodes the rows which it expects in other threads."""

import os
from abc import abstractmethod
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np

from onnxfit.data.lazy import Array, LazyColumn
from onnxfit.system.cores import usable_threads

_MOST_THREADS = 4
MOST_BYTES_AHEAD = 2**28


def decoding_threads() -> int:
    return min(_MOST_THREADS, usable_threads())


@cache
def _pool(process_id: int) -> ThreadPoolExecutor:
    """The decoding threads of this process. Threads do not survive a fork, so each process has its own."""
    return ThreadPoolExecutor(decoding_threads(), "decode")


class PrefetchedColumn(LazyColumn):
    """A column whose rows are made one by one.

    A row's values depend neither on the thread that makes it nor on the rows that are taken with it.
    """

    is_checked = True

    def __init__(self, dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
        self.dtype, self.shape = dtype, shape
        self._ahead: dict[tuple[int, int], Future[Array]] = {}  # by process and row

    @abstractmethod
    def _make(self, row: int) -> Array:
        """Make one row. Zeros fill up the end of any axis that is too short. Several threads may call it at once."""

    def take(self, rows: Array, axis: int = 0) -> Array:
        taken = np.zeros((len(rows), *self.shape[1:]), self.dtype)
        process = os.getpid()
        # From the back, so that this thread decodes what the pool has not come to, instead of waiting.
        for place, row in reversed(list(enumerate(rows.tolist()))):
            started = self._ahead.pop((process, row), None)
            values = started.result() if started and not started.cancel() else self._make(row)
            taken[place, *map(slice, values.shape)] = values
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
