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
from onnxfit.data.tables.findings import Findings, mark_of_amounts
from onnxfit.data.tables.spellings import MARKS, are_truth_values
from onnxfit.data.tables.store import ColumnStore
from onnxfit.data.tables.threads import map_ahead
from onnxfit.errors import InvalidDataset, listed
from onnxfit.schemas.descriptions import Notice
from onnxfit.spec.tables import TableOptions

Block = list[pa.Array | Array]  # some rows of each column: strings to be read, or finished values
_INDEX_NAME = re.compile(r"|Unnamed: 0(\.\d+)?")
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum(me)?:?|gesamt:?", re.IGNORECASE)


@dataclass(frozen=True)
class CellTable:
    names: list[str]  # as the header has them, so some may be empty
    blocks: Callable[[], Iterator[Block]]  # may be called twice
    place: Callable[[int], str]  # where a row of data is in the file, such as "line 7"
    has_header: bool = True
    points_are_usual: bool = True  # whether 1.234 has decimals if nothing speaks against it
    # For a format that has types of its own: what they tell of each column, as `TextColumn.facts` has it.
    facts: Sequence[Mapping[str, Any]] | None = None
    units: Sequence[str] = ()  # of the first columns


@dataclass
class _Column:
    position: int
    name: str
    facts: dict[str, Any]
    tally: CellCounts = field(default_factory=CellCounts)
    stored_as: set[str] = field(default_factory=set)
    reading: str = EITHER_MARK

    @property
    def is_stale(self) -> bool:
        return bool(self.stored_as - ({self.reading, EITHER_MARK} if self.reading in MARKS else {self.reading}))

    @property
    def is_an_index(self) -> bool:
        return bool(_INDEX_NAME.fullmatch(self.name)) and self.stored_as == {EITHER_MARK} and not self.tally.units

    def loses_its_spelling(self, is_typed: bool) -> bool:
        """Whether its values lack something that a model's categories or classes might speak of."""
        if self.reading == TEXT:
            return self.tally.has_named_gaps and not is_typed
        is_a_word = self.reading == TRUTH or "quoted" in self.facts
        return is_a_word or self.tally.has_codes or self.tally.has_named_gaps


def write_cells(table: CellTable, target: Path, options: TableOptions, most_bytes: int) -> list[Notice]:
    check_column_count(len(table.names))
    is_typed = table.facts is not None
    reader = CellReader(options.decimal, options.missing_values, is_typed)
    columns = [
        _Column(position, " ".join(name.split()), dict(table.facts[position]) if table.facts else {})
        for position, name in enumerate(table.names)
    ]
    with ColumnStore(target.parent, most_bytes) as store:
        notices = _read_once(table, columns, reader, store)
        notices += _choose_readings(table, columns, reader.marks)
        columns = [column for column in columns if column.name or column.tally.filled]
        if table.has_header:
            notices += _drop_index(columns)
        notices += _name(columns, table.has_header)
        stale = [column for column in columns if column.is_stale]
        for column in stale:
            store.forget(column.position)
        respelled = [column for column in columns if column.loses_its_spelling(is_typed)]
        twins = {~each.position: replace(each, reading=AS_TYPED) for each in respelled}  # stored beside the values
        _read_again(table, {each.position: each for each in stale} | twins, reader, store)
        findings = Findings(reader, options.date_order)
        for column in columns:
            column.facts |= findings.facts_of(column.name, column.tally, column.reading)
        sources = [store.source(each.position, each.name, each.facts) for each in columns]
        sources += [store.source(~each.position, each.name, each.facts | {"as_typed": True}) for each in respelled]
        units = dict(enumerate(table.units))
        write_dataset(target, sources, {each.name: unit for each in columns if (unit := units.get(each.position))})
    return notices + findings.notices()


def check_names(names: Sequence[str]) -> None:
    if not names:
        raise InvalidDataset("The table has no columns that hold values.")
    check_column_count(len(names))
    for name in names:
        check_column_name(name)
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InvalidDataset(f"The table has more than one column called {listed(repeated)}. Give each its own name.")


def _read_once(table: CellTable, columns: list[_Column], reader: CellReader, store: ColumnStore) -> list[Notice]:
    def survey(block: Block) -> tuple[Block, list[tuple[CellCounts, str, Array | pa.Array]]]:
        return block, [
            (CellCounts(len(cells), len(cells)), EITHER_MARK, cells)
            if isinstance(cells, np.ndarray)
            else reader.survey(cells)
            for cells in block
        ]

    last = None
    for block, surveyed in map_ahead(survey, (block for block in table.blocks() if block and len(block[0]))):
        last = block[0]
        for column, (tally, reading, values) in zip(columns, surveyed, strict=True):
            column.tally.extend(tally)
            column.stored_as.add(reading)
            store.add(column.position, values)
    if last is None:
        raise InvalidDataset("The table has no rows of data.")
    if isinstance(last, pa.Array) and _TOTAL.fullmatch(cell := (last[-1].as_py() or "").strip()):
        rows = columns[0].tally.rows - 1
        detail = f"The last row begins with {cell!r}. If it is no data, upload the table with max_rows={rows}."
        return [Notice(code="total_row", detail=detail)]
    return []


def _choose_readings(table: CellTable, columns: list[_Column], allowed: tuple[str, ...]) -> list[Notice]:
    """A column that could have either decimal mark follows the columns that can have only one."""
    plain = [column for column in columns if not column.tally.units]
    proven = {marks[0]: column for column in plain if len(marks := column.tally.marks(allowed)) == 1}
    proven_by_any = {marks[0] for column in columns if len(marks := column.tally.marks(allowed)) == 1}
    for column in columns:
        marks, doubt = column.tally.marks(allowed), column.tally.doubt
        if not marks:
            column.reading = TRUTH if are_truth_values(column.tally.words) else TEXT
        elif column.tally.units:
            column.reading = mark_of_amounts(column.tally, allowed, proven_by_any, table.points_are_usual) or TEXT
        elif len(marks) == 1 or not doubt:
            column.reading = marks[0]
        elif len(proven) == 1:
            column.reading = next(iter(proven))
        elif not proven and table.points_are_usual and "." in doubt[1]:
            column.reading = "."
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


def _drop_index(columns: list[_Column]) -> list[Notice]:
    """pandas and R save row numbers in a first column that has no name."""
    notices = []
    while len(columns) > 1 and columns[0].is_an_index:
        del columns[0]
        detail = "The first column has no name and holds whole numbers, so it was left out as row numbers."
        notices = [Notice(code="index_dropped", detail=f"{detail} Name it to keep it.")]
    return notices


def _name(columns: list[_Column], has_header: bool) -> list[Notice]:
    given = []
    for number, column in enumerate(columns, 1):
        if not column.name:
            column.name = f"column_{number}"
            given.append(column.name)
    check_names([column.name for column in columns])
    if not given or not has_header:
        return []
    return [Notice(code="unnamed_columns", detail=f"The header has no name for what is now {listed(given)}.")]


def _read_again(table: CellTable, columns: dict[int, _Column], reader: CellReader, store: ColumnStore) -> None:
    """`columns` are by their place in the store."""
    if not columns:
        return

    def read(block: Block) -> Block:
        return [reader.read(block[each.position], each.reading, bool(each.tally.units)) for each in columns.values()]

    for block in map_ahead(read, (block for block in table.blocks() if len(block[0]))):
        for place, values in zip(columns, block, strict=True):
            store.add(place, values)
