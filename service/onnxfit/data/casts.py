"""Checks that a column's values survive the cast to the type that a model takes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from onnxfit.data.lazy import Array, Column, LazyColumn, RowSubset, TextColumn, blocks, is_finite, row_number
from onnxfit.data.lists import first_cells, holds_lists
from onnxfit.errors import InvalidSpec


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
    if isinstance(values, TextColumn) and holds_lists(values):
        filled = [cell for cell in first_cells(values) if cell.startswith("[") and cell != "[]"]
        example = f", such as {filled[0][:80]}" if filled else ""
        raise InvalidSpec(
            f"Column {column!r} holds lists{example}. A job takes lists of numbers that all have one shape, a "
            "decoder's `messages`, and a tagger's `words` beside its `tags`. Give a row's several classes as a column "
            "of 0 or 1 for each, and other lists joined into one text, or `ignore` the column.",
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
