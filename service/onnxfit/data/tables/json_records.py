"""Reads JSON Lines and JSON arrays, a record at a time."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa

from onnxfit.archives import check_unpacked_size
from onnxfit.data.columns import MOST_AXES, check_column_count, check_column_name
from onnxfit.data.lazy import Array
from onnxfit.data.tables.assembly import Block, CellTable, write_cells
from onnxfit.data.tables.spellings import float_text
from onnxfit.errors import InvalidDataset, TooLarge
from onnxfit.schemas.descriptions import Notice
from onnxfit.spec.tables import TableOptions
from onnxfit.user_text import without_repeats

Record = dict[str, Any]
_CHUNK_CHARACTERS = 2**20
_HEAD_CHARACTERS = 4096
_BLOCK_VALUES = 2**18
_BLOCK_BYTES = 2**24
_LONGEST_VALUE = 2**27  # in characters
_OBJECTS_OR_ROWS = re.compile(r'\s*(\{\s*["}]|\[\s*[\[\]{])')
_ARRAY = re.compile(r"\s*\[\s*[\[\]{]")
_LIST_ON_A_LINE = re.compile(r'\s*\[\s*(-?\d|"|true|false|null)[^\n,]*+,[^\n]*(\][^\S\n]*+(\n\s*+\[|\s*+$)|.{2000}$)')
_BELOW_A_COMMENT = re.compile(r'\s*((#|//|```).*\n\s*)+\[?\s*\{\s*"')  # better refused as JSON than as CSV
_BETWEEN_RECORDS = re.compile(r"[\s,]*")


def is_json(path: Path) -> bool:
    """Whether a UTF-8 file begins like JSON, and not like a delimited table."""
    with path.open(encoding="utf-8-sig") as file:
        head = file.read(_HEAD_CHARACTERS)
    return any(start.match(head) for start in (_OBJECTS_OR_ROWS, _LIST_ON_A_LINE, _BELOW_A_COMMENT))


def convert_json(path: Path, target: Path, options: TableOptions, most_bytes: int) -> list[Notice]:
    """Store a JSON table as a dataset, and return the warnings. The file must be in UTF-8."""
    options.allow_only("JSON", "encoding", "max_rows", "decimal", "missing_values", "date_order")
    try:
        return _convert(path, target, options, most_bytes)
    except RecursionError:
        raise InvalidDataset("A record of the JSON is nested too deeply.") from None


def _convert(path: Path, target: Path, options: TableOptions, most_bytes: int) -> list[Notice]:
    def records() -> Iterator[Record]:
        return islice(_records(path), options.max_rows)

    shapes, types, rows = _scan_records(records())
    row_values = sum(map(math.prod, shapes.values()))
    # A key that one record has takes room in every row.
    check_unpacked_size(rows * row_values, most_bytes, "With a value for each key in each record, the JSON")
    by_size = _BLOCK_BYTES * rows // max(1, path.stat().st_size)
    batch_rows = max(1, min(_BLOCK_VALUES // max(1, row_values), by_size))

    def blocks() -> Iterator[Block]:
        remaining = records()
        while batch := list(islice(remaining, batch_rows)):
            yield [
                _column(name, [record.get(name) for record in batch], shape, options.decimal or ".")
                for name, shape in shapes.items()
            ]

    facts = [_facts(types[name]) for name in shapes]
    table = CellTable(list(shapes), blocks, lambda row: f"record {row + 1}", facts=facts)
    return write_cells(table, target, options, most_bytes)


def _facts(types: set[type]) -> dict[str, bool]:
    """The `TextColumn.facts` that follow from the JSON types in a column."""
    if list in types:
        return {"lists": True}
    if types == {str}:
        return {"quoted": True}
    return {}


def _records(path: Path) -> Iterator[Record]:
    """Read each row as a flat dict. A row that is a list gets the keys column_1 and so on."""
    with path.open(encoding="utf-8-sig") as file:
        is_an_array = bool(_ARRAY.match(file.read(_HEAD_CHARACTERS)))
        file.seek(0)
        values = _values(file)
        first = list(islice(values, 2))
        if len(first) == 1 and isinstance(first[0], dict) and not is_an_array and not _is_a_text_record(first[0]):
            first = _unwrapped(first[0])
        for number, value in enumerate(chain(first, values), 1):
            if isinstance(value, list):
                check_column_count(len(value))
                value = {f"column_{position}": cell for position, cell in enumerate(value, 1)}
            if not isinstance(value, dict):
                raise InvalidDataset(f"Record {number} is {json.dumps(value)[:60]}, but a row must be a JSON object.")
            if value:
                yield dict(_flattened(value))


def _is_a_text_record(only: Record) -> bool:
    """Whether a file's only object is one chat or one tagged sentence, whose lists are neither rows nor columns."""
    for name, value in only.items():
        match name, value:
            case "messages" | "conversations" | "prompt" | "completion", [{"role": _} | {"from": _, "value": _}, *_]:
                return True
            case "words" | "tokens", [str(), *_]:
                return True
    return False


