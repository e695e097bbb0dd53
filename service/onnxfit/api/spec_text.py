"""Reads a job spec from JSON text, with errors that name the field."""

import difflib
import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from onnxfit.api.parameters import check_text
from onnxfit.errors import InvalidSpec, first_line
from onnxfit.spec import JobSpec

MAX_SPEC_BYTES = 2**20
_MOST_FIELDS_NAMED = 10


def read_spec(text: bytes, uploaded: dict[str, str]) -> JobSpec:
    """`uploaded` has the id fields that the request's own file parts fill."""
    try:
        given = json.loads(text, object_pairs_hook=_without_repeats)
        texts = list(texts_in(given))
    except (ValueError, RecursionError) as error:
        raise InvalidSpec(f"The spec is not valid JSON: {first_line(error)}", "invalid_json") from None
    if not isinstance(given, dict):
        raise InvalidSpec('The spec must be a JSON object, such as {"model_id": "…", "dataset_id": "…"}.')
    for field, value in texts:
        check_text(field, value)
    for field in uploaded.keys() & given.keys():
        raise InvalidSpec(f"{field}: leave it out, since the request brings that file itself.")
    try:
        return JobSpec.model_validate(given | uploaded)
    except ValidationError as error:
        raise InvalidSpec(_describe(error, given)) from None


def texts_in(value: Any, field: str = "") -> Iterator[tuple[str, str]]:
    """Each string of a JSON value, keys included, with the field where it stands."""
    if isinstance(value, str):
        yield field, value
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from texts_in(item, _within(field, index))
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"The key {key[:100]!r} of {field or 'the spec'}", key
            yield from texts_in(item, _within(field, key))


def _within(field: str, step: str | int) -> str:
    if isinstance(step, int):
        return f"{field}[{step}]"
    return f"{field}.{step[:100]}" if field else step[:100]


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {key[:100]!r} appears twice")
    return dict(pairs)


def _describe(error: ValidationError, given: dict[str, Any]) -> str:
    messages: dict[str, list[str]] = defaultdict(list)  # a field that takes several types has one for each
    for each in error.errors():
        messages[_field_of(each, given)].append(_message_of(each))
    described = [f"{field or 'spec'}: {', or '.join(reasons)}" for field, reasons in messages.items()]
    return "; ".join(described[:_MOST_FIELDS_NAMED])


def _field_of(error: ErrorDetails, given: Any) -> str:
    """pydantic's location also names the branches of unions, so keep only the steps that the user's JSON has."""
    field = ""
    for step in error["loc"]:
        if step in (given if isinstance(given, dict) else range(len(given)) if isinstance(given, list) else ()):
            field, given = _within(field, step), given[step]
    return _within(field, error["loc"][-1]) if error["type"] == "missing" else field


def _message_of(error: ErrorDetails) -> str:
    if error["type"] == "extra_forbidden":
        key = str(error["loc"][-1])[:100]
        similar = difflib.get_close_matches(key, _field_names() - {key}, n=1, cutoff=0.75)
        return f"no such field; did you mean {similar[0]!r}?" if similar else "no such field"
    message = error["msg"].removeprefix("Value error, ")[:300]
    return message[0].lower() + message[1:]


@cache
def _field_names() -> set[str]:
    schema = JobSpec.model_json_schema()
    return {name for section in (schema, *schema["$defs"].values()) for name in section.get("properties", ())}
