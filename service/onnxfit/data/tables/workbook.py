"""Reads a sheet of an Excel or OpenDocument workbook."""

import datetime
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from onnxfit.archives import ZIP_DAMAGE, names_in_zip
from onnxfit.data.tables.assembly import CellTable, write_cells
from onnxfit.data.tables.layout import Row, blocks_of, find_layout, is_empty, sample_of
from onnxfit.data.tables.spellings import float_text
from onnxfit.data.tables.text_file import head_of
from onnxfit.data.tables.workbook_size import check_workbook_size
from onnxfit.errors import InvalidDataset, first_line, listed
from onnxfit.schemas.descriptions import Notice
from onnxfit.spec.tables import TableOptions

_OLD_EXCEL = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"
_MAIN_PARTS = {"xl/workbook.xml", "xl/workbook.bin", "content.xml"}


def is_workbook(path: Path, most_bytes: int) -> bool:
    """Whether a file is an Excel or OpenDocument workbook, even a damaged one."""
    if not (head := head_of(path)).startswith(b"PK"):
        return head.startswith(_OLD_EXCEL)
    if (names := names_in_zip(path, most_bytes)) is None:
        return any(name in head for name in (b"[Content_Types].xml", b"docProps/", b"xl/"))  # one that is cut short
    return not _MAIN_PARTS.isdisjoint(names)


def convert_workbook(path: Path, target: Path, options: TableOptions, most_bytes: int) -> list[Notice]:
    """Store one sheet of a workbook as a dataset, and return the warnings."""
    of_layout = ("sheet", "header", "units_row", "skip_rows", "max_rows")
    options.allow_only("a workbook", *of_layout, "decimal", "missing_values", "date_order")
    with _damage_refused():
        if not head_of(path).startswith(_OLD_EXCEL):
            check_workbook_size(path, most_bytes)
        with path.open("rb") as file:
            sheet = _choose_sheet(CalamineWorkbook.from_filelike(file), options.sheet)

    def rows_from(first: int) -> Iterator[Row]:
        with _damage_refused():
            for line, values in islice(enumerate(sheet.iter_rows(), 1), first - 1, None):
                if not is_empty(cells := [_cell_text(value, options.decimal or ".") for value in values]):
                    yield line, cells

    layout = find_layout(sample_of(rows_from((options.skip_rows or 0) + 1)), options)
    table = CellTable(
        layout.names,
        lambda: blocks_of(islice(rows_from(layout.first_line), options.max_rows), len(layout.names)),
        lambda row: f"line {next(islice(rows_from(layout.first_line), row, None))[0]}",
        layout.has_header,
        points_are_usual=False,  # only a number typed as text can be in doubt
        units=layout.units,
    )
    return layout.notices + write_cells(table, target, options, most_bytes)


@contextmanager
def _damage_refused() -> Iterator[None]:
    """Turn any failure of the workbook reader into `InvalidDataset`."""
    try:
        yield
    except BaseException as error:
        is_panic = type(error).__name__ == "PanicException"  # Rust's, which cannot be imported
        if not is_panic and not isinstance(error, (CalamineError, ValueError, OverflowError, *ZIP_DAMAGE)):
            raise
        raise InvalidDataset(f"The workbook is damaged, cut short or encrypted: {first_line(error)}.") from None


def _cell_text(value: object, decimal: str) -> str:
    """Write a typed cell as text that reads back as the same value."""
    if isinstance(value, float):
        if value.is_integer() and abs(value) < 2**53:  # a float64 holds whole numbers exactly up to there
            return str(int(value))
        return float_text(value, decimal)
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    return str(value)


def _choose_sheet(workbook: CalamineWorkbook, wanted: str | None) -> CalamineSheet:
    """Return the sheet that was asked for, or else the only visible one that has data."""
    sheets = [info for info in workbook.sheets_metadata if info.typ == SheetTypeEnum.WorkSheet]
    if wanted is not None:
        if wanted not in (names := [info.name for info in sheets]):
            raise InvalidDataset(f"The workbook has no sheet {wanted!r}. Its sheets are {listed(names)}.")
        names = [wanted]
    else:
        names = [info.name for info in sheets if info.visible == SheetVisibleEnum.Visible]
    filled = [sheet for name in names if (sheet := workbook.get_sheet_by_name(name)).height]
    filled = [sheet for sheet in filled if sheet.height > 1] or filled  # one line is a note
    if not filled:
        raise InvalidDataset(f"The workbook has no data in {listed(names)}.")
    if len(filled) > 1:
        raise InvalidDataset(
            f"The workbook has data in several sheets: {listed(sheet.name for sheet in filled)}. Choose one with the "
            f"upload option sheet, as in sheet={filled[0].name}.",
            "ambiguous_table",
        )
    return filled[0]
