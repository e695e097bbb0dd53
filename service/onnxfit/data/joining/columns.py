"""Gives a column that comes in several files the one type that it would have had in a single file."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from onnxfit.data.columns import ColumnDataset, ColumnSource, RaggedSource
from onnxfit.data.joining.classes import joined_files
from onnxfit.data.lazy import Column, FileColumn, TextColumn, blocks, missing_rows
from onnxfit.data.tables.amounts import PERCENT
from onnxfit.data.tables.cells import TEXT, TRUTH, CellReader
from onnxfit.data.tables.store import ColumnStore
from onnxfit.errors import InvalidDataset
from onnxfit.schemas.descriptions import Notice

_ROWS_TRIED = 1000


@dataclass(frozen=True)
class ColumnPiece:
    """The rows of a column that come from one file."""

    file: str  # as a message names it
    start: int  # the index of its first row in the whole
    values: Column
    typed: TextColumn | None  # as in `ColumnDataset.as_typed`
    stated_unit: str | None  # in the table's row of units
    is_empty: bool  # then it suits any type

    @classmethod
    def of(cls, dataset: ColumnDataset, name: str, file: str, start: int) -> "ColumnPiece":
        values = dataset.columns[name]
        is_empty = values.ndim == 1 and bool(missing_rows(values).all())
        return cls(file, start, values, dataset.as_typed.get(name), dataset.units.get(name), is_empty)

    @property
    def is_text(self) -> bool:
        return self.values.dtype.kind == "U"

    @property
    def facts(self) -> dict[str, Any]:
        if isinstance(self.values, TextColumn):
            return self.values.facts
        if self.typed is None:
            return {}
        return self.typed.facts

    @property
    def kind(self) -> str:
        """What it holds, for a message."""
        if isinstance(self.values, FileColumn):
            return f"{self.values.kind} files"
        if self.values.ndim > 1:
            return f"{'text' if self.is_text else 'numbers'} in rows of shape {list(self.values.shape[1:])}"
        if self.is_text:
            return f"text, such as {str(self.values[self.first_text_row])[:60]!r} in row {self.first_text_row + 1},"
        return "truth values" if self.values.dtype.kind == "b" else "numbers"

    @property
    def first_text_row(self) -> int:
        """In a piece of text, the first row that is not a number."""
        return self.facts.get("odd_cell", int(missing_rows(self.values).argmin()))

    def cells(self, as_typed: bool) -> Iterator[pa.Array]:
        """Yield its cells as text, in blocks. Only `as_typed` keeps the spelling of a missing value, such as `NA`."""
        if self.typed is None or (self.is_text and not as_typed):
            yield from _texts(self.values)
            return
        if as_typed:
            yield from _texts(self.typed)
            return
        gaps = missing_rows(self.values)
        start = 0
        for cells in _texts(self.typed):
            yield pc.if_else(gaps[start : start + len(cells)], "", cells)
            start += len(cells)


class ColumnJoiner:
    """Joins columns one at a time, and collects the dataset's `sources` and any warnings."""

    def __init__(self, store: ColumnStore) -> None:
        self._store = store
        self.sources: list[ColumnSource | RaggedSource] = []
        self.notices: list[Notice] = []

    def add(self, name: str, pieces: Sequence[ColumnPiece]) -> None:
        """Join the pieces of one column. Refuses pieces that hold different kinds of values."""
        if any("lists" in piece.facts for piece in pieces):
            pieces = [_as_lists(piece) for piece in pieces]
        filled = _filled(pieces)
        for piece in filled:
            if _form(piece) != _form(filled[0]):
                raise _differing(name, piece, filled[0])
        self._check_units(name, filled)
        first = filled[0]
        if isinstance(first.values, FileColumn):
            self._add_files(name, pieces, first)
        elif first.is_text and first.values.size > len(first.values):
            self._add_arrays_of_text(name, pieces, first)
        elif all(piece.is_text for piece in filled):
            self._add_text(name, pieces)
        else:
            among_truths = any(piece.values.dtype.kind == "b" for piece in filled)
            pieces = [_as_numbers(piece, among_truths) for piece in pieces]
            if text := next((piece for piece in _filled(pieces) if piece.is_text), None):
                self._add_numbers_as_text(name, pieces, text)
            else:
                self._add_numbers(name, pieces)

    def _check_units(self, name: str, pieces: list[ColumnPiece]) -> None:
        for units in ([piece.stated_unit for piece in pieces], [piece.facts.get("unit") for piece in pieces]):
            files = {unit: piece.file for piece, unit in zip(pieces, units, strict=True) if unit}
            if len(files) > 1:
                (unit, file), (other_unit, other_file), *_ = files.items()
                detail = f"Column {name!r} is in {unit!r} in {file}, but in {other_unit!r} in {other_file}."
                raise InvalidDataset(f"{detail} Give all files in one unit.", "files_differ")
        shares = next((piece for piece in pieces if piece.facts.get("unit") == PERCENT), None)
        plain = next((piece for piece in pieces if not piece.is_text and "unit" not in piece.facts), None)
        if shares and plain:  # a workbook's are shares too, but a text file's may not be
            detail = (
                f"Column {name!r} has percentages in {shares.file}, where 12% is 0.12, and plain numbers in "
                f"{plain.file}, which were taken as they are."
            )
            self.notices.append(Notice(code="mixed_units", detail=detail))

    def _add_numbers(self, name: str, pieces: Sequence[ColumnPiece]) -> None:
        filled = _filled(pieces)
        if truths := next((piece for piece in filled if piece.values.dtype.kind == "b"), None):
            for piece in filled:
                if not all(np.isin(block[~np.isnan(block)], (0, 1)).all() for _, block in blocks(piece.values)):
                    raise _differing(name, piece, truths)
        position = len(self.sources)
        row_shape = filled[0].values.shape[1:]
        for piece in pieces:
            values = piece.values
            if piece.is_empty:
                values = np.broadcast_to(np.nan, (len(values), *row_shape))
            for _, block in blocks(values):
                self._store.add(position, block.reshape(-1, *row_shape))
        self.sources.append(self._store.source(position, name, {}))
        if not row_shape:
            self._add_spelling(name, pieces)

    def _add_numbers_as_text(self, name: str, pieces: Sequence[ColumnPiece], text: ColumnPiece) -> None:
        """Join numbers with text. Categories and dates may be all digits in one file, but measurements are refused."""
        numbers = [piece for piece in _filled(pieces) if not piece.is_text]
        for piece in numbers:
            if _are_measurements(piece.values):
                raise _differing(name, text, piece)
        if numbers:
            detail = f"Column {name!r} was read as text: it holds {text.kind} in {text.file}, but only"
            self.notices.append(Notice(code="odd_cell", detail=f"{detail} {numbers[0].kind} in {numbers[0].file}."))
        self._add_text(name, pieces, {"odd_cell": text.start + text.first_text_row})

    def _add_text(self, name: str, pieces: Sequence[ColumnPiece], facts: dict[str, Any] | None = None) -> None:
        self._add_cells(name, pieces, _joined_facts(pieces) | (facts or {}))
        self._add_spelling(name, pieces)

    def _add_spelling(self, name: str, pieces: Sequence[ColumnPiece]) -> None:
        """Store the column's text beside its values, if any file kept it."""
        if any(piece.typed is not None for piece in pieces):
            self._add_cells(name, pieces, _joined_facts(pieces) | {"as_typed": True})

    def _add_cells(self, name: str, pieces: Sequence[ColumnPiece], facts: dict[str, Any]) -> None:
        position = len(self.sources)
        for piece in pieces:
            for cells in piece.cells(as_typed="as_typed" in facts):
                self._store.add(position, cells)
        self.sources.append(self._store.source(position, name, facts))

    def _add_arrays_of_text(self, name: str, pieces: Sequence[ColumnPiece], first: ColumnPiece) -> None:
        position = len(self.sources)
        for piece in pieces:
            if _form(piece) != _form(first):  # an array has no way to lack a text
                raise _differing(name, piece, first)
            for _, block in blocks(piece.values):
                self._store.add(position, block.reshape(-1, *first.values.shape[1:]))
        self.sources.append(self._store.source(position, name, {}))

    def _add_files(self, name: str, pieces: Sequence[ColumnPiece], first: ColumnPiece) -> None:
        files = [piece.values for piece in pieces if isinstance(piece.values, FileColumn)]
        if len(files) < len(pieces):
            raise _differing(name, next(each for each in pieces if _form(each) != _form(first)), first)
        self.sources.append(joined_files(name, files))


