"""The spec of how columns of text become a model's tokens."""

from typing import Annotated, Literal

from pydantic import Field

from onnxfit.spec.base import ColumnSettings

MaxLength = Annotated[int, Field(ge=1, le=2**20, strict=True)]


class Text(ColumnSettings):
    """Tokenise the column with the model's `tokenizer.json`."""

    kind: Literal["text"]
    """Marks the column as text."""
    pair: str | None = None
    """A second column, joined to the first in one sequence."""
    max_length: MaxLength | None = None
    """The most tokens in a row; longer rows are truncated. It overrides the tokenizer's own padding and truncation.
    Default: the model's fixed length, else what its configs or its tokenizer say, else as many tokens as the model has
    positions."""

    def columns_read(self, column: str) -> list[str]:
        return [column] if self.pair is None else [column, self.pair]


class Chat(ColumnSettings):
    """Train a decoder on the answers in a column of messages, or on the completions of a column of prompts."""

    kind: Literal["chat"]
    """Marks the column as chats or prompts."""
    completion: str | None = None
    """The column with the answer to each prompt. Each of the two holds text or messages."""
    as_messages: bool | None = None
    """Whether a prompt and its completion go through the chat template, as two turns. Otherwise they are joined as they
    are. Default: true for messages, and for text if the model has a template, unless the answers' column is called
    `completion`."""
    tools: str | None = None
    """A column with the tools that each chat may call, for the chat template."""
    max_length: MaxLength | None = None
    """The most tokens in a row; longer rows lose their end. Default: 1,024, or fewer if the model takes no more."""

    def columns_read(self, column: str) -> list[str]:
        """Return the columns that every row must fill. `tools` may have gaps."""
        return [column] if self.completion is None else [column, self.completion]


class Words(ColumnSettings):
    """Tokenise a column of lists of words, and put each word's tag on its first token."""

    kind: Literal["words"]
    """Marks the column as lists of words."""
    tags: str
    """The column with a list of tags for each row, one for each word."""
    max_length: MaxLength | None = None
    """The most tokens in a row. The default is that of the kind `text`."""

    def columns_read(self, column: str) -> list[str]:
        return [column, self.tags]


Tokenised = Text | Chat | Words
