"""Turns a block of one column's cells into values, and counts which readings the cells allow.

A reading is a way to interpret a column: as numbers with a given decimal mark, as truth values, or as text.
"""

import re
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from onnxfit.data.lazy import Array
from onnxfit.data.tables import spellings
from onnxfit.data.tables.amounts import PERCENT, Amounts, is_amount
from onnxfit.data.tables.spellings import MARKS
from onnxfit.data.tables.store import string_buffers

# A reading is a decimal mark, or one of these.
EITHER_MARK, TRUTH, TEXT, AS_TYPED = "either mark", "truth", "text", "as typed"

_PROBE_CELLS = 8  # cells that tell whether Arrow's own conversion is worth a try; a failed one is slow
_SAMPLE = 256  # cells that tell codes from measurements
_LONGEST_CATEGORY = 200  # in bytes
_PADDED_DECIMALS = re.compile(r"\s*[0-9]*(?P<mark>[.,])(?P<decimals>[0-9]+0)")
_PLAIN = re.compile(r"-?[0-9]+(\.[0-9]*)?([eE][-+]?[0-9]+)?")
_STARTS_A_NUMBER = np.isin(np.arange(256), list(f"0123456789+-.,iI{spellings.MINUS}".encode()))


@dataclass
class CellCounts:
    """Statistics of some rows of a column, from which its type is chosen. Rows count from 0."""

    rows: int = 0
    filled: int = 0
    numbers: dict[str, int] = field(default_factory=lambda: dict.fromkeys(MARKS, 0))  # by decimal mark
    misfits: dict[str, tuple[int, str]] = field(default_factory=dict)  # by mark, the first cell that is no number
    doubt: tuple[int, str] | None = None  # the first cell whose value depends on the mark
    words: set[str] = field(default_factory=set)  # in lower case, and complete only while all are truth values
    has_codes: bool = False  # numbers that say more than their value does, such as 007 or 1.10
    has_named_gaps: bool = False  # cells such as NA, which are missing unless a model has a category of that name
    units: dict[str, tuple[int, str]] = field(default_factory=dict)  # the first amount in each currency, or in %
    bare: tuple[int, str] | None = None  # the first number other than 0 that has no unit

    def extend(self, later: "CellCounts") -> None:
        """Add the counts of the rows that follow these."""
        for mark, (row, cell) in later.misfits.items():
            self.misfits.setdefault(mark, (self.rows + row, cell))
        if later.doubt and not self.doubt:
            self.doubt = (self.rows + later.doubt[0], later.doubt[1])
        for unit, (row, cell) in later.units.items():
            self.units.setdefault(unit, (self.rows + row, cell))
        if later.bare and not self.bare:
            self.bare = (self.rows + later.bare[0], later.bare[1])
        if self.words <= spellings.TRUTH_WORDS:
            self.words |= later.words
        self.numbers = {mark: count + later.numbers[mark] for mark, count in self.numbers.items()}
        self.has_codes |= later.has_codes
        self.has_named_gaps |= later.has_named_gaps
        self.rows += later.rows
        self.filled += later.filled

    def marks(self, allowed: tuple[str, ...] = MARKS) -> list[str]:
        """The decimal marks with which every cell is a number, and of one unit."""
        if self.clash():
            return []
        return [mark for mark in allowed if mark not in self.misfits]

    def clash(self) -> list[tuple[int, str]]:
        """Find the first two cells whose units differ, if any do. Among percentages, a bare 12 may be 12% or 1,200%."""
        firsts = list(self.units.values())
        if PERCENT in self.units and self.bare:
            firsts.append(self.bare)
        if len(firsts) < 2:
            return []
        return sorted(firsts)[:2]

    def odd_cell(self, allowed: tuple[str, ...] = MARKS) -> tuple[int, str] | None:
        """Find the first cell that is not a number, in a column where most cells are."""
        mark = max(allowed, key=self.numbers.__getitem__)
        if 2 * self.numbers[mark] <= self.filled:
            return None
        return self.misfits.get(mark)


