"""Tokenised rows. They lie on disk without padding, and get it as they are read."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, Self

import numpy as np

from onnxfit.data.columns import ColumnSource, open_dataset, write_dataset
from onnxfit.data.lazy import Array, LazyColumn
from onnxfit.errors import InvalidSpec

_TYPES = {"ids": np.uint32, "types": np.uint32, "labels": np.int32}


class TokenRow(NamedTuple):
    """One row's tokens, after any cut."""

    ids: Sequence[int] | Array
    types: Sequence[int]
    uncut_length: int
    labels: Sequence[int] | Array = ()  # one for each token, or none
    lost_labels: int = 0  # that the cut took, or that had no token to go on


@dataclass(frozen=True)
class TokenSequences:
    """Tokenised text, without padding.

    Row i has the tokens `ids[offsets[i] : offsets[i + 1]]`, and their `types` likewise.
    """

    offsets: Array
    ids: Array
    types: Array
    cut_rows: int
    longest_uncut: int
    labels: Array = field(default_factory=lambda: np.zeros(0))  # for each token, if the rows have any
    lost_labels: Array = field(default_factory=lambda: np.zeros(0))  # for each row, as in `TokenRow`

    @property
    def lengths(self) -> Array:
        return np.diff(self.offsets)

    def count_in_rows(self, is_set: Array) -> Array:
        """Count, for each row, the tokens for which `is_set` is true."""
        return np.diff(np.searchsorted(np.flatnonzero(is_set), self.offsets))

    def write(self, path: Path) -> None:
        """Store them in the container of datasets, with an array for each field."""
        arrays = {name: np.atleast_1d(value) for name, value in vars(self).items()}
        write_dataset(
            path, [ColumnSource(name, array.dtype, array.shape, [array.data]) for name, array in arrays.items()]
        )

    @classmethod
    def read(cls, path: Path) -> Self:
        """Map a file that `write` has made."""
        arrays: dict[str, Any] = open_dataset(path).columns
        for count in ("cut_rows", "longest_uncut"):
            arrays[count] = int(arrays[count][0])
        return cls(**{each.name: arrays[each.name] for each in fields(cls) if each.name in arrays})


class TokenColumn(LazyColumn):
    """A column with one of `values` for each token, padded to `width`. With no `values`, it is the attention mask."""

    def __init__(
        self,
        sequences: TokenSequences,
        values: Array | None,
        pad: int,
        width: int,
        dtype: np.dtype[Any],
        pads_left: bool = False,
    ) -> None:
        self.sequences, self.values, self.pad, self.pads_left = sequences, values, pad, pads_left
        self.dtype, self.shape = dtype, (len(sequences.offsets) - 1, width)

    def take(self, rows: Array, axis: int = 0) -> Array:
        starts = self.sequences.offsets[:-1][rows, None]
        ends = self.sequences.offsets[1:][rows, None]
        width = self.shape[1]
        firsts = ends - width if self.pads_left else starts
        places = firsts + np.arange(width)
        real = (starts <= places) & (places < ends)
        taken = np.full(real.shape, self.pad, self.dtype)
        taken[real] = 1 if self.values is None else self.values[places[real]]
        return taken

    def missing(self) -> Array:
        if self.values is self.sequences.ids:
            return np.asarray(self.sequences.lengths == 0)
        return super().missing()


def write_tokens(path: Path, chunks: Iterable[list[TokenRow]]) -> None:
    """Store rows for `TokenSequences.read`, without holding more than a chunk of them."""
    with TemporaryDirectory(dir=path.parent) as name:
        files = {part: Path(name) / part for part in _TYPES}
        counts = []
        for chunk in chunks:
            counts.append(np.array([(len(row.ids), row.uncut_length, row.lost_labels) for row in chunk]))
            for part, file in files.items():
                with file.open("ab") as stream:
                    stream.write(np.concatenate([np.asarray(getattr(row, part), _TYPES[part]) for row in chunk]).data)
        lengths, uncut_lengths, lost_labels = np.concatenate(counts).T.copy()
        if not lengths.any():
            raise InvalidSpec("The tokenizer finds no token in any row of the text.", "missing_values")
        by_token = {part: np.memmap(file, _TYPES[part], "r") for part, file in files.items() if file.stat().st_size}
        offsets = np.concatenate([[0], lengths.cumsum()])
        cut_rows, longest = int((uncut_lengths > lengths).sum()), int(uncut_lengths.max())
        TokenSequences(offsets, cut_rows=cut_rows, longest_uncut=longest, lost_labels=lost_labels, **by_token).write(
            path
        )
