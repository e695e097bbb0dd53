"""Reads a `.npy` file by mapping it into memory."""

import io
import math
import tokenize
from pathlib import Path, PureWindowsPath
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from onnxfit.data.arrays.writing import write_mapped
from onnxfit.errors import InvalidDataset, first_line

_LONGEST_HEADER = 2**14  # NumPy takes less, but checks only after reading all that a header claims
BAD_HEADER = (ValueError, SyntaxError, TypeError, LookupError, OverflowError, RecursionError, tokenize.TokenError)


def is_npy(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(npy.MAGIC_PREFIX)) == npy.MAGIC_PREFIX


def convert_npy(source: Path, name: str, target: Path, most_bytes: int) -> None:
    """Store an array as a dataset. A structured array gives a column for each field, any other one named after the
    file.
    """
    try:
        with source.open("rb") as file:
            shape, _, dtype, start = read_header(file)
        if not dtype.hasobject and not 0 <= math.prod(shape) * max(1, dtype.itemsize) <= source.stat().st_size - start:
            raise ValueError(f"it does not hold as many values as its shape {list(shape)} says")
        array = np.load(source, mmap_mode="r", allow_pickle=False)
    except BAD_HEADER as error:
        why = "is damaged"
        if "object" in str(error).lower():
            why = "holds Python objects, which only a pickle can store"
        raise InvalidDataset(f"The .npy file {why}: {first_line(error)}") from None
    if array.dtype.names:
        columns = {field: array[field] for field in array.dtype.names}
    else:
        columns = {PureWindowsPath(name).stem or "data": array}
    write_mapped(target, columns, most_bytes)


def read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any], int]:
    """Read an array's shape, whether it is column-major, its type, and where its values start.

    Raises one of `BAD_HEADER` if the header is invalid.
    """
    head = io.BytesIO(file.read(_LONGEST_HEADER))
    read = npy.read_array_header_1_0 if npy.read_magic(head) == (1, 0) else npy.read_array_header_2_0
    shape, fortran_order, dtype = read(head)
    return tuple(map(int, shape)), fortran_order, dtype, head.tell()