def _unwrapped(only: Record) -> list[Any]:
    """Find the rows of a file that is one object, such as {"data": [...]}."""
    lists = [value for value in only.values() if isinstance(value, list) and value and isinstance(value[0], dict)]
    if len(lists) == 1:
        return lists[0]
    if only and all(isinstance(value, list | dict) for value in only.values()):
        raise InvalidDataset(
            "The JSON is a single object, but a table is an array of objects or has one on each line. With pandas, "
            "save it with orient='records'."
        )
    return [only]


def _flattened(record: Record, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield a record's values, with dotted names for those of nested objects."""
    if prefix:
        check_column_name(prefix)  # before each key within repeats it
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key.strip(), value


def _values(file: IO[str]) -> Iterator[Any]:
    """Stream the elements of the file's array, or else the values that follow one another in it."""
    decoder = json.JSONDecoder(object_pairs_hook=without_repeats)
    text = file.read(_CHUNK_CHARACTERS)
    line = 1  # on which `text` begins
    # Rows of lists, a line each, begin like an array of rows.
    in_array = bool(_ARRAY.match(text)) and not re.match(r"[^\n]*\][^\S\n]*+\n\s*+\[", text)
    position = text.index("[") + 1 if in_array else 0
    while True:
        if between := _BETWEEN_RECORDS.match(text, position):
            position = between.end()
        if in_array and text.startswith("]", position):
            in_array = False
            position += 1
            continue
        try:
            value, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            may_go_on = "\n" not in text[error.pos :]  # no token spans lines
            held = len(text) - position
            if may_go_on and (more := file.read(max(_CHUNK_CHARACTERS, min(held, _LONGEST_VALUE - held)))):
                if held >= _LONGEST_VALUE:
                    raise TooLarge(
                        f"The JSON value that begins {text[position : position + 60]!r} does not end within the limit "
                        f"of {_LONGEST_VALUE:,} characters. Save the table with one record on each line."
                    ) from None
                line += text.count("\n", 0, position)
                text = text[position:] + more
                position = 0
                continue
            if position == len(text) and not in_array:
                return
            raise InvalidDataset(
                f"Line {line + error.lineno - 1} is not valid JSON, or the file is cut short: {error.msg}, near "
                f"{text[max(position, error.pos - 30) : error.pos + 30]!r}."
            ) from None
        except (ValueError, RecursionError) as error:
            line += text.count("\n", 0, position)
            raise InvalidDataset(f"The record on line {line} cannot be read: {error}.") from None
        yield value


def _scan_records(records: Iterator[Record]) -> tuple[dict[str, tuple[int, ...]], dict[str, set[type]], int]:
    """Find each column's row shape, the types of each column's values, and the number of rows.

    A column has a shape if all its rows are lists of numbers of that one shape. Otherwise its shape is `()`. Lists of
    nothing but strings such as "12" are words, unless some have decimals.
    """
    seen_shapes: dict[str, set[tuple[int, ...]]] = {}
    types: defaultdict[str, set[type]] = defaultdict(set)
    of_numbers = set()  # the columns whose lists are known not to be words
    rows = 0
    for record in records:
        rows += 1
        for name, value in record.items():
            shapes = seen_shapes.setdefault(name, set())
            if value is None:
                continue
            types[name].add(type(value))
            if len(shapes) < 2:
                numbers = _as_numbers(value) if isinstance(value, list) else None
                shapes.add(() if numbers is None else numbers.shape)
                if numbers is not None and name not in of_numbers and not _may_be_words(value):
                    of_numbers.add(name)
        check_column_count(len(seen_shapes))
    # A null in place of an object is a gap in that object's columns, and no column itself.
    parents = {name.rpartition(".")[0] for name in seen_shapes}
    columns = {}
    for name, shapes in seen_shapes.items():
        if len(shapes) == 1 and name in of_numbers:
            columns[name] = next(iter(shapes))
        elif shapes or name not in parents:
            columns[name] = ()
    return columns, types, rows


def _may_be_words(value: list[Any]) -> bool:
    return all(isinstance(cell, str) and "." not in cell for cell in value)


def _as_numbers(value: list[Any]) -> Array | None:
    """Convert nested lists to an array of numbers. Returns None if they are ragged, empty or not numbers."""
    try:
        cells = np.array(value, object)  # else one long text would make all cells as wide
        numbers = cells
        if set(map(type, cells.ravel().tolist())) <= {bool, int, float}:
            numbers = np.array(value)
        if numbers.dtype.kind == "O":
            numbers = numbers.astype(np.float64)  # null becomes NaN, and "2.5" a number
    except (ValueError, TypeError, OverflowError):
        return None
    if not numbers.size or numbers.ndim >= MOST_AXES:
        return None
    return numbers


def _column(name: str, values: list[Any], shape: tuple[int, ...], decimal: str) -> Array | pa.Array:
    if shape:
        rows = [None if value is None else _as_numbers(value) for value in values]
        return np.stack([np.full(shape, np.nan) if row is None else row for row in rows])
    try:
        return pa.array([_cell_text(value, decimal) for value in values], pa.string())
    except UnicodeEncodeError:
        raise InvalidDataset(f"Column {name!r} holds half of a surrogate pair, which is not valid Unicode.") from None


def _cell_text(value: Any, decimal: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, float):
        return "" if math.isnan(value) else float_text(value, decimal)
    if value is None:
        return ""
    return json.dumps(value, ensure_ascii=False)
