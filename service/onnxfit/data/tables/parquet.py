"""Reads Parquet, whose columns keep their types."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from onnxfit.data.arrow_pandas import use_pandas_if_present
from onnxfit.data.columns import MOST_AXES, check_column_count, write_dataset
from onnxfit.data.lazy import Array
from onnxfit.data.tables.assembly import check_names
from onnxfit.data.tables.cells import TEXT, CellCounts, CellReader
from onnxfit.data.tables.parquet_lists import LISTS, are_classes, class_names, holds_words, named_classes, plain_value
from onnxfit.data.tables.parquet_size import checked_batch_rows
from onnxfit.data.tables.reporting import ColumnReporter, mark_of_amounts
from onnxfit.data.tables.store import ColumnStore
from onnxfit.errors import InvalidDataset, first_line, listed
from onnxfit.schemas.descriptions import Notice
from onnxfit.spec.tables import TableOptions

PARQUET = b"PAR1"
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")


class EmbeddedFile(NamedTuple):
    """A cell that holds a file's bytes. Both fields may be empty."""

    content: bytes
    path: str


def convert_parquet(
    path: Path, target: Path, options: TableOptions, most_bytes: int, blanked: Collection[str] = ()
) -> list[Notice]:
    """Store a Parquet file as a dataset, and return the warnings. The `blanked` columns keep only their places."""
    options.allow_only("Parquet", "date_order")
    with _opened(path) as file, ColumnStore(target.parent, most_bytes) as store:
        return _convert(file, store, target, checked_batch_rows(path, file, most_bytes), options.date_order, blanked)


def embedded_files(path: Path, most_bytes: int) -> Iterator[dict[str, EmbeddedFile]]:
    """Yield each row's files by column: plain bytes, or Hugging Face's structs of `bytes` and `path`."""
    with _opened(path) as file:
        names = [field.name for field in file.schema_arrow if _holds_files(field.type)]
        if not names:
            return
        for batch in file.iter_batches(checked_batch_rows(path, file, most_bytes), columns=names):
            batch.validate(full=True)
            for row in batch.to_pylist():
                yield {name: _embedded_file(cell) for name, cell in row.items()}


def _holds_files(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return sorted(field.name for field in kind) == ["bytes", "path"] and _holds_bytes(kind["bytes"].type)
    return _holds_bytes(kind)


def _embedded_file(cell: dict[str, Any] | bytes | None) -> EmbeddedFile:
    if isinstance(cell, dict):
        return EmbeddedFile(cell["bytes"] or b"", str(cell["path"] or ""))
    return EmbeddedFile(cell or b"", "")


@contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(path, pre_buffer=False, buffer_size=2**20) as file:
            check_column_count(file.metadata.num_columns)
            yield file
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None):
            raise  # the machine's fault, not the file's
        raise InvalidDataset(f"The Parquet file is damaged or cut short: {first_line(error)}.") from None


def _convert(
    file: pq.ParquetFile,
    store: ColumnStore,
    target: Path,
    batch_rows: int,
    date_order: str | None,
    blanked: Collection[str],
) -> list[Notice]:
    if not file.metadata.num_rows:
        raise InvalidDataset("The table has no rows of data.")
    fields = _flat(pa.Table.from_batches([], file.schema_arrow), blanked).schema
    left_out = [field.name for field in fields if _holds_bytes(field.type)]
    names = [name for name in fields.names if name not in left_out and not _PANDAS_INDEX.fullmatch(name)]
    check_names([name.strip() for name in names])

    def batches() -> Iterator[pa.Table]:
        rows = 0
        for batch in file.iter_batches(batch_rows):
            batch.validate(full=True)  # text that is not UTF-8, above all
            rows += len(batch)
            yield _flat(pa.Table.from_batches([batch]), blanked)
        if rows != file.metadata.num_rows:
            raise pa.ArrowInvalid(f"it holds {rows:,} rows, but says {file.metadata.num_rows:,}")

    shapes = _shapes(
        [field.name for field in fields if isinstance(field.type, LISTS) and field.name in names], batches()
    )
    classes = _classes_to_name(file.schema_arrow, shapes, batches)
    reader = CellReader()
    counts = {name: CellCounts() for name in names}
    for batch in batches():
        for position, name in enumerate(names):
            cells = batch[name].combine_chunks()
            if name in classes:
                values = _as_texts(named_classes(cells, classes[name]))
            else:
                values = _values(cells, shapes.get(name))
            if isinstance(values, pa.Array):
                counts[name].extend(reader.scan(values)[0])
            store.add(position, values)
    # No type of Parquet's holds 12% or $5, so such strings are read as in a CSV.
    marks = {}
    for name in names:
        if counts[name].units and (mark := mark_of_amounts(counts[name])):
            marks[name] = mark
    if marks:
        for batch in batches():
            for position, name in enumerate(names):
                if name in marks:  # the numbers go beside the text, under the complement of its position
                    cells = _values(batch[name].combine_chunks(), None)
                    store.add(~position, reader.read(cells, marks[name], has_units=True))

    reporter = ColumnReporter(reader, date_order)
    sources = []
    are_lists = {field.name for field in fields if pa.types.is_nested(field.type)}
    for position, name in enumerate(names):
        facts: dict[str, Any] = {"lists": True} if name in are_lists else {"quoted": True}
        facts |= reporter.facts_of(name, counts[name], marks.get(name, TEXT))
        if name in marks:
            sources.append(store.source(~position, name.strip(), {}))
            facts["as_typed"] = True
        sources.append(store.source(position, name.strip(), facts))
    write_dataset(target, sources)
    notices = reporter.notices()
    if left_out:
        detail = f"Raw bytes cannot feed a model, so {listed(left_out)} was left out."
        notices.append(Notice(code="columns_left_out", detail=detail))
    return notices


