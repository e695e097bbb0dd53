"""Finds where a table starts among the first rows of a text file or a sheet, and whether it has a header."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice, pairwise

import pyarrow as pa

from onnxfit.data.columns import check_column_count
from onnxfit.data.tables.amounts import is_amount
from onnxfit.data.tables.assembly import Block
from onnxfit.data.tables.spellings import TRUTH_WORDS, is_missing, is_number
from onnxfit.data.tables.units_row import is_units_row, unit_of
from onnxfit.errors import InvalidDataset, listed
from onnxfit.schemas.descriptions import Notice
from onnxfit.spec.tables import TableOptions

Row = tuple[int, list[str]]  # the line on which it begins, from 1, and its cells
SAMPLE_ROWS = 200
_SAMPLE_SIZE = 2**24
_BLOCK_SIZE = 2**22
_CELL_OVERHEAD = 16
_DIGITS = re.compile(r"\d+")


@dataclass(frozen=True)
class TableLayout:
    """A table's column names, and the line on which its data starts."""

    names: list[str]
    has_header: bool
    first_line: int  # of the data
    notices: list[Notice]
    units: list[str] = field(default_factory=list)  # of the first columns, from a row below the header


def is_empty(cells: list[str]) -> bool:
    return not "".join(cells).strip()


def usual_length(rows: list[Row]) -> int:
    """The most common number of cells in a row."""
    counts = Counter(len(cells) for _, cells in reversed(rows))  # a tie goes to the later rows, as titles come first
    return counts.most_common(1)[0][0]


def sample_of(rows: Iterable[Row]) -> list[Row]:
    """Take the first rows, and fewer of them if they are long."""
    sample, size = [], 0
    for row in islice(rows, SAMPLE_ROWS):
        check_column_count(len(row[1]))
        sample.append(row)
        size += sum(map(len, row[1])) + len(row[1]) * _CELL_OVERHEAD
        if size > _SAMPLE_SIZE and len(sample) > 3:
            break
    return sample


def find_layout(sample: list[Row], options: TableOptions) -> TableLayout:
    """Find the titles, the header and the row of units among a table's first rows. `sample` has no empty rows."""
    rows = [(line, [cell.strip() for cell in cells]) for line, cells in sample]
    if not rows:
        raise InvalidDataset("The table has no rows.")
    notices = []
    if options.skip_rows is None and (titles := _count_titles(rows)):
        title = " ".join(rows[0][1]).strip()[:60]
        detail = f"The lines above line {rows[titles][0]} were left out as a title, beginning with {title!r}."
        notices.append(Notice(code="title_skipped", detail=f"{detail} The upload option skip_rows overrides that."))
        rows = rows[titles:]
    line, first = rows[0]
    below = rows[1:]
    has_units = bool(below) and _has_units_row(below, options)
    has_header = options.header
    if has_header is None:
        has_header = options.units_row or _is_header([rows[0], *below[has_units:]], notices)
    units = []
    if has_header and has_units:
        units_line, cells = below.pop(0)
        units = [unit_of(cell) for cell in cells]
        detail = f"Line {units_line} was left out as a row of units: {listed(cell[:40] for cell in cells if cell)}."
        notices.append(Notice(code="units_skipped", detail=f"{detail} The upload option units_row overrides that."))
    if has_header and not below:
        raise InvalidDataset(f"The table has no rows of data below its header, {', '.join(first)[:100]!r}.")
    width = min(len(first), max(_last_filled(cells) for _, cells in rows))  # without empty columns at the end
    if has_header:
        return TableLayout(first[:width], True, below[0][0], notices, units[:width])
    if options.header is None:
        detail = f"Line {line} looks like data, so the columns are called column_1 and so on."
        notices.append(Notice(code="no_header", detail=f"{detail} If it is a header, upload with header=true."))
    return TableLayout([""] * width, False, line, notices)


def blocks_of(rows: Iterable[Row], width: int) -> Iterator[Block]:
    """Collect rows into blocks of columns. Refuses a row with too few or too many cells."""
    held: list[list[str]] = []
    size = 0
    for line, cells in rows:
        if len(cells) < width or (len(cells) > width and not is_empty(cells[width:])):
            count = len(cells) if len(cells) < width else _last_filled(cells)
            raise InvalidDataset(
                f"Line {line} has {count} cell{'s' * (count != 1)}, but the table has {width} "
                f"column{'s' * (width != 1)}. It begins with {cells[0][:60]!r}. Fix the row, or set the upload option "
                "delimiter, skip_rows (for lines above the table) or max_rows (for lines below it)."
            )
        held.append(cells[:width])
        size += sum(map(len, cells)) + width * _CELL_OVERHEAD
        if size > _BLOCK_SIZE:
            yield [pa.array(column, pa.string()) for column in zip(*held, strict=True)]
            held, size = [], 0
    if held:
        yield [pa.array(column, pa.string()) for column in zip(*held, strict=True)]


