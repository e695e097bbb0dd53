"""Collects a table block by block on disk, since a stored dataset is written column by column."""

import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa

from onnxfit.archives import check_unpacked_size
from onnxfit.data.columns import ColumnSource, RaggedSource
from onnxfit.data.lazy import Array


@dataclass(frozen=True)
class _Piece:
    start: int
    size: int
    dtype: np.dtype[Any]


@dataclass
class _Column:
    rows: int = 0
    row_shape: tuple[int, ...] = ()
    values: list[_Piece] = field(default_factory=list)
    lengths: list[_Piece] = field(default_factory=list)  # of each text


class ColumnStore:
    """All columns share one temporary file, so a wide table needs no more open files than a narrow one."""

    def __init__(self, folder: Path, most_bytes: int) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115  (closed by __exit__)
        self._columns: dict[int, _Column] = {}
        self._size, self._most_bytes = 0, most_bytes

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def add(self, position: int, values: Array | pa.Array) -> None:
        """Numbers come as a NumPy array, and text as Arrow strings."""
        column = self._columns.setdefault(position, _Column())
        column.rows += len(values)
        if isinstance(values, np.ndarray):
            column.row_shape = values.shape[1:]
            column.values.append(self._write(values))
        else:
            offsets, content = string_buffers(values.fill_null("") if values.null_count else values)
            column.lengths.append(self._write(np.diff(offsets)))
            column.values.append(self._write(content[offsets[0] : offsets[-1]]))

    def forget(self, position: int) -> None:
        del self._columns[position]

    def source(self, position: int, name: str, facts: dict[str, Any]) -> ColumnSource | RaggedSource:
        """`facts` are kept for a column of text."""
        column = self._columns[position]
        self._file.flush()
        if column.lengths:
            offsets = self._offsets(column)
            return RaggedSource(name, "text", offsets, self._content(column, np.dtype(np.uint8)), facts)
        dtype = np.result_type(*{piece.dtype for piece in column.values})  # one gap makes whole numbers floats
        return ColumnSource(name, dtype, (column.rows, *column.row_shape), self._content(column, dtype))

    def _offsets(self, column: _Column) -> Array:
        """Mapped from the file, as they take eight bytes a row for each column of text."""
        start, end = self._write(np.zeros(1, np.int64)).start, 0
        for piece in column.lengths:
            ends = np.cumsum(self._read(piece), dtype=np.int64) + end
            end = int(ends[-1]) if len(ends) else end
            self._write(ends)
        self._file.flush()
        return np.memmap(self._file, np.int64, "r", start, (column.rows + 1,))

    def _content(self, column: _Column, dtype: np.dtype[Any]) -> Iterator[memoryview]:
        for piece in column.values:
            yield self._read(piece).astype(dtype, copy=False).data

    def _write(self, values: Array) -> _Piece:
        piece = _Piece(self._size, values.nbytes, values.dtype)
        check_unpacked_size(self._size + piece.size, self._most_bytes, "The table")
        self._size += self._file.write(np.ascontiguousarray(values).reshape(-1).data)
        return piece

    def _read(self, piece: _Piece) -> Array:
        return np.frombuffer(os.pread(self._file.fileno(), piece.size, piece.start), piece.dtype)


def string_buffers(cells: pa.Array) -> tuple[Array, Array]:
    """The offsets and the bytes of Arrow strings, without a copy."""
    _, offsets, content = cells.buffers()
    bounds = np.frombuffer(offsets, np.int32)[cells.offset : cells.offset + len(cells) + 1]
    return bounds, np.frombuffer(content or b"", np.uint8)
