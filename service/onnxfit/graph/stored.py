"""Reads and writes the numbers that a file stores, each in the place and the encoding that the file gave it."""

import re
from abc import ABC, abstractmethod
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import AttributeProto, SparseTensorProto, TensorProto, helper, numpy_helper

from onnxfit.graph.spans import Span, bring_inside

Array = NDArray[Any]
FLOAT_TYPES = (TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE)
_FLOAT_DTYPES = tuple(helper.tensor_dtype_to_np_dtype(kind) for kind in FLOAT_TYPES)


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype in _FLOAT_DTYPES


def is_half(dtype: np.dtype[Any]) -> bool:
    return is_float(dtype) and dtype.itemsize == 2


@cache
def bits_of(kind: int) -> int:
    """Return how many bits one element of this `TensorProto.DataType` takes in a file. An unknown type counts as 8."""
    if kind == TensorProto.UNDEFINED or kind not in TensorProto.DataType.values():
        return 8
    if packed := re.match(r"(?:U?INT|FLOAT)([1-7])(?!\d)", TensorProto.DataType.Name(kind)):
        return int(packed[1])
    return 8 * helper.tensor_dtype_to_np_dtype(kind).itemsize


class StoredValue(ABC):
    """An array that the file stores. `write` changes it in the protobuf message, and never on disk."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    writable = True

    @abstractmethod
    def read(self) -> Array:
        """Return the values. The array may be read-only."""

    def view(self) -> Array:
        """Return the values for a brief look. Of a large tensor, only the parts that are used get read."""
        return self.read()

    def write(self, values: Array) -> None:
        """Replace the values, rounding them to the stored type."""
        assert values.shape == self.shape
        self._write(np.asarray(values, self.dtype, order="C"))

    def _write(self, values: Array) -> None:
        raise NotImplementedError


class StoredTensor(StoredValue):
    """An initializer, or the tensor in an attribute."""

    def __init__(self, proto: TensorProto, folder: Path | None) -> None:
        self.proto, self.folder = proto, folder
        self.dtype = helper.tensor_dtype_to_np_dtype(proto.data_type)
        self.shape = tuple(proto.dims)

    @property
    def span(self) -> Span | None:
        """Where its bytes lie, if they were left in the model's file."""
        if self.proto.data_location != TensorProto.EXTERNAL:
            return None
        assert self.folder is not None
        return Span.of(self.proto, self.folder)

    def read(self) -> Array:
        if (span := self.span) is None:
            return numpy_helper.to_array(self.proto)
        if is_float(self.dtype):
            count = span.length // self.dtype.itemsize
            return np.fromfile(span.path, self.dtype, count, offset=span.offset).reshape(self.shape)
        whole = TensorProto(data_type=self.proto.data_type, dims=self.shape, raw_data=span.read())
        return numpy_helper.to_array(whole)  # 4-bit types are packed

    def view(self) -> Array:
        if (span := self.span) and is_float(self.dtype):
            return np.frombuffer(span.mapped(), self.dtype).reshape(self.shape)
        return self.read()

    def bytes_of(self, values: Array) -> memoryview:
        """Encode values as this tensor's raw data."""
        values = np.ascontiguousarray(values, self.dtype)
        if self._is_packed:
            return memoryview(numpy_helper.from_array(values).raw_data)
        return values.reshape(-1).view(np.uint8).data

    @property
    def _is_packed(self) -> bool:
        return bits_of(self.proto.data_type) < 8

    def _write(self, values: Array) -> None:
        proto, flat = self.proto, values.reshape(-1)
        if proto.data_location == TensorProto.EXTERNAL:
            bring_inside(proto, bytes(self.bytes_of(values)))
        elif proto.HasField("raw_data"):
            proto.raw_data = bytes(self.bytes_of(values))
        elif self._is_packed:
            proto.int32_data[:] = self.bytes_of(values).tolist()
        else:
            field = getattr(proto, helper.tensor_dtype_to_field(proto.data_type))
            field[:] = (flat.view(np.uint16) if is_half(self.dtype) else flat).tolist()


class StoredFloats(StoredValue):
    """A list of floats in an attribute, as the linear models of `ai.onnx.ml` hold their coefficients."""

    def __init__(self, attribute: AttributeProto) -> None:
        self.attribute = attribute
        self.dtype, self.shape = np.dtype(np.float32), (len(attribute.floats),)

    def read(self) -> Array:
        return np.array(self.attribute.floats, np.float32)

    def _write(self, values: Array) -> None:
        self.attribute.floats[:] = values.tolist()


class StoredLiteral(StoredValue):
    """A read-only constant, such as an integer attribute or a sparse tensor. It is never trained."""

    writable = False

    def __init__(self, values: Array) -> None:
        self.values, self.dtype, self.shape = values, values.dtype, values.shape

    def read(self) -> Array:
        return self.values.copy()


def densified(sparse: SparseTensorProto, folder: Path | None) -> StoredLiteral:
    """Expand a sparse tensor to a dense, read-only one."""
    values, indices = (StoredTensor(part, folder).read() for part in (sparse.values, sparse.indices))
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    if indices.ndim == 1:
        dense.reshape(-1)[indices] = values
    else:
        dense[tuple(indices.T)] = values
    return StoredLiteral(dense)