def _last_filled(cells: list[str]) -> int:
    """The number of cells up to the last one that is not blank."""
    return next((number for number in range(len(cells), 0, -1) if cells[number - 1].strip()), 0)


def _is_value(cell: str) -> bool:
    return is_number(cell) or is_amount(cell) or (len(cell) > 1 and cell.lower() in TRUTH_WORDS)


def _has_units_row(below: list[Row], options: TableOptions) -> bool:
    """Whether the rows below a header begin with a row of units."""
    if options.units_row and options.header is False:
        raise InvalidDataset("A row of units lies below a header. Without one, leave it out with skip_rows.")
    if options.units_row is not None:
        return options.units_row
    first, *others = (cells for _, cells in below)
    return is_units_row(first, others)


def _count_titles(rows: list[Row]) -> int:
    """Count the rows above the table, such as titles and comments. They have fewer cells than its rows."""
    length = usual_length(rows)
    filled = [sum(map(bool, cells)) for _, cells in rows]
    most = max(count for count, (_, cells) in zip(filled, rows, strict=True) if len(cells) == length)
    # The first well-filled row is the header, unless it holds values.
    dense = next(row for count, (_, row) in zip(filled, rows, strict=True) if len(row) == length and 2 * count > most)
    names_follow = not any(map(_is_value, dense))
    for index, ((line, cells), (next_line, _)) in enumerate(pairwise(rows)):
        count = filled[index]
        is_apart = next_line > line + 1  # an empty line follows
        if len(cells) == length and not cells[0] and count == most - 1 and cells[-1]:
            return index  # the header of a table with an index column
        if _is_value(next(filter(None, cells))):
            is_title = count == 1 and most > 1 and names_follow
        elif len(cells) != length:
            is_title = cells[0].startswith("#") or 2 * count <= most or (is_apart and names_follow and count != most)
        else:
            is_title = (2 * count <= most and names_follow) or (count == 1 and most > 2 and is_apart)
        if not is_title:
            return index
    return len(rows) - 1


def _is_header(rows: list[Row], notices: list[Notice]) -> bool:
    """Whether the first row is a header. It adds a warning if that is a guess, and refuses if it could be either."""
    line, first = rows[0]
    below = [cells for _, cells in rows[1:] if cells != first]
    columns = []
    for position, head in enumerate(first):
        if not is_missing(head):
            column = [row[position] for row in below if position < len(row)]
            columns.append((head, [cell for cell in column if not is_missing(cell)]))
    value_columns = [(head, cells) for head, cells in columns if 2 * sum(map(_is_value, cells[:20])) > len(cells[:20])]
    numbers = [head for head, _ in value_columns if is_number(head)]
    words = [head for head, _ in value_columns if not _is_value(head)]
    is_rising = all(map(str.isdecimal, numbers)) and all(float(a) < float(b) for a, b in pairwise(numbers))
    if words and is_rising:
        return True
    is_counting = is_rising and len(numbers) > 1 and float(numbers[-1]) - float(numbers[0]) == len(numbers) - 1
    if is_counting and numbers[0] == "0":  # what pandas calls columns that have no names
        if not first[0] or not all(cell.isdecimal() for _, cells in value_columns for cell in cells):
            return _assume_header(line, notices)
        is_counting = len(numbers) > 2
    elif is_counting:
        is_counting = 1900 < float(numbers[0]) < 2100  # a column for each year
    if words or is_counting:
        raise InvalidDataset(
            f"Line {line} may be a header or data: {', '.join(first)[:100]!r}. Upload the table with header=true or "
            "header=false.",
            "ambiguous_table",
        )
    if value_columns or (not below and any(map(_is_value, first))):
        return False
    if any(head in cells or _is_like(head, cells) for head, cells in columns):
        return False
    if len(columns) > 1 and all(_is_above_prose(head, cells) for head, cells in columns):
        return True
    return any(_stands_out(head, cells) for head, cells in columns) or _assume_header(line, notices)


def _is_like(head: str, cells: list[str]) -> bool:
    """Whether a first cell differs from those below only in its digits, as a date or a numbered file does."""
    pattern = _DIGITS.sub("0", head)
    return "0" in pattern and 2 * sum(_DIGITS.sub("0", cell) == pattern for cell in cells) > len(cells)


def _stands_out(head: str, cells: list[str]) -> bool:
    """Whether a first cell looks like a name: it stands above repeated classes, or has no digits above digits."""
    are_classes = 2 * len(set(cells)) <= len(cells)
    return bool(cells) and (are_classes or (not _DIGITS.search(head) and all(map(_DIGITS.search, cells))))


def _is_above_prose(head: str, cells: list[str]) -> bool:
    """Whether a first cell is one word, where nearly all below it have several."""
    return head.isidentifier() and len(cells) > 2 and sum(" " in cell for cell in cells) > 0.9 * len(cells)


def _assume_header(line: int, notices: list[Notice]) -> bool:
    detail = f"Line {line} was taken for the header. If it is data, upload the table with header=false."
    notices.append(Notice(code="header_assumed", detail=detail))
    return True
