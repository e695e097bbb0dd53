"""The spec of how a column of text becomes a model's tokens."""

from typing import Annotated, Literal

from pydantic import Field

from onnxfit.spec.base import ColumnSettings


class Text(ColumnSettings):
    """Tokenise the column with the model's `tokenizer.json`."""

    kind: Literal["text"]
    """Marks the column as text."""
    pair: str | None = None
    """A second column, joined to the first in one sequence."""
    max_length: Annotated[int, Field(ge=1, le=2**20, strict=True)] | None = None
    """The most tokens in a row; longer rows are truncated. It overrides the tokenizer's own padding and truncation.
    Default: the model's fixed length, else the tokenizer's truncation, else as many tokens as the model has
    positions."""

    def columns_read(self, column: str) -> list[str]:
        return [column] if self.pair is None else [column, self.pair]
