"""Calls into compiled code. Each function there takes one array of words: addresses and sizes."""

import ctypes
from collections.abc import Sequence
from typing import Any

from torch import Tensor

_FUNCTION = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_void_p)


class KernelFailed(Exception):
    """A check in compiled code failed, such as that of an index."""


class NativeFunction:
    """A function in a shared library. It returns null, or a message that is raised as `KernelFailed`."""

    def __init__(self, library: ctypes.CDLL, name: str) -> None:
        self._call = _FUNCTION((name, library))
        self.address = ctypes.cast(self._call, ctypes.c_void_p).value or 0

    def __call__(self, arguments: Sequence[Tensor | int]) -> None:
        if failure := self._call(words(arguments)):
            raise KernelFailed(failure.decode(errors="replace").partition("\n")[0])


class NativeLibrary:
    """The functions of native.cpp.

    `multiply` takes rows, depth and columns; then the address and the two strides of a, b, the result and a bias.
    `take_rows`, `write_rows` and `sum_rows` take the addresses of a table, indices and rows; then the table's rows,
    the count of indices and a row's bytes. `shared_places` takes the addresses of indices and places, and their count.
    `replay` takes steps, the batch size and the address of the rows' places; the address and the count of the columns,
    each (buffer, source, bytes in a row); the same of the calls, each (function, words); and (buffer, array of all
    steps, bytes in a step) for the factors and for the measures.
    """

    def __init__(self, library: ctypes.CDLL) -> None:
        self.multiply = NativeFunction(library, "multiply")
        self.take_rows = NativeFunction(library, "take_rows")
        self.write_rows = NativeFunction(library, "write_rows")
        self.sum_rows = NativeFunction(library, "sum_rows")
        self.shared_places = NativeFunction(library, "shared_places")
        self.replay = NativeFunction(library, "replay")


def words(arguments: Sequence[Tensor | int]) -> Any:
    """Pack arguments into a C array. A tensor stands for its address, so the caller must keep it alive."""
    values = [each if type(each) is int else each.data_ptr() for each in arguments]  # type: ignore[union-attr]
    return (ctypes.c_ssize_t * len(values))(*values)
