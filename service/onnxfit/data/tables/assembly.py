"""Gives each column of a table of text cells its type, with all rows in mind, and writes the dataset.

Each block is stored by its own likeliest reading. A column is read a second time if its blocks disagree, or to keep
its spelling too.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from onnxfit.data.columns import check_column_count, check_column_name, write_dataset
from onnxfit.data.lazy import Array
from onnxfit.data.tables.cells import AS_TYPED, EITHER_MARK, TEXT, TRUTH, CellCounts, CellReader
from onnxfit.data.tables.list_cells import as_json_lists, begins_a_list_of_words
from onnxfit.data.tables.reporting import ColumnReporter, mark_of_amounts
from onnxfit.data.tables.spellings import MARKS, are_truth_values
from onnxfit.data.tables.store import ColumnStore
from onnxfit.data.tables.threads import map_ahead
from onnxfit.errors import InvalidDataset, listed
from onnxfit.schemas.descriptions import Notice
from onnxfit.spec.tables import TableOptions

Block = list[pa.Array | Array]  # some rows of each column: strings to be read, or finished values
_LISTS = "lists"  # a reading that is only tried once a column is known to be text
_INDEX_NAME = re.compile(r"|Unnamed: 0(\.\d+)?")
_AS_WRITTEN = ("prompt", "completion")
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum(me)?:?|gesamt:?", re.IGNORECASE)


@dataclass(frozen=True)
class CellTable:
    """A table whose cells are text, from a CSV, a sheet or JSON, ready to be given types."""

    names: list[str]  # as the header has them, so some may be empty
    blocks: Callable[[], Iterator[Block]]  # may be called twice
    place: Callable[[int], str]  # where a row of data is in the file, such as "line 7"
    has_header: bool = True
    points_are_usual: bool = True  # whether 1.234 has decimals if nothing speaks against it
    # For a format that has types of its own: what they tell of each column, as `TextColumn.facts` has it.
    facts: Sequence[Mapping[str, Any]] | None = None
    units: Sequence[str] = ()  # of the first columns


@dataclass
class _PendingColumn:
    """A column while its type is being chosen."""

    position: int
    name: str
    facts: dict[str, Any]
    reader: CellReader
    counts: CellCounts = field(default_factory=CellCounts)
    stored_as: set[str] = field(default_factory=set)
    reading: str = EITHER_MARK

    @property
    def is_stale(self) -> bool:
        """Whether some blocks were stored by a reading other than the one chosen in the end."""
        compatible = {self.reading}
        if self.reading in MARKS:
            compatible.add(EITHER_MARK)
        return bool(self.stored_as - compatible)

    @property
    def is_an_index(self) -> bool:
        return bool(_INDEX_NAME.fullmatch(self.name)) and self.stored_as == {EITHER_MARK} and not self.counts.units

    def loses_its_spelling(self) -> bool:
        """Whether its text must be kept beside its values, to match a model's categories or classes."""
        if self.reading == TEXT:
            return self.counts.has_named_gaps and not self.reader.is_typed
        is_a_word = self.reading == TRUTH or "quoted" in self.facts
        return is_a_word or self.counts.has_codes or self.counts.has_named_gaps


def write_cells(table: CellTable, target: Path, options: TableOptions, most_bytes: int) -> list[Notice]:
    """Choose each column's type, write the dataset to `target`, and return the warnings."""
    check_column_count(len(table.names))
    is_typed = table.facts is not None
    reader = CellReader(options.decimal, options.missing_values, is_typed)
    columns = [
        _PendingColumn(position, " ".join(name.split()), dict(table.facts[position]) if table.facts else {}, reader)
        for position, name in enumerate(table.names)
    ]
    if not is_typed:
        _keep_completions_as_written(columns, options)
    with ColumnStore(target.parent, most_bytes) as store:
        notices = _read_once(table, columns, store)
        notices += _choose_readings(table, columns, reader.marks)
        columns = [column for column in columns if column.name or column.counts.filled]
        if table.has_header:
            notices += _drop_index(columns)
        notices += _name_columns(columns, table.has_header)
        if not is_typed:
            _read_lists(table, columns, store)
        stale = [column for column in columns if column.is_stale]
        for column in stale:
            store.forget(column.position)
        respelled = [column for column in columns if column.loses_its_spelling()]
        # A column's text is stored under the complement of its position, which no other column has.
        text_copies = {~column.position: replace(column, reading=AS_TYPED) for column in respelled}
        _read_again(table, {column.position: column for column in stale} | text_copies, store)
        reporter = ColumnReporter(reader, options.date_order)
        for column in columns:
            column.facts |= reporter.facts_of(column.name, column.counts, column.reading)
        sources = [store.source(column.position, column.name, column.facts) for column in columns]
        for column in respelled:
            sources.append(store.source(~column.position, column.name, column.facts | {"as_typed": True}))
        stated = dict(enumerate(table.units))
        units = {column.name: stated[column.position] for column in columns if stated.get(column.position)}
        write_dataset(target, sources, units)
    return notices + reporter.notices()


def check_names(names: Sequence[str]) -> None:
    """Refuse a table with no columns, too many, or names that are invalid or repeated."""
    if not names:
        raise InvalidDataset("The table has no columns that hold values.")
    check_column_count(len(names))
    for name in names:
        check_column_name(name)
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InvalidDataset(f"The table has more than one column called {listed(repeated)}. Give each its own name.")


def _keep_completions_as_written(columns: list[_PendingColumn], options: TableOptions) -> None:
    """Read prompts and completions as a format with types would: a space before an answer is part of its token."""
    pair = [column for column in columns if column.name.lower() in _AS_WRITTEN]
    if len(pair) == 2:
        for column in pair:
            column.reader = CellReader(options.decimal, options.missing_values, is_typed=True)
            column.facts["quoted"] = True


