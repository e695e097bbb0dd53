"""Reads an `.npz`, each array as a column. It streams, and never unpickles."""

import math
import shutil
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from onnxfit.data.columns import ColumnSource, blocks, write_dataset
from onnxfit.data.unpacking import check_unpacked_size
from onnxfit.errors import InvalidDataset, first_line

_CHUNK_BYTES = 2**24
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError)
_BAD_HEADER = (ValueError, SyntaxError, TypeError, tokenize.TokenError)


def convert_npz(source: Path, target: Path, most_bytes: int) -> None:
    try:
        with zipfile.ZipFile(source) as archive:
            members = [each for each in archive.infolist() if not each.is_dir() and "__MACOSX" not in each.filename]
            columns = [_column(archive, member, target.parent) for member in members]
            check_rows(columns)
            check_unpacked_size(sum(member.file_size for member in members), most_bytes, "The .npz file")
            write_dataset(target, columns)
    except _DAMAGE as error:
        raise InvalidDataset(f"The .npz file is damaged or cut short: {first_line(error)}.") from None


def _column(archive: zipfile.ZipFile, member: zipfile.ZipInfo, scratch: Path) -> ColumnSource:
    name = member.filename.removesuffix(".npy")
    with archive.open(member) as file:
        try:
            read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            shape, fortran_order, dtype = read_header(file)
        except _BAD_HEADER:
            raise InvalidDataset(f"The zip's member {member.filename!r} is not a NumPy array.") from None
        start = file.tell()
    stored = stored_dtype(name, dtype, shape)
    if min(shape) < 0 or member.file_size - start != math.prod(shape) * dtype.itemsize:
        raise InvalidDataset(f"The array {name!r} does not hold as many values as its shape {list(shape)} says.")

    def content() -> Iterator[bytes]:
        with archive.open(member) as file:
            file.read(start)
            yield from converted(
                _transposed(file, dtype, shape, scratch) if fortran_order else _pieces(file, dtype), stored
            )

    return ColumnSource(name, stored, shape, content())


def stored_dtype(name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> np.dtype[Any]:
    """The type of the column that such an array becomes. Refuses one that cannot be a column."""
    if dtype.hasobject:
        raise InvalidDataset(
            f"The array {name!r} holds Python objects, which only a pickle can store. Give it a type before saving, "
            "such as `.astype(str)` or `.astype('float32')`."
        )
    if dtype.kind not in "biufUS" or not dtype.itemsize or (dtype.kind == "f" and dtype.itemsize > 8):
        raise InvalidDataset(f"The array {name!r} has the type {dtype}. Use numbers, truth values or text.")
    if not shape:
        raise InvalidDataset(f"The array {name!r} is a single value, but a column has one entry for each row.")
    return np.dtype(f"U{dtype.itemsize}") if dtype.kind == "S" else dtype.newbyteorder("=")


def converted(pieces: Iterator[Any], stored: np.dtype[Any]) -> Iterator[bytes]:
    for piece in pieces:
        text = np.strings.decode(piece, "utf-8", "replace") if piece.dtype.kind == "S" else piece
        yield text.astype(stored, copy=False).tobytes()


def _pieces(file: IO[bytes], dtype: np.dtype[Any]) -> Iterator[Any]:
    while chunk := file.read(max(1, _CHUNK_BYTES // dtype.itemsize) * dtype.itemsize):
        yield np.frombuffer(chunk, dtype)


def _transposed(file: IO[bytes], dtype: np.dtype[Any], shape: tuple[int, ...], scratch: Path) -> Iterator[Any]:
    """A column-major array, as pandas gives them, in blocks of rows."""
    path = scratch / "column-major"
    with path.open("wb") as copy:
        shutil.copyfileobj(file, copy)
    yield from (block for _, block in blocks(np.memmap(path, dtype, "r", shape=shape, order="F")))
    path.unlink()


def check_rows(columns: list[ColumnSource]) -> None:
    if not columns:
        raise InvalidDataset("The file holds no arrays.")
    first, seen = columns[0], set()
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
