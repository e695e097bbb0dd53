"""Turns a column of texts or of label lists into each row's labels."""

import json
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from onnxfit.data.casts import check_cast
from onnxfit.data.categories import text_of
from onnxfit.data.columns import ColumnDataset
from onnxfit.data.lazy import Array, Column, RowSubset, blocks
from onnxfit.data.lists import place_of
from onnxfit.errors import InvalidSpec, listed
from onnxfit.targets.labels import IGNORED
from onnxfit.targets.transcripts.alphabet import Alphabet

_MOST_NAMED = 10


class Transcripts(NamedTuple):
    """The labels of all rows, end to end."""

    labels: Array
    lengths: Array

    @property
    def rows(self) -> Array:
        """The row of each label."""
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    def frames_needed(self) -> Array:
        """For each row, a frame for each label, and one for the blank that must part two equal ones."""
        rows = self.rows
        repeats = (self.labels[1:] == self.labels[:-1]) & (rows[1:] == rows[:-1])
        return np.asarray(self.lengths + np.bincount(rows[1:][repeats], minlength=len(self.lengths)))


@dataclass(frozen=True, eq=False)
class TranscriptFeed:
    """Feeds each row's number of real frames, then its labels, and then `IGNORED` up to the batch's width."""

    labels: Array  # of all rows, end to end
    offsets: Array  # where each row's begin, and where the last one's end
    frames: Array
    longest: int

    @classmethod
    def of(cls, transcripts: Transcripts, frames: Array) -> "TranscriptFeed":
        offsets = np.concatenate([[0], transcripts.lengths.cumsum()])
        return cls(transcripts.labels, offsets, frames, max(1, int(transcripts.lengths.max())))

    def take(self, dataset: ColumnDataset, rows: Array) -> Array:
        places = self.offsets[rows, None] + np.arange(self.longest)
        is_label = places < self.offsets[rows + 1, None]
        fed = np.full((len(rows), 1 + self.longest), IGNORED, np.int64)
        fed[:, 0] = self.frames[rows]
        fed[:, 1:][is_label] = self.labels[places[is_label]]
        return fed


def holds_label_numbers(values: Column, has_alphabet: bool) -> bool:
    """Whether a column has lists of labels' numbers. Beside an alphabet, a single number is a text of digits."""
    return values.dtype.kind != "U" and (values.ndim > 1 or not has_alphabet)


def spell(column: str, values: Column, alphabet: Alphabet) -> Transcripts:
    """Encode a column of texts, or of lists of symbols. Refuses it with every symbol that the alphabet lacks."""
    labels, lengths = array("i"), array("q")
    lacking: dict[str, int] = {}  # with the first row that has it
    for row, pieces in enumerate(pieces_by_row(values, alphabet)):
        lengths.append(len(pieces))
        for piece in pieces:
            if (label := alphabet.labels.get(piece)) is None:
                lacking.setdefault(piece, row)
            else:
                labels.append(label)
    if lacking:
        raise _unknown_symbols(column, values, lacking, alphabet)
    return Transcripts(np.array(labels, np.int32), np.array(lengths, np.int64))


def numbered(column: str, values: Column, count: int, blank: int) -> Transcripts:
    """Read lists of labels' numbers, which may end in padding: negative numbers, or blanks."""
    check_cast(column, values, np.dtype(np.int64), "a list of labels")
    labels, lengths = [], []
    for start, block in blocks(values):
        lists = block.reshape(len(block), -1).astype(np.int64)
        is_kept = before_the_padding(lists, blank)
        is_bad = is_kept & ((lists < 0) | (lists >= count) | (lists == blank))
        if is_bad.any():
            row, at = np.argwhere(is_bad)[0]
            fault = f"is not among the model's classes, 0 to {count - 1}. Pad each list at its end, with -1"
            if lists[row, at] == blank:
                fault = "is the blank, which no text has. If the blank is another class, give the loss's `blank`"
            detail = f"Column {column!r}, {row_of(values, start + row)}: the label {lists[row, at]} {fault}."
            raise InvalidSpec(detail, "unknown_class")
        labels.append(lists[is_kept].astype(np.int32))
        lengths.append(is_kept.sum(axis=1))
    return Transcripts(np.concatenate(labels), np.concatenate(lengths))


def before_the_padding(lists: Array, blank: int) -> Array:
    """Mark each list's entries up to its last one that is neither negative nor the blank."""
    is_label = (lists >= 0) & (lists != blank)
    return np.asarray(np.logical_or.accumulate(is_label[:, ::-1], axis=1)[:, ::-1])


def check_texts_fit(column: str, values: Column, transcripts: Transcripts, frames: Array) -> None:
    """Refuse a text that is too long for its row's frames. Its loss would be infinite."""
    needed = transcripts.frames_needed()
    too_long = np.flatnonzero(needed > frames)
    if not len(too_long):
        return
    row = int(too_long[0])
    length, repeats = transcripts.lengths[row], needed[row] - transcripts.lengths[row]
    why = f", for {length} symbols and a blank within each of {repeats} repeats" if repeats else ""
    others = f" {len(too_long):,} rows in all have such a text." if len(too_long) > 1 else ""
    raise InvalidSpec(
        f"Column {column!r}, {row_of(values, row)}: {str(values[row].tolist())[:100]!r} is too long. It needs "
        f"{needed[row]} frames{why}, but the model gives {frames[row]} for that row.{others} Check that the text "
        "belongs to the row, give the model a longer input, or leave such rows out.",
        "text_too_long",
    )


def row_of(values: Column, row: int) -> str:
    """Say where a user finds a row, even if others have been dropped."""
    if isinstance(values, RowSubset):
        return place_of(values.source, int(values.rows[row]))
    return place_of(values, int(row))


def pieces_by_row(values: Column, alphabet: Alphabet) -> Iterator[list[str]]:
    """Yield each row's symbols, from a column of texts, or of lists that are padded with empty symbols."""
    for _, block in blocks(values):
        for cells in block.reshape(len(block), -1).tolist():
            yield alphabet.pieces(text_of(cells[0])) if len(cells) == 1 else list(filter(None, cells))


def _unknown_symbols(column: str, values: Column, lacking: dict[str, int], alphabet: Alphabet) -> InvalidSpec:
    (first, row), *others = lacking.items()
    named = [f"{symbol[:40]!r} ({row_of(values, at)})" for symbol, at in others[:_MOST_NAMED]]
    also = f" It also lacks {', '.join(named)}{' and more' * (len(others) > _MOST_NAMED)}." if others else ""
    advice = "Write the texts with its symbols"
    if any(symbol.isdigit() for symbol in lacking):
        advice += ", and numbers as words"
    if marks := "".join(symbol for symbol in lacking if len(symbol) == 1 and not symbol.isalnum())[:40]:
        option = json.dumps([{"ignore_characters": marks}], ensure_ascii=False)
        advice += f', or leave characters out with "losses": {option}'
    advice += ". A new `head` adds what it lacks"
    return InvalidSpec(
        f"Column {column!r}, {row_of(values, row)}: {first[:40]!r}, in {str(values[row].tolist())[:100]!r}, is not in "
        f"the model's alphabet.{also} The alphabet has {listed(alphabet.labels, 40)}. {advice}.",
        "unknown_class",
    )