def _flat(table: pa.Table, blanked: Collection[str]) -> pa.Table:
    """Replace the `blanked` columns with zeros, and any other struct column with a column for each of its fields."""
    for position, name in enumerate(table.column_names):
        if name in blanked:
            table = table.set_column(position, name, pa.array(np.zeros(len(table), np.int8)))
    while any(pa.types.is_struct(field.type) for field in table.schema):
        table = table.flatten()
    return table


def _is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)


def _holds_bytes(kind: pa.DataType) -> bool:
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_fixed_size_binary(kind)


def _shapes(names: list[str], batches: Iterator[pa.Table]) -> dict[str, tuple[int, ...]]:
    """Find the row shape of each list column whose rows are all numbers of one shape."""
    if not names:
        return {}
    seen_shapes: dict[str, set[tuple[int, ...] | None]] = {name: set() for name in names}
    for batch in batches:
        for name, shapes in seen_shapes.items():
            if len(lists := batch[name].combine_chunks().drop_null()):
                shapes.add(_shape(lists))
    return {name: shape for name, shapes in seen_shapes.items() if len(shapes) == 1 and (shape := shapes.pop())}


def _shape(lists: pa.Array) -> tuple[int, ...] | None:
    """The shape that all these lists share, or None if they are ragged or not numbers."""
    shape = []
    while isinstance(lists.type, LISTS):
        lengths = pc.list_value_length(lists).unique().to_pylist()
        if len(lengths) != 1 or not lengths[0]:
            return None
        shape.append(lengths[0])
        lists = lists.flatten()
    if not _is_number(lists.type) or len(shape) >= MOST_AXES:
        return None
    return tuple(shape)


def _classes_to_name(
    schema: pa.Schema, shapes: dict[str, tuple[int, ...]], batches: Callable[[], Iterator[pa.Table]]
) -> dict[str, list[str]]:
    """Find the lists of classes that become names. Those that make an array stay one, unless they tag words."""
    has_words = any(holds_words(field.type) for field in schema)
    return {
        name: names
        for name, names in class_names(schema).items()
        if (has_words or name not in shapes)
        and all(are_classes(batch[name].combine_chunks(), len(names)) for batch in batches())
    }


def _values(cells: pa.Array, shape: tuple[int, ...] | None) -> Array | pa.Array:
    """Convert a column to a NumPy array of numbers, or else to Arrow strings. `shape` is that of a list column."""
    if shape:
        flat = cells.drop_null()
        for _ in shape:
            flat = flat.flatten()
        present = _numbers(flat).reshape(-1, *shape)
        if not cells.null_count:
            return present
        rows = np.full((len(cells), *shape), np.nan, present.dtype if present.dtype.kind == "f" else np.float64)
        rows[cells.is_valid().to_numpy(zero_copy_only=False)] = present
        return rows
    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    kind = cells.type
    if _is_number(kind):
        return _numbers(cells)
    if pa.types.is_decimal(kind) or pa.types.is_null(kind):
        return _numbers(cells.cast(pa.string()).cast(pa.float64()))  # through text, it rounds as a CSV's number does
    if pa.types.is_timestamp(kind):
        text = pc.replace_substring(cells.cast(pa.string()), " ", "T")
        return pc.replace_substring_regex(text, r"\.0+($|[Z+-])", r"\1")
    if pa.types.is_nested(kind) or pa.types.is_duration(kind) or isinstance(kind, pa.BaseExtensionType):
        use_pandas_if_present()
        try:
            return _as_texts(plain_value(value, kind) for value in cells.to_pylist())
        except (OverflowError, ValueError, KeyError, RecursionError) as error:  # such as a time that Python cannot hold
            raise InvalidDataset(
                f"A value of the type {str(kind)[:200]} cannot be read: {first_line(error)}."
            ) from None
    return cells.cast(pa.string())


def _numbers(cells: pa.Array) -> Array:
    """Convert to NumPy, with NaN for nulls."""
    if cells.null_count and not pa.types.is_floating(cells.type):
        cells = cells.cast(pa.float64(), safe=False)
    return cells.to_numpy(zero_copy_only=False)


def _as_texts(values: Iterable[object]) -> pa.Array:
    return pa.array([_as_text(value) for value in values], pa.string())


def _as_text(value: object) -> str:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value)
