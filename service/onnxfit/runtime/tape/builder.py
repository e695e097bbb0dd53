"""Writes instructions, and sees to the layouts and types that the kernels need.

The kernels are plain ones for one thread. Where torch's would be faster, the builder raises `LeftToTorch`.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch

from onnxfit.runtime.tape.instructions import STORED_TYPES, Access, Instruction
from onnxfit.runtime.tape.operands import Buffer, Operand

# These cost less than their operands' way from memory, so at any size they gain by sharing a loop.
_ARITHMETIC = {"add", "subtract", "multiply", "maximum", "minimum", "where", "less", "at_most", "equal", "unequal"}
_ON_FLOATS = {"divide", "sqrt"}
# The most elements for any other kernel, and for one that goes to libm for each of them.
_MOST_ELEMENTS, _MOST_FOR_LIBM = 2**16, 2**11
_MOST_MULTIPLICATIONS, _MOST_MULTIPLICATIONS_BESIDE_THREADS = 2**23, 2**20
_MOST_LOOKED_UP = 2**20
_WIDEST_VECTOR = 16  # floats

Number = bool | int | float


class LeftToTorch(Exception):
    """No kernel suits a call's types, sizes or options."""


def require(condition: object) -> None:
    if not condition:
        raise LeftToTorch


