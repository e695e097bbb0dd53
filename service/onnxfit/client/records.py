"""Tells data that only JSON can hold as it is, such as chats, and writes it as JSON Lines."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

from onnxfit.client.staging import Staged, new_file
from onnxfit.errors import InvalidDataset, first_line

_WORDS = {"words", "tokens"}


def are_records(items: Sequence[Any]) -> bool:
    """Whether a list's items are rows. Dicts that hold nothing but columns are parts of a dataset."""
    if not all(isinstance(item, Mapping) for item in items):
        return False
    return any(
        not _is_sequence(value) or _holds(value, Mapping) or (name in _WORDS and _holds(value, str))
        for name, value in items[0].items()
    )


def records_of_columns(columns: Mapping[Any, Any]) -> Iterator[dict[Any, Any]] | None:
    """Give the rows of a dict of columns, if one has lists of words or of objects, which no array can hold."""
    if not any(_has_lists_of(cells, (str, Mapping) if name in _WORDS else Mapping) for name, cells in columns.items()):
        return None
    if not all(map(_is_sequence, columns.values())) or len(set(map(len, columns.values()))) > 1:
        raise InvalidDataset("The data's columns must all have the same number of rows.")
    return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))


def records_of_frame(frame: Any) -> list[dict[Any, Any]] | None:
    """Give the rows of a pandas frame that has lists of objects. Arrow would force all of those into one form."""
    if any(cells.dtype == object and _has_lists_of(cells, Mapping) for _, cells in frame.items()):
        return list(frame.astype(object).where(frame.notna(), None).to_dict("records"))
    return None


def stage_records(records: Iterable[Mapping[Any, Any]], scratch: Path) -> Staged:
    staged = new_file("data.jsonl", scratch)
    with staged.path.open("w", encoding="utf-8") as file:
        for number, record in enumerate(records, 1):
            try:
                print(json.dumps(record, default=_plain), file=file)
            except (TypeError, ValueError, RecursionError) as error:
                raise InvalidDataset(f"Record {number} cannot be written as JSON: {first_line(error)}") from None
    return staged


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or len(getattr(value, "shape", ())) > 0


def _holds(value: Any, kind: Any) -> bool:
    """Whether a value is a list that begins with this kind of item."""
    is_a_list = isinstance(value, list | tuple) or (hasattr(value, "tolist") and _is_sequence(value))
    return is_a_list and isinstance(next(iter(value), None), kind)


def _has_lists_of(cells: Any, kind: Any) -> bool:
    """Whether a column's cells are lists of this kind of item. The first cell that holds anything tells."""
    if not (isinstance(cells, list | tuple) or str(getattr(cells, "dtype", "")) == "object") or not _is_sequence(cells):
        return False
    filled = (cell for cell in cells if not (cell is None or isinstance(cell, Real) or _is_empty(cell)))
    return _holds(next(filled, None), kind)


def _is_empty(cell: Any) -> bool:
    return isinstance(cell, list) and not cell


def _plain(value: Any) -> Any:
    """Convert a value that `json` does not know: an array, a NumPy number, a date or another kind of dict."""
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "isoformat"):
        return value.isoformat()
    raise TypeError(f"it holds a {type(value).__name__}.")
