"""Reads a model's inputs from JSON: nested lists, cast to the types that the model takes."""

import json
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import numpy as np

from onnxfit.data.columns import MOST_AXES
from onnxfit.data.lazy import Array
from onnxfit.errors import InvalidInput, first_line, listed
from onnxfit.schemas.descriptions import TensorInfo
from onnxfit.user_text import is_unicode, without_repeats

_NUMBER_TYPES = {np.dtype(code).name for code in "?bBhHiIqQefd"}
_FORM = 'Send {"inputs": {name: rows}}, with nested lists for rows.'


def read_inputs(text: bytes, inputs: Sequence[TensorInfo]) -> dict[str, Array]:
    """Parse a request's body into arrays, in the order of the model's inputs. Inputs that it lacks are left out.

    Text comes as a `U` array, like a dataset's column.
    """
    try:
        body = json.loads(text, object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"The body is not valid JSON: {first_line(error)}. {_FORM}", "invalid_json") from None
    if not isinstance(body, dict) or not isinstance(body.get("inputs"), dict):
        raise InvalidInput(f"The body has no object `inputs`. {_FORM}")
    if unknown := [key[:100] for key in body if key != "inputs"]:
        raise InvalidInput(f"This route has no field {listed(unknown)}. {_FORM}")
    given = body["inputs"]
    names = [info.name for info in inputs]
    if unknown := [name[:100] for name in given if name not in names]:
        raise InvalidInput(f"The model has no input {listed(unknown)}. It takes {listed(names)}.", "unknown_input")
    return {info.name: _array(info, given[info.name]) for info in inputs if info.name in given}


def _array(info: TensorInfo, nested: Any) -> Array:
    """Convert one input's nested lists to its type, and refuse any value that the cast would change."""
    if info.dtype != "str" and info.dtype not in _NUMBER_TYPES:
        raise InvalidInput(
            f"The input {info.name!r} has the type {info.dtype}, which lists cannot feed.", "type_mismatch"
        )
    values, shape = _flattened(info.name, nested)

    def require(holds: Callable[[Any], bool], code: str) -> None:
        if not all(map(holds, values)):
            at = next(at for at, value in enumerate(values) if not holds(value))
            offender = json.dumps(values[at])[:60] + _place(at, shape)
            raise InvalidInput(f"The input {info.name!r} takes {info.dtype}, but has {offender}.", code)

    if info.dtype == "str":
        require(lambda value: type(value) in (str, int), "type_mismatch")
        require(lambda value: _survives_as_text(str(value)), "lossy_cast")
        return np.array(values, str).reshape(shape)
    dtype = np.dtype(info.dtype)
    require(lambda value: not isinstance(value, str | dict), "type_mismatch")
    if dtype.kind == "f":
        # The bound is where rounding turns to infinity. Null stands for NaN, which some models fill in.
        largest = np.finfo(dtype).max
        bound = int(largest) + int(largest - np.nextafter(largest, 0)) // 2
        require(lambda value: value is None or not abs(value) >= bound, "lossy_cast")
    else:
        low, high = 0, 1
        if dtype.kind != "b":
            low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        require(lambda value: value is not None and low <= value <= high and value == int(value), "lossy_cast")
    return np.array(values, dtype).reshape(shape)


def _survives_as_text(text: str) -> bool:
    """Whether NumPy and UTF-8 can both hold the text. NumPy drops trailing NULs."""
    return "\0" not in text and is_unicode(text)


def _flattened(name: str, nested: Any) -> tuple[list[Any], list[int]]:
    """Flatten nested lists into their values and their shape. Refuses ragged lists."""
    values: list[Any] = [nested]
    shape: list[int] = []
    while list in set(map(type, values)):
        lengths = [len(value) if isinstance(value, list) else None for value in values]
        if len(set(lengths)) > 1:
            at = next(at for at, length in enumerate(lengths) if length != lengths[0])
            first, other = ("a single value" if n is None else f"a list of {n}" for n in (lengths[0], lengths[at]))
            raise InvalidInput(
                f"The input {name!r} is ragged: it has {first}{_place(0, shape)}, but {other}{_place(at, shape)}. "
                "Pad its lists to one length.",
                "shape_mismatch",
            )
        if len(shape) == MOST_AXES:
            raise InvalidInput(f"The input {name!r} is nested more than {MOST_AXES} lists deep.", "shape_mismatch")
        shape.append(len(values[0]))
        values = list(chain.from_iterable(values))
    if shape == [0]:
        raise InvalidInput(f"The input {name!r} has no rows. Send at least one.", "shape_mismatch")
    return values, shape


def _place(at: int, shape: list[int]) -> str:
    if not shape:
        return ""
    return " at " + "".join(f"[{index}]" for index in np.unravel_index(at, shape))
