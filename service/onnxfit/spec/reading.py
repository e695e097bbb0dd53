"""Reads a spec from JSON, with errors that name the field."""

import difflib
import json
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from onnxfit.errors import InvalidInput, InvalidSpec, first_line
from onnxfit.spec.base import Section
from onnxfit.user_text import is_unicode, without_repeats

Spec = TypeVar("Spec", bound=Section)

MAX_SPEC_BYTES = 2**20
_MOST_FIELDS_NAMED = 10
_MOST_REASONS = 10
_MOST_LEVELS = 40  # a constant input may have 32 axes


def read_spec(kind: type[Spec], text: bytes) -> Spec:
    return spec_from(kind, read_json(text))


def read_json(text: bytes | str) -> dict[str, Any]:
    """Parse a spec's JSON, which must be an object with no repeated key."""
    try:
        given = json.loads(text, object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        raise InvalidSpec(f"The spec is not valid JSON: {first_line(error)}", "invalid_json") from None
    if not isinstance(given, dict):
        raise InvalidSpec('The spec must be a JSON object, such as {"model_id": "…", "dataset_id": "…"}.')
    return given


def spec_from(kind: type[Spec], given: dict[str, Any]) -> Spec:
    """Validate `given` as a spec of this `kind`. A refusal names each field at fault."""
    for field, value in texts_in(given):
        check_text(field, value)
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        raise InvalidSpec(_describe(error, given, _field_names(kind))) from None


def check_text(field: str, text: str) -> None:
    """Refuse text that databases, JSON encoders and file systems cannot hold."""
    if "\0" in text:
        raise InvalidInput(f"{field} holds a NUL character. Remove it.")
    if not is_unicode(text):
        raise InvalidInput(f"{field} is not valid Unicode. Send it as UTF-8, without lone surrogates.")


def texts_in(value: Any, field: str = "", level: int = 0) -> Iterator[tuple[str, str]]:
    """Yield the field and the text of each string in a JSON value, keys included."""
    if level > _MOST_LEVELS:
        raise InvalidSpec(f"{field[:200]}: the spec is nested more than {_MOST_LEVELS} levels deep.")
    if isinstance(value, str):
        yield field, value
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from texts_in(item, _within(field, index), level + 1)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"The key {key[:100]!r} of {field or 'the spec'}", key
            yield from texts_in(item, _within(field, key), level + 1)


def _within(field: str, step: str | int) -> str:
    if isinstance(step, int):
        return f"{field}[{step}]"
    return f"{field}.{step[:100]}" if field else step[:100]


def _describe(error: ValidationError, given: dict[str, Any], names: set[str]) -> str:
    messages: dict[str, list[str]] = defaultdict(list)  # a field that takes several types has one for each
    for fault in error.errors():
        field = _field_of(fault, given)
        if field not in messages and len(messages) == _MOST_FIELDS_NAMED:
            break  # looking for a similar name is slow
        if len(messages[field]) < _MOST_REASONS:
            messages[field].append(_message_of(fault, names))
    described = [f"{field or 'spec'}: {', or '.join(reasons)}" for field, reasons in messages.items()]
    return "; ".join(described)


def _field_of(error: ErrorDetails, given: Any) -> str:
    """Return the path of the field at fault.

    pydantic's location also names the branches of unions, so only the steps that the user's JSON has are kept.
    """
    field = ""
    for step in error["loc"]:
        is_key = isinstance(given, dict) and step in given
        is_index = isinstance(given, list) and step in range(len(given))
        if is_key or is_index:
            field = _within(field, step)
            given = given[step]
    if error["type"] == "missing":
        return _within(field, error["loc"][-1])
    return field


def _message_of(error: ErrorDetails, names: set[str]) -> str:
    if error["type"] == "extra_forbidden":
        key = str(error["loc"][-1])[:100]
        similar = difflib.get_close_matches(key, names - {key}, n=1, cutoff=0.75)
        return f"no such field; did you mean {similar[0]!r}?" if similar else "no such field"
    message = error["msg"].removeprefix("Value error, ")[:300]
    return message[0].lower() + message[1:]


@cache
def _field_names(kind: type[Section]) -> set[str]:
    schema = kind.model_json_schema()
    return {name for section in (schema, *schema.get("$defs", {}).values()) for name in section.get("properties", ())}
