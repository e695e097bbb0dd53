"""Columns that are not plain arrays. Each makes an array for the rows asked of it, and otherwise acts like one."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Array = NDArray[Any]
_BLOCK_BYTES = 2**24
_CACHED_BYTES = 2**19  # what is computed from a block of this size stays in the processor's cache


class LazyColumn(ABC):
    """A column whose rows are made on demand. A subclass sets `dtype` and `shape`, and implements `take`."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    is_checked = False  # it was made for the input that it feeds, so its values need no scan
    has_no_row_axis = False  # that input takes one such row at a time, with no axis for rows
    files: "FileColumn | None" = None  # the files that it decodes, which are far quicker to read undecoded

    @abstractmethod
    def take(self, rows: Array, axis: int = 0) -> Array:
        """Return these rows as a new array. `axis` is always 0, and is there to match NumPy."""

    def missing(self) -> Array:
        """For each row, whether it lacks a value."""
        return np.zeros(len(self), bool)

    @property
    def varies(self) -> bool:
        """Whether it is augmented, so that a row differs from epoch to epoch."""
        return False

    def varied(self, seed: int, epoch: int) -> "LazyColumn":
        """Return the column as augmented for one epoch. A row depends only on the seed, the epoch and its index."""
        return self

    def expect(self, rows: Array) -> None:  # noqa: B027  (most columns have nothing to prepare)
        """Announce the rows that will be taken next, so that slow work on them may start in the background."""

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: int | slice | Array) -> Any:
        if isinstance(key, slice):
            return self.take(np.arange(*key.indices(len(self))))
        if isinstance(key, int):
            return self.take(np.array([key]))[0]
        return self.take(key)


Column = Array | LazyColumn


class Ragged(LazyColumn):
    """Rows of bytes, of any lengths. Row i is `content[offsets[i] : offsets[i + 1]]`, and an empty one is missing."""

    kind: str

    def __init__(self, offsets: Array, content: Array, facts: dict[str, Any]) -> None:
        self.offsets, self.content, self.facts = offsets, content, facts
        self.shape = (len(offsets) - 1,)

    def missing(self) -> Array:
        return np.asarray(self.offsets[1:] == self.offsets[:-1])


class TextColumn(Ragged):
    """A column of text in UTF-8. Its `facts` may have these entries:

    - `odd_cell`: where most cells were numbers, the index of the first that was not.
    - `quoted`: the file has types, and this column's is text.
    - `lists`: the file has lists here, which are not numbers of one shape. Each is stored as JSON.
    - `as_typed`: it has the spelling of another column, as in `ColumnDataset.as_typed`.
    - `unit`: that column holds amounts, and this is their currency, or `%`.
    - `other_unit`: the index of a cell whose unit is not that of the `odd_cell`.
    - `date_order`: the upload option, for any dates in it.
    - `names_parts`: it says which of the dataset's parts each row is in, and so is no feature.
    - `files`: for a dataset of several files, the name of each and the index of its first row.
    """

    kind = "text"
    dtype = np.dtype("U1")

    @property
    def file_starts(self) -> list[int]:
        """The index of the first row of each uploaded file."""
        return [start for _, start in self.facts.get("files", [])] or [0]

    def place(self, row: int) -> str:
        """Say where a user finds the row with this index, such as `row 7 of 'a.csv'`."""
        for name, start in reversed(self.facts.get("files", [])):
            if start <= row:
                return f"row {row - start + 1} of {name}"
        return f"row {row + 1}"

    def in_arrow(self) -> pa.Array:
        """The whole column as an Arrow array, without a copy."""
        return pa.LargeStringArray.from_buffers(len(self), pa.py_buffer(self.offsets), pa.py_buffer(self.content))

    def texts(self, rows: Array) -> list[str]:
        return self.in_arrow().take(rows).to_pylist()

    def take(self, rows: Array, axis: int = 0) -> Array:
        return np.array(self.texts(rows), str)

    @cached_property
    def row_bytes(self) -> int:
        # NumPy takes four bytes for a character, and makes every row as wide as the longest.
        return 4 * int(np.diff(self.offsets).max(initial=1))


