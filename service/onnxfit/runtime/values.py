"""The values that flow through a graph, and their conversions."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from onnx import TensorProto, helper
from torch import Tensor

from onnxfit.graph.stored import Array
from onnxfit.torch_internals import vmap
from onnxfit.torch_internals.dispatch import in_dispatch_mode, suspending_guards

DTYPES: dict[int, torch.dtype] = {
    TensorProto.FLOAT16: torch.float16,
    TensorProto.BFLOAT16: torch.bfloat16,
    TensorProto.FLOAT: torch.float32,
    TensorProto.DOUBLE: torch.float64,
    TensorProto.INT8: torch.int8,
    TensorProto.INT16: torch.int16,
    TensorProto.INT32: torch.int32,
    TensorProto.INT64: torch.int64,
    TensorProto.UINT8: torch.uint8,
    TensorProto.BOOL: torch.bool,
}
_BFLOAT16 = helper.tensor_dtype_to_np_dtype(TensorProto.BFLOAT16)
_NUMPY_DTYPES = {helper.tensor_dtype_to_np_dtype(kind) for kind in DTYPES}
_MOST_SHARED = 64  # numbers in a constant whose copy on a device is found by its content


class Unsupported(Exception):
    """A form of an operator that the runtime refuses, rather than give a wrong number. The text says which form."""


class Known:
    """A value on the host that no batch or weight has touched: a constant, a shape, or arithmetic on those.

    It can be read without waiting for the device, and is a plain constant in a traced step. Arrays of types that torch
    lacks (text, 4-bit integers) are held this way too; only onnxruntime computes on them.
    """

    __slots__ = ("_placed", "_python", "value")

    def __init__(self, value: "Tensor | Array | list[Tensor]") -> None:
        self.value = value
        self._python: Any = None
        self._placed: dict[torch.device, Any] = {}

    def python(self) -> Any:
        """The value as a Python number, or nested lists of them."""
        if self._python is None:
            with untraced():
                self._python = to_python(self.on(CPU))
        return self._python

    def on(self, device: torch.device) -> Any:
        """The value as a tensor, or a list of tensors, on this device. It is copied there once."""
        if device not in self._placed:
            if isinstance(self.value, np.ndarray):
                raise Unsupported(f"values of type {'str' if self.value.dtype == object else self.value.dtype}")
            with untraced():
                if isinstance(self.value, list):
                    self._placed[device] = [_placed(each, device) for each in self.value]
                else:
                    self._placed[device] = _placed(self.value, device)
        return self._placed[device]


def _placed(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a constant to a device. Small ones with equal content share one copy.

    A loop makes its counters anew in each pass, and to copy them each time would keep a step out of a CUDA graph.
    """
    if tensor.device == device or not 0 < tensor.numel() <= _MOST_SHARED:
        return tensor.to(device)
    return shared_copy(to_numpy(tensor).tobytes(), tensor.dtype, tensor.shape, device)


@lru_cache(maxsize=4096)
def shared_copy(content: bytes, dtype: torch.dtype, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """The device's one tensor with this content."""
    with torch.inference_mode(False):  # whichever mode the first caller is in, later ones need an ordinary tensor
        return torch.frombuffer(bytearray(content), dtype=dtype).reshape(shape).to(device)


Value = Tensor | Known | list[Tensor] | None  # a list is a sequence; None is an input left out, or an empty optional
CPU = torch.device("cpu")


class untraced:
    """A context in which torch computes real values even while a step is being traced, and nothing is recorded."""

    def __enter__(self) -> None:
        self._guards = suspending_guards()
        for guard in self._guards:
            guard.__enter__()

    def __exit__(self, *_: object) -> None:
        for guard in reversed(self._guards):
            guard.__exit__(None, None, None)


def is_concrete(tensor: Tensor) -> bool:
    """Whether its numbers can be read: it is neither being traced nor mapped over."""
    return not (in_dispatch_mode() or vmap.is_wrapped(tensor))


def to_device(value: Value, device: torch.device) -> Any:
    """The value as a tensor, a list of them, or None. Only a `Known` one has to be moved to the device."""
    return value.on(device) if isinstance(value, Known) else value


def to_python(value: Value) -> Any:
    """The value as a number or nested lists. Unless it is `Known`, this waits for the device and cannot be traced."""
    if isinstance(value, Known):
        return value.python()
    if isinstance(value, list):
        return [each.tolist() for each in value]
    return None if value is None else value.tolist()


def to_number(value: Value) -> Any:
    """The value's first element, or None if it has none. It waits as `to_python` does."""
    first = to_python(value)
    while isinstance(first, list):
        first = first[0] if first else None
    return first


def known(numbers: Any, dtype: torch.dtype | None = None) -> Known:
    """Make a constant from a Python number, or nested lists of them."""
    with untraced():
        return Known(torch.tensor(numbers, dtype=dtype, device=CPU))


def torch_dtype(kind: int) -> torch.dtype:
    """torch's type for a member of `TensorProto.DataType`."""
    if kind not in DTYPES:
        raise Unsupported(f"the type {TensorProto.DataType.Name(kind)}")
    return DTYPES[kind]


def from_numpy(array: Array) -> Tensor:
    """Convert an array to a tensor, which shares its memory where it can."""
    if array.dtype not in _NUMPY_DTYPES:
        raise Unsupported(f"values of type {array.dtype}")
    array = np.require(array, requirements=["C", "W"])
    if array.dtype == _BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def on_device(arrays: list[Array], device: torch.device) -> list[Any]:
    """Convert a batch to tensors on the device. Text, and the wider unsigned types, stay arrays."""
    return [each if _stays_an_array(each) else from_numpy(each).to(device) for each in arrays]


def _stays_an_array(array: Array) -> bool:
    return array.dtype.kind == "O" or (array.dtype.kind == "u" and array.dtype.itemsize > 1)


def value_of(array: Array) -> Tensor | Known:
    """Convert an array to a tensor, or to a `Known` if torch lacks its type."""
    return from_numpy(array) if array.dtype in _NUMPY_DTYPES else Known(array)


def to_numpy(value: "Value | Array") -> Any:
    """The value as an array, a list of them, or None."""
    if isinstance(value, Known):
        return to_numpy(value.value)
    if isinstance(value, list):
        return [to_numpy(each) for each in value]
    if not isinstance(value, Tensor):
        return value
    tensor = value.detach().cpu()
    if tensor.dtype == torch.bfloat16:  # torch cannot convert it, so it passes as its bits
        return tensor.view(torch.int16).numpy().view(_BFLOAT16)
    return tensor.numpy()


def widened(tensor: Tensor) -> Tensor:
    """Convert half precision to single, and leave any other type as it is."""
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor
