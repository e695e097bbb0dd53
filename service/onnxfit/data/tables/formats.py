"""Tells the formats of tables apart by their content."""

from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

from onnxfit.data.columns import ColumnSource, RaggedSource, write_dataset
from onnxfit.records import Notice
from onnxfit.settings import DEFAULT_MAX_UNPACKED_SIZE
from onnxfit.spec.tables import TableOptions


def is_table(source: Path) -> bool:
    with source.open("rb") as file:
        return not file.read(4).startswith(b"PK")


def convert_table(
    source: Path,
    name: str,
    target: Path,
    options: TableOptions | None = None,
    most_bytes: int = DEFAULT_MAX_UNPACKED_SIZE,
) -> list[Notice]:
    """Write the table in `source` as a stored dataset. Temporary files go beside `target`."""
    table = csv.read_csv(source)
    columns: list[ColumnSource | RaggedSource] = []
    for title, cells in zip(table.column_names, table.columns, strict=True):
        if pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type):
            values = cells.to_numpy()
            columns.append(ColumnSource(title, values.dtype, values.shape, [values.tobytes()]))
        else:
            texts = [text.encode() for text in cells.cast(pa.string()).fill_null("").to_pylist()]
            columns.append(RaggedSource(title, "text", np.cumsum([0, *map(len, texts)]), texts))
    write_dataset(target, columns)
    return []
