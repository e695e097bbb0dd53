"""Reads the dates of a long column block by block, in little more memory than their result takes.

Only a whole column shows the order of day and month. But a long one has few distinct days, so one row stands for each
day, and the others differ from it only by their time of day.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from onnxfit.data.dates.clock import without_clock
from onnxfit.data.dates.timeline import iso_seconds, read_timeline
from onnxfit.data.lazy import Array, TextColumn

BLOCK_ROWS = 2**18
_DAY_AND_CLOCK = r"(?s)^(?P<day>.*?)(?:[ T](?P<clock>\d\d?:\d\d.*))?$"


def seconds_in_blocks(column: TextColumn, rows: Array) -> Array:
    """Return what `read_timeline` gives for these rows, or raise `NoDates` as it does."""
    seconds = np.empty(len(rows))
    for block, cells in _blocks(column, rows):
        if (plain := iso_seconds(cells)) is None:
            return _by_their_days(column, rows, seconds)
        seconds[block] = plain
    return seconds


def _blocks(column: TextColumn, rows: Array) -> Iterator[tuple[slice, pa.Array]]:
    for start in range(0, len(rows), BLOCK_ROWS):
        block = slice(start, start + BLOCK_ROWS)
        yield block, pc.utf8_trim_whitespace(column.in_arrow().take(rows[block]))


def _by_their_days(column: TextColumn, rows: Array, seconds: Array) -> Array:
    """Fill `seconds` with each row's time of day, and then add the start of its day."""
    day_of_row = np.empty(len(rows), np.int32)
    numbers: dict[tuple[int, str], int] = {}  # of each day, by its file and its text
    firsts: list[int] = []  # for each day, the place of its first row
    for block, cells in _blocks(column, rows):
        texts, text_of_row, seconds[block] = _days_and_clocks(cells)
        files = np.searchsorted(column.file_starts, rows[block], "right")
        _, places, inverse = np.unique(files * len(texts) + text_of_row, return_index=True, return_inverse=True)
        days = np.empty(len(places), np.int32)
        for at in np.argsort(places).tolist():  # in the rows' order, which may show how their dates are written
            place = int(places[at])
            days[at] = numbers.setdefault((int(files[place]), texts[text_of_row[place]]), len(numbers))
            if days[at] == len(firsts):
                firsts.append(block.start + place)
        day_of_row[block] = days[inverse]

    files = np.searchsorted(column.file_starts, rows[firsts], "right")
    timeline = read_timeline(column.in_arrow().take(rows[firsts]), files, column.facts.get("date_order"))
    starts = timeline.seconds - seconds[firsts]
    for start in range(0, len(rows), BLOCK_ROWS):
        seconds[start : start + BLOCK_ROWS] += starts[day_of_row[start : start + BLOCK_ROWS]]
    return seconds


def _days_and_clocks(cells: pa.Array) -> tuple[list[str], Array, Array]:
    """Split the cells into the distinct texts of their days, each row's index among those, and its time of day."""
    encoded = cells.dictionary_encode()
    parts = pc.extract_regex(encoded.dictionary, _DAY_AND_CLOCK)
    clocks = parts.field("clock").dictionary_encode()
    rests, seconds, zones = zip(*(without_clock(f" {text}") for text in clocks.dictionary.to_pylist()), strict=True)
    # A year or a zone may follow the time.
    endings = pa.array([rest + zone for rest, zone in zip(rests, zones, strict=True)], pa.large_string())
    mark = pa.scalar("\0", pa.large_string())
    days = pc.binary_join_element_wise(parts.field("day"), endings.take(clocks.indices), mark).dictionary_encode()
    cell_of_row = encoded.indices.to_numpy()
    clock_of_row = clocks.indices.to_numpy()[cell_of_row]
    return days.dictionary.to_pylist(), days.indices.to_numpy()[cell_of_row], np.array(seconds)[clock_of_row]
