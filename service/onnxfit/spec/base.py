"""What the parts of the spec share."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, StrictInt

Count = Annotated[int, Field(ge=1, le=2**53, strict=True)]
NonNegative = Annotated[float, Field(ge=0, le=1e30)]
Positive = Annotated[float, Field(gt=0, le=1e30)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Patterns = Annotated[list[str], Field(min_length=1)]
Columns = str | Annotated[list[str], Field(min_length=1)]
Classes = Annotated[list[StrictInt | str], Field(min_length=2)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)


class ColumnSettings(Section):
    """An entry of `preprocess`."""

    def columns_read(self, column: str) -> list[str]:
        """All columns that the entry for `column` reads."""
        return [column]


def with_kind(given: Any, default: str) -> Any:
    """A section whose fields depend on its `kind` may still leave that out."""
    return {"kind": default, **given} if isinstance(given, dict) else given
