"""Writes a model's outputs as JSON, piece by piece, up to a limit."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from pydantic_core import to_json

from onnxfit.errors import InvalidInput

_VALUES_AT_ONCE = 2**16


class AnswerTooLarge(InvalidInput):
    """The JSON of a prediction would pass the limit on its size."""

    code = "answer_too_large"

    def __init__(self, max_bytes: int) -> None:
        super().__init__(
            f"The answer would be larger than the limit of {max_bytes:,} bytes (ONNXFIT_MAX_PREDICT_SIZE). "
            "Send fewer rows, or shorter ones."
        )


def write_outputs(path: Path, outputs: Mapping[str, Any], max_bytes: int) -> None:
    """Write the outputs to a JSON file. Raises `AnswerTooLarge` before the file would pass `max_bytes`."""
    with path.open("wb") as file:
        for piece in _pieces({"outputs": dict(outputs)}):
            if file.tell() + len(piece) > max_bytes:
                raise AnswerTooLarge(max_bytes)
            file.write(piece)


def least_bytes(value: Any) -> int:
    """A lower bound on the size of one output's JSON."""
    if isinstance(value, list):
        return sum(map(least_bytes, value))
    if isinstance(value, dict):
        return len(value)
    return int(np.size(value))


def _pieces(value: Any) -> Iterator[bytes]:
    if isinstance(value, dict):
        yield b"{"
        for index, (key, item) in enumerate(value.items()):
            if index:
                yield b","
            yield to_json(str(key)) + b":"
            yield from _pieces(item)
        yield b"}"
    elif isinstance(value, list) or (isinstance(value, np.ndarray) and value.size > _VALUES_AT_ONCE):
        yield b"["
        yield from _items(value)
        yield b"]"
    else:
        yield _json(value)


def _items(values: Any) -> Iterator[bytes]:
    """Yield the JSON of a list's or an array's items, with commas. An array's small rows go several at a time."""
    together = _VALUES_AT_ONCE // values[:1].size if isinstance(values, np.ndarray) else 0
    for start in range(0, len(values), together or 1):
        if start:
            yield b","
        if together:
            yield _json(values[start : start + together])[1:-1]  # without its brackets
        else:
            yield from _pieces(values[start])


def _json(value: Any) -> bytes:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    return to_json(value, inf_nan_mode="null")
