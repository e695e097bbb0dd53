"""Runs a `tokenizer.json` over text."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from onnxfit.data.lazy import Column
from onnxfit.data.lists import texts_in
from onnxfit.data.token_rows import TokenRow
from onnxfit.errors import InvalidInput, InvalidSpec, first_line, missing_extra

Row = TypeVar("Row")
Encode = Callable[[list[Any]], list[Any]]
_MOST_CHUNK_ROWS, _CHUNK_CHARACTERS = 2048, 2**22
# A tokenizer with no pad token, such as GPT-2's, is by custom padded with its end token.
_PAD_TOKENS = ("[PAD]", "<pad>", "<PAD>", "<|pad|>", "<|endoftext|>", "</s>")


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

    def knows(self, token: str) -> bool:
        return self._library.token_to_id(token) is not None

    def token_of(self, id: int) -> str | None:
        return self._library.id_to_token(id) if 0 <= id < self._library.get_vocab_size() else None

    def text_of(self, ids: list[int]) -> str:
        """Decode tokens, the special ones included."""
        return self._library.decode(ids, skip_special_tokens=False)

    def special_tokens(self) -> list[str]:
        return [token.content for token in self._library.get_added_tokens_decoder().values() if token.special]

    def rows_of(self, columns: Sequence[Column], max_length: int | None) -> Iterator[list[TokenRow]]:
        """Tokenise one column of text, or a pair, in chunks of rows."""
        for chunk in in_chunks(zip(*map(texts_in, columns), strict=True), lambda texts: sum(map(len, texts))):
            texts = [row if len(row) > 1 else row[0] for row in chunk]
            encoded = self._cut_to(max_length, texts, self._library.encode_batch_fast)
            yield [TokenRow(encoding.ids, encoding.type_ids, uncut) for encoding, uncut in encoded]

    def of_words(self, sentences: list[list[str]], max_length: int | None) -> list[tuple[Any, int]]:
        """Encode lists of words. Each encoding knows its tokens' words, and comes with its length before cutting."""
        # Such a tokenizer has the space before a word in the word's first token.
        if "ByteLevel" in str(self._library.pre_tokenizer):
            sentences = [[f" {word}" for word in words] for words in sentences]
        return self._cut_to(max_length, sentences, partial(self._library.encode_batch, is_pretokenized=True))

    def with_offsets(self, texts: list[str], adds_special_tokens: bool) -> list[Any]:
        """Encode whole texts. Each encoding knows the characters that its tokens came from."""
        return self._encode(None, texts, partial(self._library.encode_batch, add_special_tokens=adds_special_tokens))

    def _cut_to(self, max_length: int | None, texts: list[Any], encode: Encode) -> list[tuple[Any, int]]:
        """Return each encoding with the length that it had. Only the uncut one shows for certain that it is long."""
        encodings = self._encode(None, texts, encode)
        lengths = [len(encoding) for encoding in encodings]
        if long := [row for row, length in enumerate(lengths) if max_length and length > max_length]:
            for row, cut in zip(long, self._encode(max_length, [texts[row] for row in long], encode), strict=True):
                encodings[row] = cut
        return list(zip(encodings, lengths, strict=True))

    def _encode(self, max_length: int | None, texts: list[Any], encode: Encode) -> list[Any]:
        if max_length:
            self._library.enable_truncation(max_length, direction=self._cut_side)
        else:
            self._library.no_truncation()
        try:
            return encode(texts)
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


def in_chunks(rows: Iterable[Row], characters: Callable[[Row], int]) -> Iterator[list[Row]]:
    """Group rows into chunks of bounded size, each of which the library tokenises in one call."""
    chunk: list[Row] = []
    size = 0
    for row in rows:
        chunk.append(row)
        size += characters(row)
        if len(chunk) == _MOST_CHUNK_ROWS or size >= _CHUNK_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
