"""Runs a `tokenizer.json` over columns of text. The tokens lie on disk without padding, and get it as they are read."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import numpy as np

from onnxfit.data.columns import ColumnSource, open_dataset, write_dataset
from onnxfit.data.lazy import Array, Column, LazyColumn, TextColumn, missing_rows, row_bytes
from onnxfit.errors import InvalidInput, InvalidSpec, first_line, missing_extra

_MOST_CHUNK_ROWS, _CHUNK_BYTES = 2048, 2**24
# A tokenizer with no pad token, such as GPT-2's, is by custom padded with its end token.
_PAD_TOKENS = ("[PAD]", "<pad>", "<PAD>", "<|pad|>", "<|endoftext|>", "</s>")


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
    tokenless: Array  # for each row, whether it has text but no token

    @property
    def lengths(self) -> Array:
        return np.diff(self.offsets)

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
        return cls(**arrays)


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
            return self.sequences.tokenless
        return super().missing()


class Tokenizer:
    """A `tokenizer.json`, with its settings for padding and truncation read out, so that a job can override them."""

    def __init__(self, path: Path) -> None:
        try:
            import tokenizers
        except ImportError:
            raise missing_extra("A tokenizer", "text") from None
        try:
            self._library = library = tokenizers.Tokenizer.from_file(str(path))
        except BaseException as error:
            _reraise_interrupts(error)
            raise InvalidInput(
                f"The part 'tokenizer' is not a tokenizer.json of the `tokenizers` library ({first_line(error)}). "
                "Files such as vocab.txt and tokenizer_config.json will not do.",
                "invalid_tokenizer",
            ) from None
        self.vocabulary = library.get_vocab_size(with_added_tokens=False)
        truncation = library.truncation or {}
        self.max_length: int | None = truncation.get("max_length")
        self._cut_side = truncation.get("direction", "right")
        usual = (id for token in _PAD_TOKENS if (id := library.token_to_id(token)) is not None)
        padding = library.padding or {"pad_id": next(usual, 0), "pad_type_id": 0}
        self.pad_id: int = padding["pad_id"]
        self.pad_type: int = padding["pad_type_id"]
        self.pads_left: bool = padding.get("direction") == "left"
        self.padded_length: int | None = padding.get("length")
        library.no_padding()
        if isinstance(library.model, tokenizers.models.BPE):
            library.model.dropout = None  # it would give other tokens on every attempt

    def shortest(self, pair: bool) -> int:
        """The shortest length that holds the special tokens, and one token of each text."""
        return self._library.num_special_tokens_to_add(pair) + 1 + pair

    def encode(self, columns: Sequence[Column], max_length: int | None, path: Path) -> None:
        """Tokenise one column of text, or a pair, into a file for `TokenSequences.read`."""
        with TemporaryDirectory(dir=path.parent) as folder:
            self._encode_all(columns, max_length, Path(folder)).write(path)

    def _encode_all(self, columns: Sequence[Column], max_length: int | None, folder: Path) -> TokenSequences:
        offsets = np.zeros(len(columns[0]) + 1, np.int64)
        cut_rows = longest = done = 0
        with (folder / "ids").open("wb") as ids, (folder / "types").open("wb") as types:
            for texts in _chunks(columns):
                encodings = self._encode(texts, None)
                longest = max(longest, *map(len, encodings))
                # Only the uncut encoding shows for certain that a row is too long.
                if long := [row for row, each in enumerate(encodings) if max_length and len(each) > max_length]:
                    cut_rows += len(long)
                    for row, cut in zip(long, self._encode([texts[row] for row in long], max_length), strict=True):
                        encodings[row] = cut
                ids.write(np.array([id for each in encodings for id in each.ids], np.uint32).data)
                types.write(np.array([kind for each in encodings for kind in each.type_ids], np.uint32).data)
                offsets[done + 1 : done + 1 + len(texts)] = offsets[done] + np.cumsum([len(each) for each in encodings])
                done += len(texts)
        if not offsets[-1]:
            raise InvalidSpec("The tokenizer finds no token in any row of the text.", "missing_values")
        tokenless = (np.diff(offsets) == 0) & ~missing_rows(columns[0])
        all_ids, all_types = (np.memmap(folder / name, np.uint32, "r") for name in ("ids", "types"))
        return TokenSequences(offsets, all_ids, all_types, cut_rows, longest, tokenless)

    def _encode(self, texts: list[Any], max_length: int | None) -> list[Any]:
        if max_length:
            self._library.enable_truncation(max_length, direction=self._cut_side)
        else:
            self._library.no_truncation()
        try:
            return self._library.encode_batch_fast(texts)
        except BaseException as error:
            _reraise_interrupts(error)
            raise InvalidSpec(
                f"The model's tokenizer fails on this text: {first_line(error)}", "tokenizer_fails"
            ) from None


def _reraise_interrupts(error: BaseException) -> None:
    """Re-raise an error such as `KeyboardInterrupt`, which is not a failure of the `tokenizers` library.

    The library raises nothing narrower than `Exception`. A Rust panic is not even that, and its class cannot be
    imported.
    """
    if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
        raise error


def _chunks(columns: Sequence[Column]) -> Iterator[list[str] | list[tuple[str, ...]]]:
    """Yield the rows' texts in chunks of bounded size. A row of two columns is a pair."""
    count = len(columns[0])
    step = min(_MOST_CHUNK_ROWS, 1 + _CHUNK_BYTES // sum(map(row_bytes, columns)))
    for start in range(0, count, step):
        rows = np.arange(start, min(start + step, count))
        texts = [_texts(column, rows) for column in columns]
        if len(texts) == 1:
            yield texts[0]
        else:
            yield list(zip(*texts, strict=True))


def _texts(column: Column, rows: Array) -> list[str]:
    if isinstance(column, TextColumn):
        return column.texts(rows)
    return column[rows].ravel().tolist()
