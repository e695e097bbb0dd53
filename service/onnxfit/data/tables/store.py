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
class _StoredBlock:
    """Where one block's values lie in the temporary file."""

    start: int
    size: int
    dtype: np.dtype[Any]


@dataclass
class _StoredColumn:
    """The blocks of one column, in order."""

    rows: int = 0
    row_shape: tuple[int, ...] = ()
    values: list[_StoredBlock] = field(default_factory=list)
    lengths: list[_StoredBlock] = field(default_factory=list)  # of each text


class ColumnStore:
    """Holds a table's blocks on disk until its columns are complete.

    All columns share one temporary file, so a wide table needs no more open files than a narrow one.
    """

    def __init__(self, folder: Path, most_bytes: int) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115  (closed by __exit__)
        self._columns: dict[int, _StoredColumn] = {}
        self._size = 0
        self._most_bytes = most_bytes

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def add(self, position: int, values: Array | pa.Array) -> None:
        """Append rows to a column. Numbers come as a NumPy array, and text as Arrow strings."""
        column = self._columns.setdefault(position, _StoredColumn())
        column.rows += len(values)
        if isinstance(values, np.ndarray):
            column.row_shape = values.shape[1:]
            column.values.append(self._write(values))
        else:
            offsets, content = string_buffers(values.fill_null("") if values.null_count else values)
            column.lengths.append(self._write(np.diff(offsets)))
            column.values.append(self._write(content[offsets[0] : offsets[-1]]))

    def forget(self, position: int) -> None:
        self._columns.pop(position, None)

    def source(self, position: int, name: str, facts: dict[str, Any]) -> ColumnSource | RaggedSource:
        """Return a finished column, for `write_dataset`. `facts` are kept only for a column of text."""
        column = self._columns[position]
        self._file.flush()
        if column.lengths:
            offsets = self._offsets(column)
            return RaggedSource(name, "text", offsets, self._content(column, np.dtype(np.uint8)), facts)
        dtype = np.result_type(*{block.dtype for block in column.values})  # one gap makes whole numbers floats
        return ColumnSource(name, dtype, (column.rows, *column.row_shape), self._content(column, dtype))

    def _offsets(self, column: _StoredColumn) -> Array:
        """Compute a text column's offsets. They take eight bytes a row, so they are kept in the file and mapped."""
        start = self._write(np.zeros(1, np.int64)).start
        end = 0
        for block in column.lengths:
            ends = np.cumsum(self._read(block), dtype=np.int64) + end
            if len(ends):
                end = int(ends[-1])
            self._write(ends)
        self._file.flush()
        return np.memmap(self._file, np.int64, "r", start, (column.rows + 1,))

    def _content(self, column: _StoredColumn, dtype: np.dtype[Any]) -> Iterator[memoryview]:
        for block in column.values:
            yield self._read(block).astype(dtype, copy=False).data

    def _write(self, values: Array) -> _StoredBlock:
        block = _StoredBlock(self._size, values.nbytes, values.dtype)
        check_unpacked_size(self._size + block.size, self._most_bytes, "The table")
        self._size += self._file.write(np.ascontiguousarray(values).reshape(-1).data)
        return block

    def _read(self, block: _StoredBlock) -> Array:
        return np.frombuffer(os.pread(self._file.fileno(), block.size, block.start), block.dtype)


def string_buffers(cells: pa.Array) -> tuple[Array, Array]:
    """The offsets and the bytes of Arrow strings, without a copy."""
    _, offsets, content = cells.buffers()
    bounds = np.frombuffer(offsets, np.int32)[cells.offset : cells.offset + len(cells) + 1]
    return bounds, np.frombuffer(content or b"", np.uint8)
