"""Turns a block of one column's cells into values, and tallies the readings that the cells allow."""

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

_GLANCE = 8  # cells that tell whether Arrow's own conversion is worth a try; a failed one is slow
_SAMPLE = 256  # cells that tell codes from measurements
_LONGEST_CATEGORY = 200  # in bytes
_PADDED_DECIMALS = re.compile(r"\s*[0-9]*(?P<mark>[.,])(?P<decimals>[0-9]+0)")
_PLAIN = re.compile(r"-?[0-9]+(\.[0-9]*)?([eE][-+]?[0-9]+)?")
_STARTS_A_NUMBER = np.isin(np.arange(256), list(f"0123456789+-.,iI{spellings.MINUS}".encode()))


@dataclass
class CellCounts:
    """What some rows of a column hold. Rows count from 0."""

    rows: int = 0
    filled: int = 0
    numbers: dict[str, int] = field(default_factory=lambda: dict.fromkeys(MARKS, 0))  # by decimal mark
    misfits: dict[str, tuple[int, str]] = field(default_factory=dict)  # the first cell that is none, likewise
    doubt: tuple[int, str] | None = None  # the first cell whose value depends on the mark
    words: set[str] = field(default_factory=set)  # in lower case, and complete only while all are truth values
    has_codes: bool = False  # numbers that say more than their value does, such as 007 or 1.10
    has_named_gaps: bool = False  # cells such as NA, which are missing unless a model has a category of that name
    units: dict[str, tuple[int, str]] = field(default_factory=dict)  # the first amount in each currency, or in %
    bare: tuple[int, str] | None = None  # the first number other than 0 that has no unit

    def extend(self, later: "CellCounts") -> None:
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
        return [] if self.clash() else [mark for mark in allowed if mark not in self.misfits]

    def clash(self) -> list[tuple[int, str]]:
        """The first two cells whose units differ, if any do. Among percentages, a bare 12 may be 12% or 1,200%."""
        firsts = list(self.units.values())
        if PERCENT in self.units and self.bare:
            firsts.append(self.bare)
        return sorted(firsts)[:2] if len(firsts) > 1 else []

    def odd_cell(self, allowed: tuple[str, ...] = MARKS) -> tuple[int, str] | None:
        """Where most cells are numbers, the first that is not."""
        mark = max(allowed, key=self.numbers.__getitem__)
        return self.misfits.get(mark) if 2 * self.numbers[mark] > self.filled else None


class CellReader:
    def __init__(self, decimal: str | None = None, missing_values: str | None = None, is_typed: bool = False) -> None:
        """`is_typed` is for a format that marks its strings and its gaps itself. Its text stays as it is written."""
        self._is_typed, self._guesses_gaps = is_typed, missing_values is None
        self.marks = (decimal,) if decimal else MARKS
        among_words = among_numbers = ["", *(each.strip() for each in (missing_values or "").split(","))]
        self._certain_gaps = pa.array(among_words)
        if missing_values is None:
            among_words = ["", *spellings.MISSING]
            among_numbers = [*among_words, *spellings.MISSING_AMONG_NUMBERS]
        self._gaps_in_text, self._gaps = pa.array(among_words), pa.array(among_numbers)
        self._has_numeric_gaps = any(map(spellings.is_number, among_numbers))

    def survey(self, cells: pa.Array) -> tuple[CellCounts, str, Array | pa.Array]:
        """The tally, the likeliest reading of this block alone, and the values by that reading."""
        tally, reading, values = self._survey(cells)
        if tally.units:
            tally.has_codes = True
        elif reading == EITHER_MARK:
            tally.has_codes, tally.bare = _has_whole_codes(cells), _first_but_zero(cells, values)
        elif reading in MARKS:
            tally.has_codes, tally.bare = _has_decimal_codes(cells, values), _first_but_zero(cells, values)
        # Measurements and prose are no categories, and would be large to store twice.
        if self._guesses_gaps and tally.filled < tally.rows and reading not in MARKS:
            lengths = np.diff(string_buffers(cells)[0])
            is_short = int(lengths.max()) <= _LONGEST_CATEGORY
            tally.has_named_gaps = is_short and int(np.count_nonzero(lengths)) > tally.filled
        return tally, reading, values

    def _survey(self, cells: pa.Array) -> tuple[CellCounts, str, Array | pa.Array]:
        if not self._has_numeric_gaps and (plain := self._plain(cells)):
            return plain
        trimmed = pc.utf8_trim_whitespace(cells)
        filled = _without(trimmed, self._gaps)
        if plain := self._plain(filled):
            return plain
        tally, numbers = _tally(filled), filled
        if any(is_amount(cell) for _, cell in tally.misfits.values()):
            amounts = Amounts.of(filled)
            tally, numbers = _tally_of_amounts(filled, amounts), amounts.scaled()
        if marks := tally.marks(self.marks):
            reading = EITHER_MARK if len(tally.marks()) == 2 and not tally.doubt else marks[0]
            return tally, reading, _numbers(numbers, marks[0])
        if tally.words <= spellings.TRUTH_WORDS:
            return tally, TRUTH, _truth_values(filled)
        if self._is_typed:
            return tally, TEXT, self.read(cells, TEXT)
        has_gaps = filled.null_count > 0
        return tally, TEXT, _without(trimmed, self._gaps_in_text) if has_gaps else trimmed

    def read(self, cells: pa.Array, reading: str, has_units: bool = False) -> Array | pa.Array:
        trimmed = pc.utf8_trim_whitespace(cells)
        if self._is_typed and reading in (TEXT, AS_TYPED):
            return _without(cells, self._certain_gaps)
        if reading in (TEXT, AS_TYPED):
            return _without(trimmed, self._gaps_in_text if reading == TEXT else self._certain_gaps)
        filled = _without(trimmed, self._gaps)
        if reading == TRUTH:
            return _truth_values(filled)
        return _numbers(Amounts.of(filled).scaled() if has_units else filled, "," if reading == "," else ".")

    def _plain(self, cells: pa.Array) -> tuple[CellCounts, str, Array] | None:
        """The quick way, for numbers as a program writes them."""
        first = [(row, cell) for row, cell in enumerate(cells[:_GLANCE].to_pylist()) if cell is not None]
        if not first or not all(_PLAIN.fullmatch(cell) for _, cell in first):
            return None
        proof = next((each for each in first if not spellings.is_number(each[1], (",",))), None)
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
        numbers, misfits = {".": filled, ",": 0 if proof else filled}, {",": proof} if proof else {}
        return (
            CellCounts(len(cells), filled, numbers, misfits, words={first[0][1]}),
            "." if proof else EITHER_MARK,
            values,
        )


