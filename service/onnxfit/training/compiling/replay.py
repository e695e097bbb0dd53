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
from torch.utils._python_dispatch import TorchDispatchMode

from onnxfit.graph.stored import Array
from onnxfit.training.compiling.loading import CpuCode
from onnxfit.training.compiling.native import Function, Native, words
from onnxfit.training.compiling.tracing import Trace
from onnxfit.training.optim import row_operators

_MOST_BUFFER_BYTES = 2**26  # a step frees its buffers as it goes, and a replay cannot


class _NotReplayable(Exception):
    pass


class Replay:
    @classmethod
    def record(cls, code: CpuCode, trace: Trace, state: list[Tensor]) -> "Replay | None":
        """None if the step needs torch, or is too large to gain. Recording computes nothing."""
        try:
            return cls(code, trace, state)
        except _NotReplayable:
            return None

    def __init__(self, code: CpuCode, trace: Trace, state: list[Tensor]) -> None:
        self._native, lasting = code.native, [*trace.constants, *state]
        recorder = self._recorder = _Recorder(code.native, lasting)
        *self._batch, self._factors = [
            torch.empty(each.shape, dtype=each.dtype) for each in trace.signatures[len(lasting) :]
        ]
        function = code.bound_to(recorder.record)
        with recorder:
            self._measures, *new_rows = function([*lasting, *self._batch, self._factors])
        for place, indices, rows in zip(trace.tables, new_rows[::2], new_rows[1::2], strict=True):
            recorder.record_rows(code.native.write_rows, state[place], indices, rows)
        self._calls = words([word for call, own in recorder.calls for word in (call.address, ctypes.addressof(own))])

    def run(self, columns: Sequence[Array], places: Array, factors: Tensor) -> Array:
        """One step for each row of `places`, on those rows of the columns. Returns each step's measures."""
        places, factors = np.ascontiguousarray(places, np.int64), factors.contiguous()
        columns = [np.ascontiguousarray(each) for each in columns]
        steps, size = places.shape
        # Compiled code checks none of this.
        assert factors.nbytes == steps * self._factors.nbytes
        assert places.view(np.uint64).max() < min(map(len, columns))
        described: list[Tensor | int] = []
        for buffer, column in zip(self._batch, columns, strict=True):
            assert (size, *column.shape[1:]) == buffer.shape
            assert column.itemsize == buffer.itemsize
            described += [buffer, column.ctypes.data, buffer.nbytes // size]
        sources, measures = words(described), np.empty((steps, len(self._measures)))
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


class _Recorder(TorchDispatchMode):
    """Notes calls in place of making them, and keeps their tensors alive."""

    def __init__(self, native: Native, lasting: list[Tensor]) -> None:
        super().__init__()
        self.calls: list[tuple[Function, Any]] = []
        self._native, self._buffer_bytes = native, 0
        self._storages = {each.untyped_storage().data_ptr(): each for each in lasting}

    def record(self, function: Function, arguments: Sequence[Tensor | int]) -> None:
        self.calls.append((function, words(arguments)))
        for tensor in (each for each in arguments if isinstance(each, Tensor)):
            if (storage := tensor.untyped_storage()).data_ptr() not in self._storages:
                self._storages[storage.data_ptr()] = tensor
                self._buffer_bytes += storage.nbytes()
        _require(self._buffer_bytes <= _MOST_BUFFER_BYTES)

    def record_rows(self, function: Function, table: Tensor, indices: Tensor, rows: Tensor) -> None:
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
        else:
            _require(operator.is_view or operator is torch.ops.aten.empty_strided.default)
            result = operator(*args, **(kwargs or {}))
        return result


def _require(condition: bool) -> None:
    if not condition:
        raise _NotReplayable
