"""Makes the files of tables, and compares what was read."""

import io

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq


def assert_same(columns, wanted):
    assert list(columns) == list(wanted)
    for name, values in wanted.items():
        assert columns[name].dtype.kind == np.asarray(values).dtype.kind, name
        np.testing.assert_array_equal(columns[name], values, name)


def workbook(**sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(content := io.BytesIO())
    return content.getvalue()


def parquet(columns, **options):
    pq.write_table(pa.table(columns), content := io.BytesIO(), **options)
    return content.getvalue()