def _filled(pieces: Sequence[ColumnPiece]) -> list[ColumnPiece]:
    """The pieces that hold any value, or the first piece if none does."""
    return [piece for piece in pieces if not piece.is_empty] or [pieces[0]]


def _form(piece: ColumnPiece) -> tuple[object, ...]:
    """What a column's pieces must have in common. Axes of size 1 do not count, and single numbers may join text."""
    sizes = tuple(size for size in piece.values.shape[1:] if size != 1)
    kind_of_files = piece.values.kind if isinstance(piece.values, FileColumn) else None
    return kind_of_files, sizes, bool(sizes) and piece.is_text


def _differing(name: str, piece: ColumnPiece, other: ColumnPiece) -> InvalidDataset:
    detail = f"Column {name!r} holds {piece.kind} in {piece.file}, but {other.kind} in {other.file}."
    return InvalidDataset(f"{detail} Give it the same kind of value in all files.", "files_differ")


def _as_lists(piece: ColumnPiece) -> ColumnPiece:
    """Write rows of numbers as lists in JSON. A file has such rows if its lists happen to be equally long."""
    if piece.is_text or piece.values.ndim != 2 or isinstance(piece.values, FileColumn):
        return piece
    cells = [
        "" if np.isnan(row).all() else json.dumps(row.tolist()) for _, block in blocks(piece.values) for row in block
    ]
    content = np.frombuffer("".join(cells).encode(), np.uint8)
    return replace(piece, values=TextColumn(np.cumsum([0, *map(len, cells)]), content, {"lists": True}))


