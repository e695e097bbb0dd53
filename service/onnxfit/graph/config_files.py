"""Reads one of the files that come with a model, within a limit, and says what is wrong with a bad one."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from onnxfit.errors import InvalidInput, TooLarge, first_line
from onnxfit.schemas.companions import COMPANIONS

MOST_CONFIG_BYTES = 2**24  # 21,843 class names, listed both ways, take 2 MiB

Length = Annotated[int, Field(ge=1, le=2**31)]
Parsed = TypeVar("Parsed", bound=BaseModel)


class Fields(BaseModel):
    """The fields of a file that are read. All others may be anything."""

    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)


def read_json(kind: type[Parsed], part: str, files: Mapping[str, Path]) -> Parsed | None:
    """Parse the file under the key `part`, if there is one."""
    if part not in files:
        return None
    content = _content(part, files)
    try:
        return kind.model_validate(json.loads(content))
    except ValidationError as error:
        first = error.errors()[0]
        if names := [place for place in first["loc"] if isinstance(place, str)]:
            raise _refusal(part, f"has a value for `{names[0]}` that cannot be used") from None
        is_list = first["loc"] or first["type"] == "list_type"
        raise _refusal(part, "is no list of JSON objects" if is_list else "is no JSON object") from None
    except (ValueError, RecursionError) as error:
        raise _refusal(part, f"is not valid JSON ({first_line(error)})") from None


def read_text(part: str, files: Mapping[str, Path]) -> str | None:
    """Decode the file under the key `part`, if there is one."""
    if part not in files:
        return None
    try:
        return _content(part, files).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise _refusal(part, "is not UTF-8 text") from None


def _content(part: str, files: Mapping[str, Path]) -> bytes:
    if files[part].stat().st_size > MOST_CONFIG_BYTES:
        raise TooLarge(f"The model's {COMPANIONS[part].path} is larger than the limit of {MOST_CONFIG_BYTES:,} bytes.")
    return files[part].read_bytes()


def _refusal(part: str, fault: str) -> InvalidInput:
    detail = f"The model's {COMPANIONS[part].path} {fault}. Mend it, or give the model without it."
    return InvalidInput(detail, "invalid_config")