def _read_once(table: CellTable, columns: list[_PendingColumn], store: ColumnStore) -> list[Notice]:
    """Store each block by its own likeliest reading, and count what each column holds."""

    def scan_column(column: _PendingColumn, cells: Array | pa.Array) -> tuple[CellCounts, str, Array | pa.Array]:
        if isinstance(cells, np.ndarray):  # already numbers
            return CellCounts(len(cells), len(cells)), EITHER_MARK, cells
        return column.reader.scan(cells)

    def scan_block(block: Block) -> tuple[Block, list[tuple[CellCounts, str, Array | pa.Array]]]:
        return block, [scan_column(column, cells) for column, cells in zip(columns, block, strict=True)]

    last = None
    for block, scanned in map_ahead(scan_block, (block for block in table.blocks() if block and len(block[0]))):
        last = block[0]
        for column, (counts, reading, values) in zip(columns, scanned, strict=True):
            column.counts.extend(counts)
            column.stored_as.add(reading)
            store.add(column.position, values)
    if last is None:
        raise InvalidDataset("The table has no rows of data.")
    if isinstance(last, pa.Array) and _TOTAL.fullmatch(cell := (last[-1].as_py() or "").strip()):
        rows = columns[0].counts.rows - 1
        detail = f"The last row begins with {cell!r}. If it is not data, upload the table with max_rows={rows}."
        return [Notice(code="total_row", detail=detail)]
    return []


def _choose_readings(table: CellTable, columns: list[_PendingColumn], allowed: tuple[str, ...]) -> list[Notice]:
    """Choose each column's reading. One that could have either decimal mark follows those that can have only one."""
    proven: dict[str, _PendingColumn] = {}  # for each mark, a column of plain numbers that can have no other
    proven_by_any = set()  # by amounts too
    for column in columns:
        marks = column.counts.marks(allowed)
        if len(marks) == 1:
            proven_by_any.add(marks[0])
            if not column.counts.units:
                proven[marks[0]] = column
    for column in columns:
        marks = column.counts.marks(allowed)
        doubt = column.counts.doubt
        if not marks:
            column.reading = TRUTH if are_truth_values(column.counts.words) else TEXT
        elif column.counts.units:
            column.reading = mark_of_amounts(column.counts, allowed, proven_by_any, table.points_are_usual) or TEXT
        elif len(marks) == 1 or not doubt:
            column.reading = marks[0]
        elif len(proven) == 1:
            column.reading = next(iter(proven))
        elif not proven and table.points_are_usual and "." in doubt[1]:
            column.reading = "."
        elif column.name.lower() in _AS_WRITTEN:
            column.reading = TEXT
        else:
            raise InvalidDataset(
                f"{table.place(doubt[0]).capitalize()}, column {column.name or column.position + 1!r}: {doubt[1]!r} "
                "may have decimals or a thousands separator, and no other cell tells which. Upload the table with "
                "decimal=point or decimal=comma.",
                "ambiguous_table",
            )
    if len(proven) < 2:
        return []
    detail = f"Column {proven['.'].name!r} was read with a decimal point, but {proven[','].name!r} with a comma."
    return [Notice(code="mixed_decimal_marks", detail=f"{detail} The upload option `decimal` allows only one.")]


def _drop_index(columns: list[_PendingColumn]) -> list[Notice]:
    """Remove the row numbers that pandas and R save in a first column with no name."""
    notices = []
    while len(columns) > 1 and columns[0].is_an_index:
        del columns[0]
        detail = "The first column has no name and holds whole numbers, so it was left out as row numbers."
        notices = [Notice(code="index_dropped", detail=f"{detail} Name it to keep it.")]
    return notices


def _name_columns(columns: list[_PendingColumn], has_header: bool) -> list[Notice]:
    """Give the unnamed columns the names column_1 and so on, and check all names."""
    given = []
    for number, column in enumerate(columns, 1):
        if not column.name:
            column.name = f"column_{number}"
            given.append(column.name)
    check_names([column.name for column in columns])
    if not given or not has_header:
        return []
    return [Notice(code="unnamed_columns", detail=f"The header has no name for what is now {listed(given)}.")]


def _read_lists(table: CellTable, columns: list[_PendingColumn], store: ColumnStore) -> None:
    """Store the columns whose cells all spell lists as JSON. Lists of numbers count only beside lists of words."""
    firsts = {column.position: column.counts.misfits.get(".", (0, ""))[1] for column in columns}
    if not any(map(begins_a_list_of_words, firsts.values())):
        return
    for column in columns:
        if not firsts[column.position].startswith("["):
            continue
        store.forget(column.position)
        for block in table.blocks():
            if (lists := as_json_lists(block[column.position])) is None:
                column.stored_as.add(_LISTS)  # which makes it stale, so that it is read again as text
                break
            store.add(column.position, lists)
        else:
            column.facts, column.stored_as = {"lists": True}, {TEXT}


def _read_again(table: CellTable, columns: dict[int, _PendingColumn], store: ColumnStore) -> None:
    """Read some columns a second time, by their chosen readings. The keys are their positions in the store."""
    if not columns:
        return

    def read(block: Block) -> Block:
        return [
            column.reader.read(block[column.position], column.reading, bool(column.counts.units))
            for column in columns.values()
        ]

    for block in map_ahead(read, (block for block in table.blocks() if len(block[0]))):
        for place, values in zip(columns, block, strict=True):
            store.add(place, values)
