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
    runner: ReferenceRunner, inputs: Sequence[TensorInfo], arrays: Mapping[str, Array], max_bytes: int
) -> dict[str, Any]:
    """Compute every output of `runner`. Stops early if their JSON is sure to exceed `max_bytes`."""
    given = [info for info in inputs if info.name in arrays]
    _check_shapes(given, arrays)
    rows = ColumnDataset({name: arrays[name] for name in _batched_inputs(given, arrays)})
    unbatched = {name: values for name, values in arrays.items() if name not in rows.columns}
    binding = _bind([info for info in inputs if info.name not in unbatched], rows)
    constants = {}
    for name, values in unbatched.items():
        feed = values.astype(object) if values.dtype.kind == "U" else values
        constants[name] = ConstantFeed(feed, values.shape)
    binding = replace(binding, constants={**binding.constants, **constants})
    needed = [info.name for info in inputs if info.name in runner.inputs and info.dtype != "optional"]
    if missing := [name for name in needed if name not in binding.rows and name not in binding.constants]:
        raise InvalidInput(f"`inputs` lacks {listed(missing)}, which the model needs.", "missing_input")

    count = rows.rows if rows.columns else 1
    batch_sizes = [binding.fixed_rows or count]
    if not binding.fixed_rows and count > 1 and not any(values.ndim for values in unbatched.values()):
        batch_sizes.append(1)  # some graphs claim to take any batch, but were traced with one row
    failures = []
    for size in batch_sizes:
        try:
            return _run_in_batches(runner, binding, rows, count, size, max_bytes)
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
    """Refuse an array that does not fit its input, and inputs that share a first axis but differ in length."""
    first_input_by_axis: dict[int | str, str] = {}
    for info in given:
        values = arrays[info.name]
        if not _fits(info, values) and not _fits_by_rows(info, values):
            raise InvalidInput(
                f"The input {info.name!r} takes the shape {info.shape}, but was given {list(values.shape)}. "
                "Send a list of rows, even for one row.",
                "shape_mismatch",
            )
        if (axis := _first_axis(info)) is not None:
            other = first_input_by_axis.setdefault(axis, info.name)
            if len(values) != len(arrays[other]):
                raise _row_count_mismatch(info.name, other, arrays)


def _fits_by_rows(info: TensorInfo, values: Array) -> bool:
    """Whether the model takes the array once it is cut into batches of rows."""
    if not values.ndim:
        return False
    try:
        binding = _bind([info], ColumnDataset({info.name: values[:1]}))
    except InvalidSpec:
        return False
    # Outputs are split into rows along their first axis, which several rows along another would not survive.
    return not binding.row_axes or binding.fixed_rows == 1


def _batched_inputs(given: list[TensorInfo], arrays: Mapping[str, Array]) -> list[str]:
    """Name the inputs that are cut into batches.

    Each call gets the others whole, such as a sample rate or a recurrent state.
    """
    misfits = [info for info in given if not _fits(info, arrays[info.name])]
    non_scalars = [info for info in given if arrays[info.name].ndim]
    if not non_scalars:
        return []
    # One input decides how many rows there are: one that has to be cut, or else one with an open first axis.
    open_ended = [info for info in non_scalars if not isinstance(_first_axis(info), int)]
    leader = (misfits or open_ended or non_scalars)[0]
    count = len(arrays[leader.name])
    for info in misfits:
        if len(arrays[info.name]) != count:
            raise _row_count_mismatch(info.name, leader.name, arrays)

    def has_rows(info: TensorInfo) -> bool:
        has_own_length = isinstance(_first_axis(info), int) and _first_axis(info) != _first_axis(leader)
        return info in misfits or (len(arrays[info.name]) == count and not has_own_length)

    return [info.name for info in non_scalars if has_rows(info)]


def _row_count_mismatch(name: str, other: str, arrays: Mapping[str, Array]) -> InvalidInput:
    return InvalidInput(
        f"The inputs {other!r} and {name!r} must have equally many rows, but have {len(arrays[other])} and "
        f"{len(arrays[name])}.",
        "shape_mismatch",
    )


def _bind(inputs: list[TensorInfo], rows: ColumnDataset) -> Binding:
    """Bind inputs to the columns of the same names, as for a job, except that any column may hold NaN."""
    return bind(inputs, {name: name for name in rows.columns}, rows, imputed=rows.columns)


def _run_in_batches(
    runner: ReferenceRunner, binding: Binding, rows: ColumnDataset, count: int, size: int, max_bytes: int
) -> dict[str, Any]:
    """Run `count` rows through the model, `size` at a time, and join the outputs."""
    results, min_answer_bytes = [], 0
    for start in range(0, count, size):
        if min_answer_bytes > max_bytes:
            raise AnswerTooLarge(max_bytes)
        picked = np.arange(start, start + size) % count  # earlier rows fill up the last batch
        batch = {name: feed.take(rows, picked) for name, feed in binding.rows.items()}
        if POSITION_IDS in batch.keys() - rows.columns.keys() and INPUT_IDS in batch:
            # The mask also covers the tokens in a cache that was given.
            batch[POSITION_IDS] = batch[POSITION_IDS][:, -batch[INPUT_IDS].shape[-1] :]
        results.append(runner.run(feeds_for(batch, binding, size)))
        min_answer_bytes += sum(map(least_bytes, results[-1].values()))
    if count == size and not binding.row_axes:
        return results[0]
    return {name: _join_batches(name, [result[name] for result in results], size)[:count] for name in runner.names}


def _join_batches(name: str, parts: list[Any], size: int) -> list[Any]:
    """Join one output of every batch into a list with an entry for each row."""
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
