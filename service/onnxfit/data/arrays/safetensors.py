"""Reads a safetensors file by mapping it into memory."""

import json
import math
from pathlib import Path

import numpy as np

from onnxfit.data.arrays.writing import write_mapped
from onnxfit.errors import InvalidDataset, first_line

_TYPES = {"BOOL": "?", "BF16": "bfloat16"} | {
    f"{letter}{8 * size}": f"<{letter.lower()}{size}"
    for letter in "FIU"
    for size in (1, 2, 4, 8)
    if (letter, size) != ("F", 1)
}
_LARGEST_HEADER = 100 * 2**20


def is_safetensors(path: Path) -> bool:
    """Whether a file begins with a plausible header length and a JSON object. The format has no signature."""
    with path.open("rb") as file:
        start = file.read(9)
    return start[8:] == b"{" and int.from_bytes(start[:8], "little") <= _LARGEST_HEADER


def convert_safetensors(source: Path, target: Path, most_bytes: int) -> None:
    content = np.memmap(source, np.uint8, "r")
    start = 8 + int.from_bytes(content[:8].tobytes(), "little")
    arrays = {}
    try:
        entries = json.loads(content[8:start].tobytes())
        entries.pop("__metadata__", None)
        for name, entry in sorted(entries.items(), key=lambda each: each[1]["data_offsets"]):
            if entry["dtype"] not in _TYPES:
                raise InvalidDataset(f"The tensor {name!r} has the type {entry['dtype']}. Use a wider one.")
            if entry["dtype"] == "BF16":
                import ml_dtypes  # noqa: F401  (it adds that type to NumPy, which is slow)
            dtype = np.dtype(_TYPES[entry["dtype"]])
            first, end = entry["data_offsets"]
            if not all(isinstance(each, int) and each >= 0 for each in (first, end, *entry["shape"])):
                raise ValueError(f"the shape and offsets of {name!r} must be whole numbers")
            if end - first != math.prod(entry["shape"]) * dtype.itemsize:
                raise InvalidDataset(f"The tensor {name!r} does not hold as many values as its shape says.")
            arrays[name] = np.ndarray(entry["shape"], dtype, content, start + first)
    except (ValueError, KeyError, TypeError, RecursionError, OverflowError) as error:
        raise InvalidDataset(f"The safetensors file is damaged or cut short: {first_line(error)}") from None
    if sum(array.nbytes for array in arrays.values()) > len(content):
        raise InvalidDataset("The safetensors file is damaged: its tensors overlap.")
    write_mapped(target, arrays, most_bytes)
