"""The base classes and the field types that the sections of the spec share."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictInt

Count = Annotated[int, Field(ge=1, le=2**53, strict=True)]
NonNegative = Annotated[float, Field(ge=0, le=1e30)]
Positive = Annotated[float, Field(gt=0, le=1e30)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Patterns = Annotated[list[str], Field(min_length=1)]
Columns = str | Annotated[list[str], Field(min_length=1)]
PartName = Literal["train", "validation", "test", "unused"]
Parts = PartName | Annotated[list[PartName], Field(min_length=1)]
Classes = Annotated[list[StrictInt | str], Field(min_length=1)]


class Section(BaseModel):
    """A part of the spec. It refuses unknown fields, and its attribute docstrings become the fields' descriptions."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)


class ColumnSettings(Section):
    """An entry of `preprocess`."""

    def columns_read(self, column: str) -> list[str]:
        """Return all the columns that the entry for `column` reads."""
        return [column]


def with_kind(given: Any, default: str) -> Any:
    """Fill in a section's `kind` if it was left out, since its other fields depend on that."""
    return {"kind": default, **given} if isinstance(given, dict) else given
