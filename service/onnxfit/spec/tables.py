"""How to read an uploaded table, where the file itself leaves doubt."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from onnxfit.errors import InvalidInput, listed
from onnxfit.spec.base import Section

_DELIMITER_NAMES = {"comma": ",", "semicolon": ";", "tab": "\t", "\\t": "\t", "pipe": "|", "space": " "}


class UnusedOptions(InvalidInput):
    """The refusal of upload options that do not apply to a file. Another file of the upload may still take them."""

    names: tuple[str, ...] = ()


class TableOptions(Section):
    """How to read an uploaded table. An option that is not given is detected from the file."""

    delimiter: str | None = None
    """What separates cells: `comma`, `semicolon`, `tab`, `pipe`, `space` (any run of blanks), or one character."""
    decimal: Literal["point", "comma", ".", ","] | None = None
    """The decimal mark. The other one may then separate thousands."""
    encoding: Annotated[str, Field(max_length=40)] | None = None
    """The text's encoding, such as `utf-8`, `cp1250` or `shift_jis`."""
    quotes: bool | None = None
    """Whether double quotes enclose cells. If false, they are ordinary characters."""
    header: bool | None = None
    """Whether the first row names the columns."""
    units_row: bool | None = None
    """Whether the row below the header holds units, and is left out."""
    skip_rows: Annotated[int, Field(ge=0, le=10**9)] | None = None
    """How many lines come before the table, counting empty ones."""
    max_rows: Annotated[int, Field(ge=1, le=2**53)] | None = None
    """The most rows of data to read, which leaves out totals and notes below them."""
    sheet: Annotated[str, Field(min_length=1, max_length=255)] | None = None
    """The name of the workbook's sheet."""
    missing_values: Annotated[str, Field(max_length=1000)] | None = None
    """The spellings of a missing value, with commas between them. An empty cell is always missing."""
    date_order: Literal["dmy", "mdy", "ymd"] | None = None
    """The order of day, month and year in dates such as 03/02/26."""
    conll: bool | None = None
    """Whether the file is CoNLL: a word with its tags on each line, and an empty line after each sentence."""

    @field_validator("delimiter")
    @classmethod
    def _one_character(cls, given: str | None) -> str | None:
        mark = _DELIMITER_NAMES.get(given or "", given)
        if mark is not None and (len(mark) != 1 or not mark.isascii() or mark.isalnum() or mark in '"\r\n\0'):
            raise ValueError("give comma, semicolon, tab, pipe, space, or one ASCII punctuation mark")
        return mark

    @field_validator("decimal")
    @classmethod
    def _as_mark(cls, given: str | None) -> str | None:
        return {"point": ".", "comma": ","}.get(given or "", given)

    @field_validator("encoding")
    @classmethod
    def _is_known(cls, given: str | None) -> str | None:
        try:
            "a".encode(given if given is not None else "utf-8")
        except (LookupError, ValueError):
            raise ValueError(f"{given!r} is not a known text encoding") from None
        return given

    @property
    def given(self) -> dict[str, object]:
        """The options that are set, by name."""
        return {name: value for name in TableOptions.model_fields if (value := getattr(self, name)) is not None}

    def allow_only(self, what: str, *allowed: str) -> None:
        """Refuse every option but the `allowed` ones, since it would have no effect on `what`."""
        if unused := [name for name in self.given if name not in allowed]:
            refusal = UnusedOptions(f"Remove the upload option {listed(unused)}, which does not apply to {what}.")
            refusal.names = tuple(unused)
            raise refusal

    def without(self, names: tuple[str, ...]) -> "TableOptions":
        """Return a copy in which the options `names` are unset."""
        return self.model_copy(update=dict.fromkeys(names))