def _has_whole_codes(cells: pa.Array) -> bool:
    """A leading zero or plus, or more digits than a float keeps."""
    offsets, content = string_buffers(cells)
    if not len(content):
        return False
    first, lengths = content.take(offsets[:-1], mode="clip"), np.diff(offsets)
    return bool(((lengths > 15) | ((lengths > 1) & np.isin(first, list(b"0+ ")))).any())


def _has_decimal_codes(cells: pa.Array, values: Array) -> bool:
    """Whether a needless last zero, as in 1.10, may be more than a fixed number of decimals."""
    offsets, content = string_buffers(cells)
    ends = offsets[1:]
    last, before = content.take(ends - 1, mode="clip"), content.take(ends - 2, mode="clip")
    is_filled = ~np.isnan(values)
    rows = np.flatnonzero((last == ord("0")) & (before >= ord("0")) & is_filled & (values != values.round()))
    padded = next(filter(None, (_PADDED_DECIMALS.fullmatch(cells[int(row)].as_py()) for row in rows[:_GLANCE])), None)
    if not padded:
        return False
    sample = values[:_SAMPLE][is_filled[:_SAMPLE]]
    if 2 * len(np.unique(sample)) <= len(sample):
        return True  # a few values, over and over
    # With as many decimals in every cell, a value has only one spelling.
    marks = content.take(ends[is_filled] - len(padded["decimals"]) - 1, mode="clip")
    return not (marks == ord(padded["mark"])).all()


def _without(cells: pa.Array, gaps: pa.Array) -> pa.Array:
    is_gap = pc.is_in(cells, gaps)
    return pc.if_else(is_gap, None, cells) if is_gap.true_count else cells


def _tally(cells: pa.Array) -> CellCounts:
    tally = CellCounts(len(cells), len(cells) - cells.null_count)
    if not tally.filled:
        return tally
    first = _first(cells, cells.is_valid())
    tally.words = {first[1].lower()}
    if tally.words <= spellings.TRUTH_WORDS:
        tally.words = {word.lower() for word in cells.unique().drop_null().to_pylist()}
    offsets, content = string_buffers(cells)
    if not _STARTS_A_NUMBER[content.take(offsets[:-1], mode="clip")].any():
        tally.misfits = dict.fromkeys(MARKS, first)
        return tally
    for mark in MARKS:
        fits = pc.match_substring_regex(cells, spellings.NUMBER[mark])
        tally.numbers[mark] = fits.true_count
        if fits.false_count:
            tally.misfits[mark] = _first(cells, pc.invert(fits))
    if not tally.misfits and (doubtful := pc.match_substring_regex(cells, spellings.DOUBTFUL)).true_count:
        tally.doubt = _first(cells, doubtful)
    return tally


def _tally_of_amounts(cells: pa.Array, amounts: Amounts) -> CellCounts:
    """That of their numbers, but it quotes the cells as they are written."""

    def at(row: int) -> tuple[int, str]:
        return row, cells[row].as_py()

    tally = _tally(amounts.numbers)
    tally.misfits = {mark: at(row) for mark, (row, _) in tally.misfits.items()}
    tally.doubt = at(tally.doubt[0]) if tally.doubt else None
    tally.units = {unit: at(row) for unit, row in amounts.first_rows().items()}
    is_bare = pc.and_(amounts.units.is_null(), pc.match_substring_regex(cells, "^[^a-zA-Z]*[1-9]"))
    tally.bare = _first(cells, is_bare) if is_bare.true_count else None
    return tally


def _first_but_zero(cells: pa.Array, values: Array) -> tuple[int, str] | None:
    for some in (values[:_GLANCE], values):
        if len(rows := np.flatnonzero(np.abs(some) > 0)):
            return int(rows[0]), cells[int(rows[0])].as_py()
    return None


def _first(cells: pa.Array, chosen: pa.Array) -> tuple[int, str]:
    row = pc.index(chosen, True).as_py()
    return row, cells[row].as_py()


def _numbers(cells: pa.Array, mark: str) -> Array:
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
    return np.where(cells.is_null().to_numpy(zero_copy_only=False), np.nan, values) if cells.null_count else values