class CellReader:
    """Parses cells of text.

    `is_typed` is for a format that marks its own strings and missing values, such as JSON. Its text stays as written.
    """

    def __init__(self, decimal: str | None = None, missing_values: str | None = None, is_typed: bool = False) -> None:
        self.is_typed = is_typed
        self._guesses_gaps = missing_values is None
        self.marks = (decimal,) if decimal else MARKS
        among_words = among_numbers = ["", *(each.strip() for each in (missing_values or "").split(","))]
        self._certain_gaps = pa.array(among_words)
        if missing_values is None:
            among_words = ["", *spellings.MISSING]
            among_numbers = [*among_words, *spellings.MISSING_AMONG_NUMBERS]
        self._gaps_in_text, self._gaps = pa.array(among_words), pa.array(among_numbers)
        self._has_numeric_gaps = any(map(spellings.is_number, among_numbers))

    def scan(self, cells: pa.Array) -> tuple[CellCounts, str, Array | pa.Array]:
        """Parse a block by its own likeliest reading. Returns the counts, that reading and the values."""
        counts, reading, values = self._scan(cells)
        if counts.units:
            counts.has_codes = True
        elif reading == EITHER_MARK:
            counts.has_codes = _has_whole_codes(cells)
            counts.bare = _first_nonzero(cells, values)
        elif reading in MARKS:
            counts.has_codes = _has_decimal_codes(cells, values)
            counts.bare = _first_nonzero(cells, values)
        # Measurements and prose are not categories, and would be large to store twice.
        if self._guesses_gaps and counts.filled < counts.rows and reading not in MARKS:
            lengths = np.diff(string_buffers(cells)[0])
            is_short = int(lengths.max()) <= _LONGEST_CATEGORY
            counts.has_named_gaps = is_short and int(np.count_nonzero(lengths)) > counts.filled
        return counts, reading, values

    def _scan(self, cells: pa.Array) -> tuple[CellCounts, str, Array | pa.Array]:
        if not self._has_numeric_gaps and (plain := self._plain(cells)):
            return plain
        trimmed = pc.utf8_trim_whitespace(cells)
        filled = _with_nulls(trimmed, self._gaps)
        if plain := self._plain(filled):
            return plain
        counts, numbers = _count_cells(filled), filled
        if any(is_amount(cell) for _, cell in counts.misfits.values()):
            amounts = Amounts.of(filled)
            counts, numbers = _count_amounts(filled, amounts), amounts.scaled()
        if marks := counts.marks(self.marks):
            reading = EITHER_MARK if len(counts.marks()) == 2 and not counts.doubt else marks[0]
            return counts, reading, _numbers(numbers, marks[0])
        if counts.words <= spellings.TRUTH_WORDS:
            return counts, TRUTH, _truth_values(filled)
        if self.is_typed:
            return counts, TEXT, self.read(cells, TEXT)
        if filled.null_count:
            return counts, TEXT, _with_nulls(trimmed, self._gaps_in_text)
        return counts, TEXT, trimmed

    def read(self, cells: pa.Array, reading: str, has_units: bool = False) -> Array | pa.Array:
        """Parse a block by a reading that was chosen for the whole column."""
        if self.is_typed and reading in (TEXT, AS_TYPED):
            return _with_nulls(cells, self._certain_gaps)
        trimmed = pc.utf8_trim_whitespace(cells)
        if reading == TEXT:
            return _with_nulls(trimmed, self._gaps_in_text)
        if reading == AS_TYPED:
            return _with_nulls(trimmed, self._certain_gaps)
        filled = _with_nulls(trimmed, self._gaps)
        if reading == TRUTH:
            return _truth_values(filled)
        if has_units:
            filled = Amounts.of(filled).scaled()
        return _numbers(filled, "," if reading == "," else ".")

    def _plain(self, cells: pa.Array) -> tuple[CellCounts, str, Array] | None:
        """The fast path, for numbers as a program writes them. Returns None for any other cells."""
        first = [(row, cell) for row, cell in enumerate(cells[:_PROBE_CELLS].to_pylist()) if cell is not None]
        if not first or not all(_PLAIN.fullmatch(cell) for _, cell in first):
            return None
        # A cell that rules out the decimal comma.
        proof = next(((row, cell) for row, cell in first if not spellings.is_number(cell, (",",))), None)
        is_whole = all(cell.lstrip("-").isdigit() for _, cell in first)
        if not is_whole and not (proof and "." in self.marks):
            return None
        try:
            values = cells.cast(pa.int64() if is_whole else pa.float64()).to_numpy(zero_copy_only=False)
        except pa.ArrowInvalid:
            return None
        if is_whole and (string_buffers(cells)[1] | 32 == ord("x")).any():  # Arrow takes 0x1F for a number
            return None
        filled = len(cells) - cells.null_count
        counts = CellCounts(len(cells), filled, dict.fromkeys(MARKS, filled), words={first[0][1]})
        if not proof:
            return counts, EITHER_MARK, values
        counts.numbers[","] = 0
        counts.misfits[","] = proof
        return counts, ".", values


def _has_whole_codes(cells: pa.Array) -> bool:
    """Whether whole numbers look like codes: with a leading zero or plus, or more digits than a float keeps."""
    offsets, content = string_buffers(cells)
    if not len(content):
        return False
    first = content.take(offsets[:-1], mode="clip")
    lengths = np.diff(offsets)
    return bool(((lengths > 15) | ((lengths > 1) & np.isin(first, list(b"0+ ")))).any())


