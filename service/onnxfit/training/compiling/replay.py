"""Many steps in one call to compiled code, which gathers each batch too.

A compiled step whose work is all in kernels makes the same calls every time. They are recorded once, with buffers that
then stay where they are.
"""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onnxfit.graph.stored import Array
from onnxfit.torch_internals.dispatch import DispatchMode
from onnxfit.training.compiling.loading import CpuCode
from onnxfit.training.compiling.native import NativeFunction, NativeLibrary, words
from onnxfit.training.compiling.tracing import Trace
from onnxfit.training.optim import row_operators

_MOST_BUFFER_BYTES = 2**26  # a step frees its buffers as it goes, and a replay cannot


class _NotReplayable(Exception):
    """Ends a recording that cannot be replayed."""


class Replay:
    """A compiled step as a fixed list of native calls, which native.cpp repeats for a whole run of steps."""

    @classmethod
    def record(cls, code: CpuCode, trace: Trace, state: list[Tensor]) -> "Replay | None":
        """Record a step's calls, without computing anything.

        Returns None if the step needs torch, or is too large to gain.
        """
        try:
            return cls(code, trace, state)
        except _NotReplayable:
            return None

    def __init__(self, code: CpuCode, trace: Trace, state: list[Tensor]) -> None:
        self._native = code.native
        persistent = [*trace.constants, *state]
        recorder = self._recorder = _CallRecorder(code.native, persistent)
        *self._batch, self._factors = [
            torch.empty(signature.shape, dtype=signature.dtype) for signature in trace.signatures[len(persistent) :]
        ]
        function = code.bound_to(recorder.record)
        with recorder:
            self._measures, *new_rows = function([*persistent, *self._batch, self._factors])
        for place, indices, rows in zip(trace.tables, new_rows[::2], new_rows[1::2], strict=True):
            recorder.record_rows(code.native.write_rows, state[place], indices, rows)
        addresses: list[int] = []
        for call, arguments in recorder.calls:
            addresses += [call.address, ctypes.addressof(arguments)]
        self._calls = words(addresses)

    def run(self, columns: Sequence[Array], places: Array, factors: Tensor) -> Array:
        """Take a step for each row of `places`, on those rows of the columns. Returns each step's measures."""
        places = np.ascontiguousarray(places, np.int64)
        factors = factors.contiguous()
        columns = [np.ascontiguousarray(each) for each in columns]
        steps, size = places.shape
        # Compiled code checks none of this.
        assert factors.nbytes == steps * self._factors.nbytes
        assert places.view(np.uint64).max() < min(map(len, columns))  # as unsigned, a negative place is too large
        column_words: list[Tensor | int] = []
        for buffer, column in zip(self._batch, columns, strict=True):
            assert (size, *column.shape[1:]) == buffer.shape
            assert column.itemsize == buffer.itemsize
            column_words += [buffer, column.ctypes.data, buffer.nbytes // size]
        sources = words(column_words)
        measures = np.empty((steps, len(self._measures)))
        self._native.replay(
            [
                *(steps, size, places.ctypes.data),
                *(ctypes.addressof(sources), len(columns)),
                *(ctypes.addressof(self._calls), len(self._recorder.calls)),
                *(self._factors, factors, self._factors.nbytes),
                *(self._measures, measures.ctypes.data, self._measures.nbytes),
            ]
        )
        return measures


class _CallRecorder(DispatchMode):
    """Notes calls in place of making them, and keeps their tensors alive."""

    def __init__(self, native: NativeLibrary, persistent: list[Tensor]) -> None:
        super().__init__()
        self.calls: list[tuple[NativeFunction, Any]] = []
        self._native = native
        self._buffer_bytes = 0
        self._storages = {each.untyped_storage().data_ptr(): each for each in persistent}

    def record(self, function: NativeFunction, arguments: Sequence[Tensor | int]) -> None:
        self.calls.append((function, words(arguments)))
        for tensor in (each for each in arguments if isinstance(each, Tensor)):
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in self._storages:
                self._storages[storage.data_ptr()] = tensor
                self._buffer_bytes += storage.nbytes()
        _require(self._buffer_bytes <= _MOST_BUFFER_BYTES)

    def record_rows(self, function: NativeFunction, table: Tensor, indices: Tensor, rows: Tensor) -> None:
        """Record a call of `take_rows`, `write_rows` or `sum_rows`."""
        _require(indices.dtype == torch.int64 and all(each.is_contiguous() for each in (table, indices, rows)))
        self.record(function, [table, indices, rows, len(table), len(rows), table.nbytes // max(len(table), 1)])

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator is row_operators.take_rows:
            table, indices = args
            result = table.new_empty((len(indices), *table.shape[1:]))
            self.record_rows(self._native.take_rows, table, indices, result)
        elif operator is row_operators.sum_rows:
            rows, places = args
            _require(rows.dtype == torch.float32)
            result = rows.new_empty(rows.shape)
            self.record_rows(self._native.sum_rows, result, places, rows)
        elif operator is row_operators.shared_places:
            (indices,) = args
            _require(indices.dtype == torch.int64 and indices.is_contiguous())
            result = torch.empty_like(indices)
            self.record(self._native.shared_places, [indices, result, len(indices)])
        else:  # views and allocations compute nothing, so a replay need not repeat them
            _require(operator.is_view or operator is torch.ops.aten.empty_strided.default)
            result = operator(*args, **(kwargs or {}))
        return result


def _require(condition: bool) -> None:
    if not condition:
        raise _NotReplayable
