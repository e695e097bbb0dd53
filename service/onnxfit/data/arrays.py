"""Reads a `.npy` or a safetensors file where it lies. Neither can run code."""

import json
import math
import tokenize
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath

import ml_dtypes
import numpy as np
from numpy.lib import format as npy

from onnxfit.data.columns import Array, ColumnSource, blocks, write_dataset
from onnxfit.data.npz import check_rows, converted, stored_dtype
from onnxfit.errors import InvalidDataset, first_line

_SAFETENSORS_TYPES = {"BOOL": "?", "BF16": ml_dtypes.bfloat16} | {
    f"{letter}{8 * size}": f"<{letter.lower()}{size}"
    for letter in "FIU"
    for size in (1, 2, 4, 8)
    if (letter, size) != ("F", 1)
}
_LARGEST_HEADER = 100 * 2**20


def is_npy(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(npy.MAGIC_PREFIX)) == npy.MAGIC_PREFIX


def is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(9)
    return start[8:] == b"{" and int.from_bytes(start[:8], "little") <= _LARGEST_HEADER


def convert_npy(source: Path, name: str, target: Path) -> None:
    """A structured array gives a column for each field. Any other is one column, called like the file."""
    try:
        array = np.load(source, mmap_mode="r", allow_pickle=False)
    except (ValueError, SyntaxError, TypeError, OverflowError, EOFError, tokenize.TokenError) as error:
        why = "holds Python objects, which only a pickle can store" if "object" in str(error).lower() else "is damaged"
        raise InvalidDataset(f"The .npy file {why}: {first_line(error)}") from None
    whole = {PureWindowsPath(name).stem or "data": array}
    _write(target, {field: array[field] for field in array.dtype.names or ()} or whole)


def convert_safetensors(source: Path, target: Path) -> None:
    content = np.memmap(source, np.uint8, "r")
    start = 8 + int.from_bytes(content[:8].tobytes(), "little")
    arrays = {}
    try:
        entries = json.loads(content[8:start].tobytes())
        entries.pop("__metadata__", None)
        for name, entry in sorted(entries.items(), key=lambda each: each[1]["data_offsets"]):
            if entry["dtype"] not in _SAFETENSORS_TYPES:
                raise InvalidDataset(f"The tensor {name!r} has the type {entry['dtype']}. Use a wider one.")
            dtype, (first, end) = np.dtype(_SAFETENSORS_TYPES[entry["dtype"]]), entry["data_offsets"]
            if first < 0 or end - first != math.prod(entry["shape"]) * dtype.itemsize:
                raise InvalidDataset(f"The tensor {name!r} does not hold as many values as its shape says.")
            arrays[name] = np.ndarray(entry["shape"], dtype, content, start + first)
    except (ValueError, KeyError, TypeError, RecursionError, OverflowError) as error:
        raise InvalidDataset(f"The safetensors file is damaged or cut short: {first_line(error)}") from None
    if sum(array.nbytes for array in arrays.values()) > len(content):
        raise InvalidDataset("The safetensors file is damaged: its tensors overlap.")
    _write(target, arrays)


def _write(target: Path, arrays: dict[str, Array]) -> None:
    columns = []
    for name, array in arrays.items():
        dtype = stored_dtype(
            name, np.dtype(np.float32) if array.dtype == ml_dtypes.bfloat16 else array.dtype, array.shape
        )
        columns.append(ColumnSource(name, dtype, array.shape, converted(_pieces(array), dtype)))
    check_rows(columns)
    write_dataset(target, columns)


def _pieces(array: Array) -> Iterator[Array]:
    for _, block in blocks(array):
        yield block