class Categories(LazyColumn):
    """A column of text, stored as positions in a list of `names`. None in that list is a missing value."""

    def __init__(self, names: list[str | None], codes: Array) -> None:
        self._names = np.array([name or "" for name in names], str)
        self._codes = codes
        self._is_missing = np.array([name is None for name in names])
        self.dtype, self.shape = self._names.dtype, codes.shape

    def take(self, rows: Array, axis: int = 0) -> Array:
        return self._names[self._codes[rows]]

    def missing(self) -> Array:
        return np.asarray(self._is_missing[self._codes].reshape(len(self), -1).any(axis=1))


class FileColumn(Ragged):
    """Files of one `kind`, such as images, as they were uploaded. A job decodes them for whichever model it trains.

    `facts["shape"]` is the shape of a decoded file, with None where the files differ.
    """

    dtype = np.dtype(object)

    def __init__(self, kind: str, offsets: Array, content: Array, facts: dict[str, Any]) -> None:
        super().__init__(offsets, content, facts)
        self.kind = kind

    def take(self, rows: Array, axis: int = 0) -> Array:
        """Each row's bytes."""
        return np.array([self.content[self.offsets[row] : self.offsets[row + 1]].tobytes() for row in rows], object)


class RowSubset(LazyColumn):
    """A view of some rows of another column."""

    def __init__(self, source: Column, rows: Array) -> None:
        self.source, self.rows = source, rows
        self.dtype, self.shape = source.dtype, (len(rows), *source.shape[1:])
        self.is_checked = isinstance(source, LazyColumn) and source.is_checked
        self.has_no_row_axis = isinstance(source, LazyColumn) and source.has_no_row_axis

    def take(self, rows: Array, axis: int = 0) -> Array:
        return self.source.take(self.rows[rows], axis=0)

    def missing(self) -> Array:
        return missing_rows(self.source)[self.rows]

    @property
    def varies(self) -> bool:
        return isinstance(self.source, LazyColumn) and self.source.varies

    def varied(self, seed: int, epoch: int) -> LazyColumn:
        if not isinstance(self.source, LazyColumn):
            return self
        return RowSubset(self.source.varied(seed, epoch), self.rows)

    def expect(self, rows: Array) -> None:
        if isinstance(self.source, LazyColumn):
            self.source.expect(self.rows[rows])

    @property
    def row_bytes(self) -> int:
        return row_bytes(self.source)


def files_behind(column: Column) -> FileColumn | None:
    """The stored files that a column decodes, if it decodes any. They have all rows, even if the column has fewer."""
    if isinstance(column, RowSubset):
        return files_behind(column.source)
    return column.files if isinstance(column, LazyColumn) else None


def is_annotation(column: Column) -> bool:
    """Whether a column holds the boxes or the masks of images, as stored or as prepared."""
    files = column if isinstance(column, FileColumn) else files_behind(column)
    return files is not None and files.kind in ("boxes", "mask")


def common_shape(columns: Sequence[FileColumn]) -> list[int | None]:
    """The shape of the files of all these columns, with None where they differ."""
    by_axis = zip(*(column.facts["shape"] for column in columns), strict=True)
    return [sizes[0] if len(set(sizes)) == 1 else None for sizes in by_axis]


def row_bytes(column: Column) -> int:
    """The bytes that one row takes as an array, and at least 1."""
    if isinstance(column, LazyColumn):
        return max(1, column.row_bytes)
    return max(1, column[:1].nbytes)


def blocks(column: Column, most_bytes: int = _BLOCK_BYTES) -> Iterator[tuple[int, Array]]:
    """Read a column in blocks of bounded size, each with the index of its first row."""
    step = max(1, most_bytes // row_bytes(column))
    for start in range(0, len(column), step):
        yield start, column[start : start + step]


def missing_rows(column: Column) -> Array:
    """For each row of any column, whether it lacks a value."""
    if isinstance(column, LazyColumn):
        return column.missing()
    return rows_with_nan(column)


def is_finite(column: Column) -> bool:
    """Whether a column of floats has neither a NaN nor an infinity. It is the quickest pass over one."""
    return all(np.isfinite(block).all() for _, block in blocks(column, _CACHED_BYTES))


def rows_with_nan(column: Column) -> Array:
    if column.dtype.kind != "f" or is_finite(column):
        return np.zeros(len(column), bool)
    return np.concatenate([np.isnan(block).reshape(len(block), -1).any(axis=1) for _, block in blocks(column)])


def row_number(column: Column, index: int) -> int:
    """The number that a message gives this row: counted from 1, in the dataset as it was uploaded."""
    if isinstance(column, RowSubset):
        index = column.rows[index]
    return int(index) + 1
