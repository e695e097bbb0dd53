"""Fits a job to rows that are sequences: its targets have an entry for each step, and rows may differ in length."""

from dataclasses import replace

import numpy as np

from onnxfit.data.binding import columns_of
from onnxfit.data.clips import LENGTHS, Clips, LengthFeed
from onnxfit.data.columns import ColumnDataset
from onnxfit.data.lazy import Array, row_number
from onnxfit.data.sequences import MarkedPaddingFeed, lengths_in
from onnxfit.data.streams import Steps
from onnxfit.errors import InvalidSpec, listed
from onnxfit.graph.ir import Program
from onnxfit.graph.reference_runner import ReferenceRunFailed
from onnxfit.losses import loss_class
from onnxfit.planning.examples import Examples
from onnxfit.runtime.batches import run_reference
from onnxfit.targets.labels import IGNORED
from onnxfit.targets.output_and_target import squeezed
from onnxfit.targets.probing import ProbedOutput
from onnxfit.targets.terms import LossTerm

_LONG_IN_A_BATCH, _MOST_WASTE = 0.95, 1.5


def with_targets_by_step(examples: Examples) -> Examples:
    """Mark the terms whose entries are steps of time, so that these are not taken for classes."""
    stream = examples.binding.stream
    if isinstance(stream, Steps) and stream.keeps_only_the_last:
        return examples
    shapes = [squeezed(examples.dataset.row_shape(names)) for names in examples.binding.columns().values()]
    steps = {shape[0] for shape in shapes if shape}
    terms = [
        replace(term, on_frames=True) if isinstance(stream, Steps) or steps & set(term.row_shape or ()) else term
        for term in examples.terms
    ]
    return replace(examples, terms=terms)


def with_own_lengths(examples: Examples, outputs: list[ProbedOutput], is_causal: bool) -> Examples:
    """Keep the padding of sequences out of the model, the losses and the scores.

    If the model `is_causal`, what follows a step cannot change it, and rows of all lengths share a call.
    """
    dataset, binding = examples.dataset, examples.binding
    padded = {name: names for name, names in binding.columns().items() if _lengths(dataset, names) is not None}
    columns = [column for names in padded.values() for column in names]
    terms = [_without_padding(term, dataset, columns) for term in examples.terms]
    if (lengths := _lengths(dataset, columns)) is None:
        return replace(examples, terms=terms)
    if (binding.fixed_rows or 1) > 1 or any(term.row_shape is None for term in terms):
        raise InvalidSpec(f"The rows of {listed(columns)} differ in length, but the model needs whole batches.")

    width = dataset.row_shape(columns[:1])[0]
    if isinstance(steps := binding.stream, Steps):
        clips = Clips({name: chunk.axis if chunk else 0 for name, chunk in steps.stepped.items()})
    else:
        first = examples.batch(examples.take(examples.rows[:1])).inputs
        clips = Clips({name: first[name].shape[1:].index(width) for name in padded})
    frames = _frames(outputs, terms, clips, int(lengths.min()))
    clips = replace(clips, frames=frames, ignores_padding=is_causal and len(frames) == len(terms))
    binding = replace(binding, rows={**binding.rows, LENGTHS: LengthFeed(lengths)}, clips=clips, mask=None)
    return replace(examples, binding=binding, terms=terms, padding=None)


def at_full_length(examples: Examples, program: Program) -> Examples:
    """Run rows with their padding where that changes no result, and a batch's longest row is near the longest of all.

    Every step then has one shape, and can be compiled. That saves a small model far more than the cut would.
    """
    binding = examples.binding
    if not (binding.clips and binding.clips.ignores_padding):
        return examples
    if any(node.op_type == "BatchNormalization" for node in program.graph.walk()):  # it would count the padding
        return examples
    lengths = binding.rows[LENGTHS].take(examples.dataset, examples.rows)
    if lengths.max() > _MOST_WASTE * np.quantile(lengths, _LONG_IN_A_BATCH):
        return examples
    rows = {name: feed for name, feed in binding.rows.items() if name != LENGTHS}
    return replace(examples, binding=replace(binding, rows=rows, clips=None))


def _lengths(dataset: ColumnDataset, names: list[str]) -> Array | None:
    """The steps in each row of those of these columns that are padded, which must agree. None if none is."""
    found = {name: lengths for name in names if (lengths := lengths_in(dataset.columns[name])) is not None}
    if not found:
        return None
    (first, expected), *others = found.items()
    for name, lengths in others:
        if (differ := lengths != expected).any():
            row = int(differ.argmax())
            raise InvalidSpec(
                f"In row {row_number(dataset.columns[name], row)}, {first!r} has {expected[row]} steps and {name!r} "
                f"has {lengths[row]}.",
                "shape_mismatch",
            )
    return expected


def _without_padding(term: LossTerm, dataset: ColumnDataset, inputs: list[str]) -> LossTerm:
    """Have a term leave out the padding of its target, if that has any."""
    names = columns_of(term.spec.target)
    if not term.target or (lengths := _lengths(dataset, names)) is None:
        return term
    width = dataset.row_shape(names[:1])[0]
    _lengths(dataset, [*(name for name in inputs if dataset.row_shape([name])[0] == width), *names])
    are_labels = term.target.take(dataset, np.arange(1)).dtype.kind != "f"
    if not are_labels and (term.soft_labels or not loss_class(term).can_skip_nan):
        raise InvalidSpec(
            f"The rows of {listed(names)} differ in length, and `{term.spec.kind}` cannot leave out their padding. "
            "Give a label for each step, or choose another loss."
        )
    target = MarkedPaddingFeed(term.target, lengths, width, IGNORED if are_labels else np.nan)
    return replace(term, target=target, on_frames=True, skips_nan=not are_labels)


def _frames(
    outputs: list[ProbedOutput], terms: list[LossTerm], clips: Clips, shortest: int
) -> dict[str, tuple[int, int]]:
    """Find the axis of each term's output that grows with a row, and its size, as `Clips.frames` has them."""
    probe = outputs[0].probe
    inputs = {name: feed.take(probe.dataset, np.arange(1)) for name, feed in probe.binding.rows.items()}
    binding = replace(probe.binding, fixed_rows=1)
    try:
        whole, part = (run_reference(probe.runner, binding, each, 1) for each in (inputs, clips.cut(inputs, shortest)))
    except ReferenceRunFailed as failure:
        raise InvalidSpec(f"The model does not run on the shortest row: {failure}", "model_fails") from None
    frames = {}
    for term in terms:
        name = next(output.reading.name for output in outputs if output.name == term.reading.output)
        for axis in range(-whole[name].ndim, 0):
            if whole[name].shape[axis] != part[name].shape[axis]:
                frames[term.reading.name] = (axis, whole[name].shape[axis])
    return frames