def _has_decimal_codes(cells: pa.Array, values: Array) -> bool:
    """Whether decimals look like codes: with a trailing zero, as in 1.10, that is not just fixed-width padding."""
    offsets, content = string_buffers(cells)
    ends = offsets[1:]
    last, before = content.take(ends - 1, mode="clip"), content.take(ends - 2, mode="clip")
    is_filled = ~np.isnan(values)
    rows = np.flatnonzero((last == ord("0")) & (before >= ord("0")) & is_filled & (values != values.round()))
    padded = next(
        filter(None, (_PADDED_DECIMALS.fullmatch(cells[int(row)].as_py()) for row in rows[:_PROBE_CELLS])), None
    )
    if not padded:
        return False
    sample = values[:_SAMPLE][is_filled[:_SAMPLE]]
    if 2 * len(np.unique(sample)) <= len(sample):
        return True  # a few values, over and over
    # With as many decimals in every cell, a value has only one spelling.
    marks = content.take(ends[is_filled] - len(padded["decimals"]) - 1, mode="clip")
    return not (marks == ord(padded["mark"])).all()


def _with_nulls(cells: pa.Array, gaps: pa.Array) -> pa.Array:
    """Replace the cells that spell a missing value with nulls."""
    is_gap = pc.is_in(cells, gaps)
    if not is_gap.true_count:
        return cells
    return pc.if_else(is_gap, None, cells)


def _count_cells(cells: pa.Array) -> CellCounts:
    """Count the numbers among trimmed cells, for each decimal mark. Missing cells must be null."""
    counts = CellCounts(len(cells), len(cells) - cells.null_count)
    if not counts.filled:
        return counts
    first = _first(cells, cells.is_valid())
    counts.words = {first[1].lower()}
    if counts.words <= spellings.TRUTH_WORDS:
        counts.words = {word.lower() for word in cells.unique().drop_null().to_pylist()}
    offsets, content = string_buffers(cells)
    if not _STARTS_A_NUMBER[content.take(offsets[:-1], mode="clip")].any():
        counts.misfits = dict.fromkeys(MARKS, first)
        return counts
    for mark in MARKS:
        fits = pc.match_substring_regex(cells, spellings.NUMBER[mark])
        counts.numbers[mark] = fits.true_count
        if fits.false_count:
            counts.misfits[mark] = _first(cells, pc.invert(fits))
    if not counts.misfits and (doubtful := pc.match_substring_regex(cells, spellings.DOUBTFUL)).true_count:
        counts.doubt = _first(cells, doubtful)
    return counts


def _count_amounts(cells: pa.Array, amounts: Amounts) -> CellCounts:
    """Count the amounts' numbers. Any cell that the result quotes is as it was written, with its unit."""

    def at(row: int) -> tuple[int, str]:
        return row, cells[row].as_py()

    counts = _count_cells(amounts.numbers)
    counts.misfits = {mark: at(row) for mark, (row, _) in counts.misfits.items()}
    if counts.doubt:
        counts.doubt = at(counts.doubt[0])
    counts.units = {unit: at(row) for unit, row in amounts.first_rows().items()}
    is_bare = pc.and_(amounts.units.is_null(), pc.match_substring_regex(cells, "^[^a-zA-Z]*[1-9]"))
    if is_bare.true_count:
        counts.bare = _first(cells, is_bare)
    return counts


def _first_nonzero(cells: pa.Array, values: Array) -> tuple[int, str] | None:
    """Find the first cell whose value is not 0. It is usually among the first few, so those are tried first."""
    for some in (values[:_PROBE_CELLS], values):
        if len(rows := np.flatnonzero(np.abs(some) > 0)):
            return int(rows[0]), cells[int(rows[0])].as_py()
    return None


def _first(cells: pa.Array, chosen: pa.Array) -> tuple[int, str]:
    """The row and the text of the first cell that is `chosen`."""
    row = pc.index(chosen, True).as_py()
    return row, cells[row].as_py()


def _numbers(cells: pa.Array, mark: str) -> Array:
    """Parse cells that are known to be numbers with this decimal mark, as int64 if possible."""
    present = string_buffers(cells)[1].tobytes()
    changes = dict.fromkeys(spellings.GROUP_SPACES + ("," if mark == "." else "."), "")
    for old, new in (changes | {spellings.MINUS: "-", "+": "", mark: "."}).items():
        if old != new and old.encode() in present:
            cells = pc.replace_substring(cells, old, new)
    if not any(sign in present for sign in (mark.encode(), b"e", b"E", b"n", b"N")):
        try:
            return cells.cast(pa.int64()).to_numpy(zero_copy_only=False)
        except pa.ArrowInvalid:
            pass  # too large for int64
    return cells.cast(pa.float64()).to_numpy(zero_copy_only=False)


def _truth_values(cells: pa.Array) -> Array:
    values = pc.is_in(pc.utf8_lower(cells), pa.array(spellings.TRUE_WORDS)).to_numpy(zero_copy_only=False)
    if not cells.null_count:
        return values
    return np.where(cells.is_null().to_numpy(zero_copy_only=False), np.nan, values)
