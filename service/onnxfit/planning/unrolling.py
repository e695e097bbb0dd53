"""What training needs beyond a streaming model's binding: where gradients stop, and which branches are taken."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from onnxfit.data.columns import ColumnDataset
from onnxfit.data.feeds import Binding
from onnxfit.data.lazy import Array
from onnxfit.data.streams import Segments
from onnxfit.errors import InvalidSpec
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.interface import inputs_of
from onnxfit.graph.outputs.readings import Reading
from onnxfit.graph.quantised.rounding import rounds_activations
from onnxfit.graph.reference_runner import ReferenceRunFailed
from onnxfit.planning.streaming.binding import USUAL_UNROLL
from onnxfit.planning.streaming.trial import BoundModel
from onnxfit.planning.weights.trainability import Trainability
from onnxfit.runtime.batches import feeds_for
from onnxfit.runtime.reference import reference_runner_for
from onnxfit.runtime.rounding import differ_by_rounding
from onnxfit.targets.terms import LossTerm

_ROUNDING, _QUANTISED_ROUNDING = 2e-3, 5e-2  # of an output's scale


class _CannotBeCut(Exception):
    """The model's state does not carry all that a later part of a row needs of an earlier one."""


def for_training(
    bound: BoundModel, unroll: int | None, terms: Sequence[LossTerm], trainability: Trainability, dataset: ColumnDataset
) -> tuple[Binding, Trainability]:
    """Have gradients stop after `unroll` steps, and the graph that trains give the new state where that is needed."""
    binding, model = bound.binding, trainability.model
    if not bound.state:
        if unroll and not binding.stream:
            raise InvalidSpec("`unroll` is for a state that is carried along each row. Name its pairs in `state`.")
        return binding, trainability
    if binding.stream is None:
        readings = [term.reading for term in terms]
        try:
            binding = _in_segments(model, readings, binding, dataset, bound.state, unroll or USUAL_UNROLL)
        except _CannotBeCut:
            if unroll:
                raise InvalidSpec(
                    f"Gradients cannot stop every {unroll} steps: in parts of that length, with the state carried, the "
                    "model gives other results than for a whole row. It may look ahead. Leave `unroll` out."
                ) from None
    carried = binding.stream.state if binding.stream else {}
    return binding, trainability.streaming(carried, _settled_conditions(model, binding, bound.state))


def never_looks_ahead(bound: BoundModel, terms: Sequence[LossTerm], model: OnnxFile, dataset: ColumnDataset) -> bool:
    """Whether the state is all that a step knows of the others, so that padding at a row's end changes nothing."""
    if not bound.state or bound.binding.stream:
        return bool(bound.state)
    try:
        _in_segments(model, [term.reading for term in terms], bound.binding, dataset, bound.state, None)
    except _CannotBeCut:
        return False
    return True


def _in_segments(
    model: OnnxFile,
    readings: Sequence[Reading],
    binding: Binding,
    dataset: ColumnDataset,
    state: Mapping[str, str],
    unroll: int | None,
) -> Binding:
    """Have training cut rows into segments of `unroll` steps, for a graph that takes any number of steps at once.

    None stands for half of a row. The binding stays as it is if no row is longer. Raises `_CannotBeCut` if cutting
    a row changes its results.
    """
    count = binding.fixed_rows or 1
    inputs = {name: feed.take(dataset, np.arange(count) % dataset.rows) for name, feed in binding.rows.items()}
    feeds = feeds_for(inputs, binding, count)
    input_axes, length = _axes_of_time(model, {name: feeds[name] for name in inputs if name not in state})
    unroll = unroll or (length + 1) // 2
    if length <= unroll:
        return binding
    runner, state = reference_runner_for(model.for_inference(), readings).carrying(state)
    whole, parts = runner.run(feeds), []
    current = dict(feeds)
    for start in range(0, length, unroll):
        steps = np.arange(start, min(start + unroll, length))
        current |= {name: feeds[name].take(steps, axis) for name, axis in input_axes.items()}
        try:
            parts.append(runner.run(current))
        except ReferenceRunFailed:
            raise _CannotBeCut from None
        current |= {name: parts[-1][output] for name, output in state.items()}
    share = _QUANTISED_ROUNDING if rounds_activations(model.program) else _ROUNDING
    output_axes = {
        reading.name: _axis_to_join([part[reading.name] for part in parts], whole[reading.name], share)
        for reading in readings
    }
    return replace(binding, stream=Segments(state, unroll, input_axes, output_axes))


def _settled_conditions(model: OnnxFile, binding: Binding, state: Mapping[str, str]) -> dict[str, bool]:
    """Evaluate the conditions of the main graph's Ifs that only constant inputs decide, such as a sample rate."""
    program = model.program
    constants = {name: feed for name, feed in binding.constants.items() if name not in state and None not in feed.shape}
    in_the_file = {name for node in model.proto.graph.node for name in node.output}
    conditions = [node.inputs[0] for node in program.graph.nodes if node.op_type == "If"]
    settled = [
        name for name in conditions if name in in_the_file and constants.keys() >= set(program.inputs_behind(name))
    ]
    if not settled:
        return {}
    results = reference_runner_for(model, settled).run({name: feed.for_rows(1) for name, feed in constants.items()})
    return {name: bool(np.all(value)) for name, value in results.items()}


def _axes_of_time(model: OnnxFile, feeds: Mapping[str, Array]) -> tuple[dict[str, int], int]:
    """Find the longest free axis among the feeds for one row. Returns it for each input that has it, and its length."""
    declared = {info.name: info.shape for info in inputs_of(model)}
    free = [
        (name, axis, size)
        for name, values in feeds.items()
        for axis, size in enumerate(values.shape)
        if not isinstance((declared[name] or [None] * values.ndim)[axis], int)
    ]
    length = max((size for _, _, size in free), default=1)
    return {name: axis for name, axis, size in reversed(free) if size == length}, length


def _axis_to_join(parts: list[Array], whole: Array, share: float) -> int | None:
    """Find the axis along which the segments' results make up the whole one. None if the last of them is that."""
    if any(part.ndim != whole.ndim for part in parts):
        raise _CannotBeCut
    differing = [axis for axis in range(whole.ndim) if parts[0].shape[axis] != whole.shape[axis]]
    if len(differing) > 1:
        raise _CannotBeCut
    joined = np.concatenate(parts, differing[0]) if differing else parts[-1]
    if not differ_by_rounding(joined, whole, share):
        raise _CannotBeCut
    return differing[0] if differing else None
