"""Reads an `.npz`, each array as a column. It streams, and never unpickles."""

import math
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from onnxfit.archives import ZIP_DAMAGE, open_zip
from onnxfit.data.arrays.npy import BAD_HEADER, read_header
from onnxfit.data.arrays.writing import converted, stored_dtype, write_arrays
from onnxfit.data.columns import Bytes, ColumnSource, check_column_count
from onnxfit.data.lazy import blocks
from onnxfit.errors import InvalidDataset, first_line

_PIECE_BYTES = 2**19  # a piece stays in the processor's cache from its reading, through its checksum, to its writing


def convert_npz(source: Path, target: Path, most_bytes: int) -> None:
    try:
        with open_zip(source, most_bytes, "The .npz file") as archive:
            members = [each for each in archive.infolist() if not re.search(r"/\Z|__MACOSX", each.filename)]
            check_column_count(len(members))
            write_arrays(target, [_column(archive, member, target.parent) for member in members], most_bytes)
    except ZIP_DAMAGE as error:
        raise InvalidDataset(f"The .npz file is damaged or cut short: {first_line(error)}.") from None


def _column(archive: zipfile.ZipFile, member: zipfile.ZipInfo, scratch: Path) -> ColumnSource:
    """Check one array's header, and return a column that streams its values when it is written."""
    name = member.filename.removesuffix(".npy")
    with archive.open(member) as file:
        try:
            shape, fortran_order, dtype, start = read_header(file)
        except BAD_HEADER:
            raise InvalidDataset(f"The zip's member {member.filename!r} is not a NumPy array.") from None
    stored = stored_dtype(name, dtype, shape)
    if member.file_size - start != math.prod(shape) * dtype.itemsize:
        raise InvalidDataset(f"The array {name!r} does not hold as many values as its shape {list(shape)} says.")

    def content() -> Iterator[Bytes]:
        with archive.open(member) as file:
            file.read(start)
            size = member.file_size - start
            pieces = _pieces(file, dtype, size)
            if fortran_order:
                pieces = _transposed(pieces, dtype, shape, scratch)
            yield from converted(name, pieces, stored)

    return ColumnSource(name, stored, shape, content())


def _pieces(file: IO[bytes], dtype: np.dtype[Any], size: int) -> Iterator[Any]:
    step = max(1, _PIECE_BYTES // dtype.itemsize) * dtype.itemsize
    for start in range(0, size, step):
        if len(chunk := file.read(step)) != min(step, size - start):
            raise EOFError("an array is shorter than its header says")
        yield np.frombuffer(chunk, dtype)


def _transposed(pieces: Iterator[Any], dtype: np.dtype[Any], shape: tuple[int, ...], scratch: Path) -> Iterator[Any]:
    """Yield a column-major array, as pandas saves them, in blocks of rows. It goes through a temporary file."""
    path = scratch / "column-major"
    with path.open("wb") as copy:
        copy.writelines(piece.tobytes() for piece in pieces)
    yield from (block for _, block in blocks(np.memmap(path, dtype, "r", shape=shape, order="F")))
    path.unlink()