class Builder:
    """Collects the instructions of one tape."""

    def __init__(self, threads: int) -> None:
        self.instructions: list[Instruction] = []
        self._threads = threads
        self._numbers: dict[tuple[str, torch.dtype], Operand] = {}

    def constant(self, tensor: torch.Tensor) -> Operand:
        return Operand(Buffer(tensor.nbytes, constant=tensor), tensor.dtype, tuple(tensor.shape), tensor.stride())

    def number(self, number: Number, dtype: torch.dtype) -> Operand:
        key = repr(number), dtype  # 0.0 and -0.0 differ
        if key not in self._numbers:
            self._numbers[key] = self.constant(torch.tensor(number, dtype=dtype))
        return self._numbers[key]

    def copy(self, target: Operand, source: Operand) -> None:
        """Copy between any layouts and types. The source is broadcast."""
        require(target.size and target.dtype in STORED_TYPES and source.dtype in STORED_TYPES)
        source, order = source.broadcast(target.shape), target.order
        if target.is_contiguous(order):
            kernel, access, runs = "load_strided", (Access.IN_ORDER, Access.ANY), source.runs(order)
        else:
            source = self.contiguous(source, target.dtype, order)
            kernel, access, runs = "store_strided", (Access.ANY, Access.IN_ORDER), target.runs(order)
        if runs == [(target.size, 1)]:
            access = (Access.IN_ORDER, Access.IN_ORDER)
            kernel = "convert"
        moves_vectors = len(runs) == 1 and runs[0][1] <= 1 and source.dtype == target.dtype
        widens_bytes = kernel == "convert" and source.dtype.itemsize == 1 and target.dtype == torch.float32
        require(moves_vectors or widens_bytes or target.size <= _MOST_ELEMENTS)
        types = STORED_TYPES.index(target.dtype), STORED_TYPES.index(source.dtype)
        sizes = [target.size, *types, len(runs), *(word for run in runs for word in run)]
        self.instructions.append(Instruction(kernel, (target, source), access, sizes))

    def contiguous(self, source: Operand, dtype: torch.dtype, order: Sequence[int] | None = None) -> Operand:
        """Return the source in this type and with its axes in this order: itself if it is so, or else a copy."""
        require(source.size)
        if source.dtype == dtype and source.is_contiguous(order):
            return source
        result = Operand.temporary(dtype, source.shape, order)
        self.copy(result, source)
        return result

    def elementwise(self, name: str, dtype: torch.dtype, inputs: Sequence[Operand]) -> Operand:
        """Compute in `dtype` on broadcast inputs. The result lies in memory as the first of the full ones does."""
        shapes = {each.shape for each in inputs if each.shape} or {()}
        shape = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
        size = math.prod(shape)
        require(size and (name in _ARITHMETIC or dtype.is_floating_point))
        if name not in _ARITHMETIC and name not in _ON_FLOATS:
            require(size <= (_MOST_ELEMENTS if dtype == torch.float32 else _MOST_FOR_LIBM))

        orders = (each.order for each in inputs if each.shape == shape and 0 not in each.strides)
        order = next(orders, None)
        operands, access = [Operand.temporary(dtype, shape, order)], [Access.IN_ORDER]
        for each in inputs:
            if each.is_scalar:
                operands.append(self.contiguous(each.with_axes((), ()), dtype))
                access.append(Access.SCALAR)
            else:
                operands.append(self.contiguous(each.broadcast(shape), dtype, order))
                access.append(Access.IN_ORDER)
        self.instructions.append(Instruction(_typed(name, dtype), operands, access, [size]))
        return operands[0]

    def reduce(self, name: str, dtype: torch.dtype, source: Operand, axes: Sequence[int]) -> Operand:
        """Take the `sum` or the `largest` along these axes, which stay with a length of 1."""
        require(source.size <= _MOST_ELEMENTS and (name == "sum" or dtype.is_floating_point))
        order = source.order
        source = self.contiguous(source, dtype, order)
        while any(source.shape[axis] > 1 for axis in axes):
            # One instruction takes as many of the axes as lie next to each other in memory.
            long_axes = [axis for axis in order if source.shape[axis] > 1]
            start = end = next(place for place, axis in enumerate(long_axes) if axis in axes)
            while end < len(long_axes) and long_axes[end] in axes:
                end += 1
            parts = long_axes[:start], long_axes[start:end], long_axes[end:]
            sizes = [math.prod(source.shape[axis] for axis in part) for part in parts]
            shape = [1 if axis in parts[1] else length for axis, length in enumerate(source.shape)]
            result = Operand.temporary(dtype, shape, order)
            self._add(_typed(name, dtype), [result, source], sizes)
            source = result
        return source

    def product(self, left: Operand, right: Operand) -> Operand:
        """Multiply two matrices, or two equally long batches of them."""
        *batch, rows, depth = left.shape
        columns = right.shape[-1]
        most = _MOST_MULTIPLICATIONS if self._threads == 1 else _MOST_MULTIPLICATIONS_BESIDE_THREADS
        require(left.dtype == right.dtype == torch.float32 and 0 < left.size * columns <= most)
        result = Operand.temporary(torch.float32, (*batch, rows, columns))
        space = Operand.temporary(torch.float32, (depth + _WIDEST_VECTOR, max(rows, columns) + _WIDEST_VECTOR))
        sizes = [math.prod(batch), rows, depth, columns]
        for matrix in (result, left, right):
            # Any stride serves an axis of length 1, and with a stride of 1 the kernel can read whole vectors.
            strides = [stride if length > 1 else 1 for length, stride in zip(matrix.shape, matrix.strides, strict=True)]
            sizes += [0, *strides][-3:]
        self._add("product", [result, left, right, space], sizes)
        return result

    def take(self, table: Operand, axis: int, indices: Operand, shared: bool = True) -> Operand:
        """Look indices up along an axis, which their own axes replace.

        Unless they are `shared`, they start with the table's axes before that one, and each place there has its own.
        """
        require(table.dtype in STORED_TYPES)
        table = self.contiguous(table, table.dtype)
        leading = table.shape[:axis] if shared else ()
        rows = Operand.temporary(table.dtype, (*leading, *indices.shape, *table.shape[axis + 1 :]))
        self._on_rows("take_rows", [rows, table], table, axis, indices, shared)
        return rows

    def put(self, table: Operand, axis: int, indices: Operand, rows: Operand, add: bool, shared: bool = True) -> None:
        """Write rows to where `take` would find them, or add them there."""
        require(table.is_contiguous() and table.dtype in (STORED_TYPES[:2] if add else STORED_TYPES))
        leading = table.shape[:axis] if shared else ()
        rows = self.contiguous(rows.broadcast((*leading, *indices.shape, *table.shape[axis + 1 :])), table.dtype)
        kernel = _typed("add_rows", table.dtype) if add else "write_rows"
        self._on_rows(kernel, [table, rows], table, axis, indices, shared)

    def first_places(self, indices: Operand) -> Operand:
        """Give each index the place where it first occurs."""
        bits = (2 * indices.size).bit_length()
        places, space = Operand.temporary(torch.int64, indices.shape), Operand.temporary(torch.int64, [2**bits])
        self._add("first_places", [places, self.contiguous(indices, torch.int64), space], [indices.size, bits])
        return places

    def _on_rows(
        self, kernel: str, operands: list[Operand], table: Operand, axis: int, indices: Operand, shared: bool
    ) -> None:
        require(table.size and indices.dtype in (torch.int64, torch.int32))
        tables, width = math.prod(table.shape[:axis]), math.prod(table.shape[axis + 1 :])
        count = indices.size if shared else indices.size // tables
        require(tables * count * width <= _MOST_LOOKED_UP)
        sizes = [tables, table.shape[axis], count, width * table.dtype.itemsize, 0 if shared else count]
        self._add(kernel, [*operands, self.contiguous(indices, torch.int64)], sizes)

    def _add(self, kernel: str, operands: list[Operand], sizes: list[int]) -> None:
        self.instructions.append(Instruction(kernel, operands, [Access.ANY] * len(operands), sizes))


def _typed(name: str, dtype: torch.dtype) -> str:
    return f"{name}_{str(dtype).removeprefix('torch.')}"
