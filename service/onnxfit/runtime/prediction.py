"""Runs a model on a user's arrays: in one call where they fit its inputs, else a fixed number of rows at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from onnxfit.data.binding import bind
from onnxfit.data.columns import ColumnDataset
from onnxfit.data.feeds import Binding, ConstantFeed
from onnxfit.data.json_outputs import AnswerTooLarge, least_bytes
from onnxfit.data.lazy import Array
from onnxfit.errors import InvalidInput, InvalidSpec, listed
from onnxfit.graph.reference_runner import ReferenceRunFailed, ReferenceRunner
from onnxfit.runtime.batches import feeds_for
from onnxfit.schemas.descriptions import TensorInfo
from onnxfit.transformer_names import INPUT_IDS, POSITION_IDS


def predict(
    judge: ReferenceRunner, inputs: Sequence[TensorInfo], arrays: Mapping[str, Array], max_bytes: int
) -> dict[str, Any]:
    """Every output of `judge`. It stops early if their JSON is sure to pass `max_bytes`."""
    given = [info for info in inputs if info.name in arrays]
    _check_shapes(given, arrays)
    rows = ColumnDataset({name: arrays[name] for name in _with_rows(given, arrays)})
    whole = {name: values for name, values in arrays.items() if name not in rows.columns}
    binding = _bind([info for info in inputs if info.name not in whole], rows)
    constants = {
        name: ConstantFeed(v.astype(object) if v.dtype.kind == "U" else v, v.shape) for name, v in whole.items()
    }
    binding = replace(binding, constants={**binding.constants, **constants})
    needed = [info.name for info in inputs if info.name in judge.inputs and info.dtype != "optional"]
    if missing := [name for name in needed if name not in binding.rows and name not in binding.constants]:
        raise InvalidInput(f"`inputs` lacks {listed(missing)}, which the model needs.", "missing_input")

    count = rows.rows if rows.columns else 1
    sizes = [binding.fixed_rows or count]
    if not binding.fixed_rows and count > 1 and not any(values.ndim for values in whole.values()):
        sizes.append(1)  # some graphs claim to take any batch, but were traced with one row
    failures = []
    for size in sizes:
        try:
            return _in_groups(judge, binding, rows, count, size, max_bytes)
        except ReferenceRunFailed as failure:
            failures.append(failure)
    shapes = ", ".join(f"{name!r} {list(values.shape)}" for name, values in list(arrays.items())[:10])
    raise InvalidInput(f"The model does not run on the inputs {shapes}: {failures[0]}", "model_fails")


def _fits(info: TensorInfo, values: Array) -> bool:
    """Whether the model takes the array just as it is."""
    if info.shape is None:
        return True
    sizes = zip(values.shape, info.shape, strict=False)
    return values.ndim == len(info.shape) and all(size == want or not isinstance(want, int) for size, want in sizes)


def _first_axis(info: TensorInfo) -> int | str | None:
    return info.shape[0] if info.shape else None


def _check_shapes(given: list[TensorInfo], arrays: Mapping[str, Array]) -> None:
    first_with: dict[int | str, str] = {}
    for info in given:
        values = arrays[info.name]
        if not _fits(info, values) and not _fits_by_rows(info, values):
            raise InvalidInput(
                f"The input {info.name!r} takes the shape {info.shape}, but was given {list(values.shape)}. "
                "Send a list of rows, even for one row.",
                "shape_mismatch",
            )
        if (axis := _first_axis(info)) is not None:
            other = first_with.setdefault(axis, info.name)
            if len(values) != len(arrays[other]):
                raise _uneven(info.name, other, arrays)


def _fits_by_rows(info: TensorInfo, values: Array) -> bool:
    try:
        binding = _bind([info], ColumnDataset({info.name: values[:1]})) if values.ndim else None
    except InvalidSpec:
        return False
    # Outputs are split into rows along their first axis, which several rows along another would not survive.
    return binding is not None and (not binding.row_axes or binding.fixed_rows == 1)


def _with_rows(given: list[TensorInfo], arrays: Mapping[str, Array]) -> list[str]:
    """The inputs that go row by row. Each call gets the others whole, such as a sample rate or a recurrent state."""
    misfits = [info for info in given if not _fits(info, arrays[info.name])]
    lists = [info for info in given if arrays[info.name].ndim]
    if not lists:
        return []
    leader = (misfits or [info for info in lists if not isinstance(_first_axis(info), int)] or lists)[0]
    count = len(arrays[leader.name])
    for info in misfits:
        if len(arrays[info.name]) != count:
            raise _uneven(info.name, leader.name, arrays)

    def has_rows(info: TensorInfo) -> bool:
        has_own_length = isinstance(_first_axis(info), int) and _first_axis(info) != _first_axis(leader)
        return info in misfits or (len(arrays[info.name]) == count and not has_own_length)

    return [info.name for info in lists if has_rows(info)]


def _uneven(name: str, other: str, arrays: Mapping[str, Array]) -> InvalidInput:
    return InvalidInput(
        f"The inputs {other!r} and {name!r} must have equally many rows, but have {len(arrays[other])} and "
        f"{len(arrays[name])}.",
        "shape_mismatch",
    )


def _bind(inputs: list[TensorInfo], rows: ColumnDataset) -> Binding:
    """As for a job whose columns are named like the inputs, except that any of them may hold NaN."""
    return bind(inputs, {name: name for name in rows.columns}, rows, imputed=rows.columns)


def _in_groups(
    judge: ReferenceRunner, binding: Binding, rows: ColumnDataset, count: int, size: int, max_bytes: int
) -> dict[str, Any]:
    results, least = [], 0
    for start in range(0, count, size):
        if least > max_bytes:
            raise AnswerTooLarge(max_bytes)
        picked = np.arange(start, start + size) % count  # earlier rows fill up the last group
        group = {name: feed.take(rows, picked) for name, feed in binding.rows.items()}
        if POSITION_IDS in group.keys() - rows.columns.keys() and INPUT_IDS in group:
            # The mask also covers the tokens in a cache that was given.
            group[POSITION_IDS] = group[POSITION_IDS][:, -group[INPUT_IDS].shape[-1] :]
        results.append(judge.run(feeds_for(group, binding, size)))
        least += sum(map(least_bytes, results[-1].values()))
    if count == size and not binding.row_axes:
        return results[0]
    return {name: _joined(name, [result[name] for result in results], size)[:count] for name in judge.names}


def _joined(name: str, parts: list[Any], size: int) -> list[Any]:
    """One output of every group, as a list with an entry for each row."""
    if all(_has_rows(part, size) for part in parts):
        return [row for part in parts for row in part]
    if size == 1:
        return parts
    raise InvalidInput(
        f"The model takes {size} rows at a time, and its output {name!r} has no entry for each. Send exactly {size}.",
        "shape_mismatch",
    )


def _has_rows(part: Any, size: int) -> bool:
    if isinstance(part, list):  # ZipMap gives a map for each row; a sequence of tensors is not by rows
        return len(part) == size and isinstance(part[0], dict)
    return np.shape(part)[:1] == (size,)