def _as_numbers(piece: ColumnPiece, among_truths: bool) -> ColumnPiece:
    """Convert a piece of text that spells numbers, as Parquet's strings may. Any other piece is returned as it is.

    With `among_truths`, truth values are converted too: a file of nothing but `N` is read as text by itself.
    """
    if not piece.is_text or piece.is_empty:
        return piece
    reader = CellReader(decimal=".")
    parts = []
    for cells in _texts(piece.values):
        counts, reading, values = reader.scan(cells)
        is_in_doubt = counts.units or (counts.doubt and "," in counts.doubt[1])
        if reading == TEXT or is_in_doubt or (reading == TRUTH and not among_truths):
            return piece
        parts.append(values)
    typed = _text_column(piece.values) if piece.typed is None else piece.typed
    return replace(piece, values=np.concatenate(parts), typed=typed)


def _text_column(values: Column) -> TextColumn:
    if isinstance(values, TextColumn):
        return values
    cells = pa.concat_arrays([each.cast(pa.large_string()) for each in _texts(values)])
    _, offsets, content = cells.buffers()
    return TextColumn(np.frombuffer(offsets, np.int64, len(cells) + 1), np.frombuffer(content, np.uint8), {})


def _texts(column: Column) -> Iterator[pa.Array]:
    """Yield a column of single values as Arrow strings, in blocks. A missing value is empty."""
    if isinstance(column, TextColumn):
        step = max(1, 2**26 // column.row_bytes) if len(column.content) else len(column)
        for start in range(0, len(column), step):
            yield pa.concat_arrays([column.in_arrow()[start : start + step]]).cast(pa.string())
        return
    for _, block in blocks(column):
        if block.dtype.kind == "U":
            yield pa.array([cell.encode(errors="replace") for cell in block.reshape(-1).tolist()], pa.string())
        else:
            yield pa.array(block.reshape(-1), from_pandas=True).cast(pa.string()).fill_null("")


def _are_measurements(values: Column) -> bool:
    """Whether a column has fractions, and too many distinct ones to be codes such as 1.2."""
    sample = np.asarray(values[:_ROWS_TRIED], np.float64)
    sample = sample[np.isfinite(sample)]
    return bool((sample % 1).any()) and 2 * len(np.unique(sample)) > len(sample)


def _joined_facts(pieces: Sequence[ColumnPiece]) -> dict[str, Any]:
    facts: dict[str, Any] = {"files": [[piece.file, piece.start] for piece in pieces]}
    for key, value in chain.from_iterable(piece.facts.items() for piece in pieces):
        if key in ("lists", "unit", "date_order", "names_parts"):
            facts.setdefault(key, value)
    if all("quoted" in piece.facts for piece in _filled(pieces)):
        facts["quoted"] = True
    if odd := next((piece for piece in pieces if "odd_cell" in piece.facts), None):
        facts |= {key: odd.start + odd.facts[key] for key in ("odd_cell", "other_unit") if key in odd.facts}
    return facts
