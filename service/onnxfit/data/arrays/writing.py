"""Stores arrays as a dataset's columns, and refuses those that cannot be one."""

import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from onnxfit.archives import check_unpacked_size
from onnxfit.data.columns import MOST_AXES, Bytes, ColumnSource, check_column_count, check_column_name, write_dataset
from onnxfit.data.lazy import Array, blocks
from onnxfit.errors import InvalidDataset

_MOST_VALUE_BYTES = 2**24


def write_mapped(target: Path, arrays: dict[str, Array], most_bytes: int) -> None:
    """Store arrays that are memory-mapped from the upload, a block at a time."""
    check_column_count(len(arrays))
    columns = []
    for name, array in arrays.items():
        given = np.dtype(np.float32) if array.dtype.name == "bfloat16" else array.dtype
        dtype = stored_dtype(name, given, array.shape)
        pieces = (block for _, block in blocks(array))
        columns.append(ColumnSource(name, dtype, array.shape, converted(name, pieces, dtype)))
    write_arrays(target, columns, most_bytes)


def write_arrays(target: Path, columns: list[ColumnSource], most_bytes: int) -> None:
    """Store columns, after checking their names, their numbers of rows and their total size."""
    _check_rows(columns)
    size = sum(math.prod(column.shape) * column.dtype.itemsize for column in columns)
    check_unpacked_size(size, most_bytes, "The dataset")
    write_dataset(target, columns)


def stored_dtype(name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> np.dtype[Any]:
    """Return the type in which such an array is stored. Refuses an array that cannot be a column."""
    check_column_name(name)
    if dtype.hasobject:
        raise InvalidDataset(
            f"The array {name!r} holds Python objects, which only a pickle can store. Give it a type before saving, "
            "such as `.astype(str)` or `.astype('float32')`."
        )
    if dtype.kind not in "biufUS" or dtype.itemsize <= 0 or (dtype.kind == "f" and dtype.itemsize > 8):
        raise InvalidDataset(f"The array {name!r} has the type {dtype}. Use numbers, truth values or text.")
    if not shape:
        raise InvalidDataset(f"The array {name!r} is a single value, but a column has one entry for each row.")
    if len(shape) > MOST_AXES:
        raise InvalidDataset(f"The array {name!r} has {len(shape)} axes, and the most is {MOST_AXES}.")
    if min(shape) < 0 or 0 in shape[1:]:  # it takes no room, so it could claim any number of rows
        raise InvalidDataset(f"The array {name!r} has the shape {list(shape)}, so its rows hold no values.")
    if dtype.itemsize > _MOST_VALUE_BYTES:
        raise InvalidDataset(f"Each text in the array {name!r} takes more than {_MOST_VALUE_BYTES:,} bytes.")
    if dtype.kind == "S":
        return np.dtype(f"U{dtype.itemsize}")
    return dtype.newbyteorder("=")


def converted(name: str, pieces: Iterator[Any], stored: np.dtype[Any]) -> Iterator[Bytes]:
    """Cast an array's pieces to the stored type, and yield their bytes."""
    for piece in pieces:
        if piece.dtype.kind == "S":
            piece = np.strings.decode(piece, "utf-8", "replace")
        elif piece.dtype.kind == "b":
            piece = piece.view(np.uint8)  # so that any byte becomes 0 or 1
        content = np.ascontiguousarray(piece, stored).reshape(-1).view(np.uint8).data
        if stored.kind == "U" and np.frombuffer(content, np.uint32).max(initial=0) > sys.maxunicode:
            raise InvalidDataset(f"The array {name!r} holds text that is not valid Unicode.")
        yield content


def _check_rows(columns: list[ColumnSource]) -> None:
    if not columns:
        raise InvalidDataset("The file holds no arrays.")
    first = columns[0]
    seen = set()
    for column in columns:
        if not column.name:
            raise InvalidDataset("An array in the file has no name.")
        if column.name in seen:
            raise InvalidDataset(f"The file holds two arrays called {column.name!r}.")
        seen.add(column.name)
        if column.shape[0] != first.shape[0]:
            raise InvalidDataset(
                f"The array {column.name!r} has {column.shape[0]} rows, but {first.name!r} has {first.shape[0]}. "
                "Each array is a column, with the rows along its first axis."
            )
    if not first.shape[0]:
        raise InvalidDataset("The dataset has no rows.")
