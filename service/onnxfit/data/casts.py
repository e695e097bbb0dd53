"""Checks that a column's values survive the cast to the type that a model takes."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from onnxfit.data.lazy import Array, Column, LazyColumn, RowSubset, TextColumn, blocks, is_finite, row_number
from onnxfit.errors import InvalidSpec

# As JSON and pandas write a list of strings or of objects into a cell. `[0, 10]` may well be a class.
_LIST_OF_WORDS = re.compile(r"""\[\s*["'{].*["'}]\s*\]""", re.DOTALL)
_CELLS_TRIED = 100


def numpy_dtype(name: str) -> np.dtype[Any]:
    """The type that `TensorInfo.dtype` names. onnxruntime takes text as objects."""
    return np.dtype(object if name == "str" else name)


def refuse_first(column: str, values: Column, is_bad: Callable[[Array], Array], why: str, code: str) -> None:
    """Refuse the first value that `is_bad` marks, by its row."""
    for start, block in blocks(values):
        if (bad := is_bad(block)).any():
            place = tuple(np.argwhere(bad)[0])
            raise InvalidSpec(
                f"Column {column!r}, row {row_number(values, start + place[0])}: {block[place].item()!r} {why}.", code
            )


def refuse_lists(column: str, values: Column) -> None:
    """Refuse a column of tags, messages or other lists. As text, each combination would be a class or a sentence."""
    if not isinstance(values, TextColumn) or "quoted" in values.facts:
        return
    cells = values.texts(np.flatnonzero(~values.missing())[:_CELLS_TRIED])
    filled = [cell for cell in cells if cell != "[]"]
    if "lists" in values.facts or (filled and all(map(_LIST_OF_WORDS.fullmatch, filled))):
        example = next((f", such as {cell[:80]}" for cell in filled if cell.startswith("[")), "")
        raise InvalidSpec(
            f"Column {column!r} holds lists{example}. A job takes only lists of numbers that all have one shape. Give "
            "tags as a column of 0 or 1 for each, and words or messages joined into one text, or `ignore` the column.",
            "list_column",
        )


def check_cast(column: str, values: Column, dtype: np.dtype[Any], taker: str, allow_missing: bool = False) -> None:
    """Refuse a column that cannot be cast to `dtype` without loss. `taker` names what it feeds, for the message.

    Rounding a float is no loss. Overflow is, and so is dropping a fraction.
    """
    if isinstance(values, LazyColumn) and values.is_checked:
        return
    if values.dtype.kind == "O":
        raise InvalidSpec(
            f"Column {column!r} holds image files, which {taker} cannot take as they are.", "type_mismatch"
        )
    is_text = values.dtype.kind == "U"
    whole = values.source if isinstance(values, RowSubset) else values
    if dtype.kind != "O" and isinstance(whole, TextColumn) and (row := whole.facts.get("odd_cell")) is not None:
        fault = "is not a number"
        if (other := whole.facts.get("other_unit")) is not None:
            fault = f"is in another unit than {str(whole[other])[:100]!r}"
        detail = f"Column {column!r}, {whole.place(row)}: {str(whole[row])[:100]!r} {fault}, and {taker} takes numbers."
        raise InvalidSpec(detail, "type_mismatch")
    if is_text != (dtype.kind == "O") and not (dtype.kind == "O" and values.dtype.kind in "iu"):
        held, wanted = ("text", dtype.name) if is_text else (values.dtype.name, "text")
        raise InvalidSpec(f"Column {column!r} holds {held}, but {taker} takes {wanted}.", "type_mismatch")
    if dtype.kind == "O":
        return
    if values.dtype.kind == "f" and np.can_cast(values.dtype, dtype) and is_finite(values):
        return
    if values.dtype.kind == "f" and not allow_missing:
        refuse_first(column, values, np.isnan, "is a missing value", "missing_values")

    def is_lost(block: Array) -> Array:
        with np.errstate(invalid="ignore", over="ignore"):
            cast = block.astype(dtype)
            if dtype.kind in "biu":
                return cast != block
            return np.isinf(cast)

    if values.dtype.kind == "f" or not np.can_cast(values.dtype, dtype):
        refuse_first(column, values, is_lost, f"does not fit {taker}, which takes finite {dtype.name}", "lossy_cast")
