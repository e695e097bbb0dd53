"""The two steps that audio adds to wiring a job: before its losses are fitted to their targets, and after."""

from dataclasses import replace

import numpy as np

from onnxfit.data.audio.decoded import DecodedAudio, source_of
from onnxfit.data.audio.frame_targets import FrameTargets
from onnxfit.data.clips import LENGTHS, LengthFeed
from onnxfit.data.columns import ColumnDataset
from onnxfit.data.lazy import Array, Column
from onnxfit.data.streams import Steps
from onnxfit.errors import InvalidSpec, listed
from onnxfit.losses import loss_class
from onnxfit.planning.clips.span_labels import frames_for_labels, holds_spans, span_labels
from onnxfit.planning.clips.target_samples import target_samples
from onnxfit.planning.examples import Examples
from onnxfit.spec import Loss
from onnxfit.targets.frames import ClipProbe
from onnxfit.targets.probing import ProbedOutput
from onnxfit.targets.terms import LossTerm


def with_frame_targets(
    dataset: ColumnDataset, losses: list[Loss], outputs: list[ProbedOutput]
) -> tuple[ColumnDataset, list[Loss]]:
    """Line up each target of spans or of audio with an output. Its loss gets that output, and a kind if it has none."""
    columns, filled = dict(dataset.columns), []
    for loss in losses:
        name = loss.target
        if isinstance(name, str) and _has_times(dataset.columns[name]):
            candidates = [output for output in outputs if loss.output in (None, output.name)]
            earlier = columns[name]
            columns[name], loss = _lined_up(loss, dataset.columns[name], candidates)
            if isinstance(earlier, FrameTargets) and earlier.shape != columns[name].shape:
                raise InvalidSpec(f"The losses on {name!r} need outputs of one shape.", "shape_mismatch")
        filled.append(loss)
    return replace(dataset, columns=columns), filled


def _has_times(column: Column) -> bool:
    return holds_spans(column) or isinstance(source_of(column).column, DecodedAudio)


def _lined_up(loss: Loss, column: Column, outputs: list[ProbedOutput]) -> tuple[FrameTargets, Loss]:
    """Make the target for the first of these outputs that it suits."""
    source = source_of(column).column
    clip_probe = ClipProbe.of(outputs[0].probe) if outputs else None
    for output in outputs:
        if isinstance(source, DecodedAudio):
            if samples := target_samples(column, output, clip_probe):
                return samples, loss.model_copy(update={"kind": loss.kind or "mse", "output": output.name})
        elif clip_probe and (frames := frames_for_labels(loss, column, output, clip_probe)):
            return span_labels(loss, column, output, frames)
    shapes = ", ".join(f"{output.name!r} has rows of shape {list(output.row_shape or ())}" for output in outputs[:5])
    needed = "spans, so it needs an output with scores for each frame"
    advice = " To score each span as a clip, give the table an `offset` and a `duration` instead of its start and end."
    if isinstance(source, DecodedAudio):
        needed = (
            f"audio, so it needs an output with a sample for each of its own, at a `rate` of {source.transform.rate}"
        )
        advice = ""
    raise InvalidSpec(
        f"The target {loss.target!r} holds {needed}. But {shapes or 'the model has none'}. If the model takes a clip "
        f"frame by frame, give `frame_length` and `frame_step` in `preprocess`.{advice}",
        "shape_mismatch",
    )


def without_padding(examples: Examples, outputs: list[ProbedOutput], has_state: bool) -> Examples:
    """Keep the padding of clips out of the model, the losses and the scores.

    `has_state` says that the model goes along a row with a state.
    """
    examples = _with_padding_marked(examples)
    clip_probe = ClipProbe.of(outputs[0].probe) if outputs else None
    if clip_probe is None:
        return examples
    # A mask of samples is none of tokens, for which batches would be cut in another way.
    binding = replace(examples.binding, mask=None)
    if clip_probe.lengths_differ:
        _check_rows_can_run_apart(examples)
        clip_probe.check_lengths()
        frames = {}
        # A graph that takes one frame in each call cannot look ahead. One that takes them all has to show that.
        is_stepped = isinstance(binding.stream, Steps)
        ignores_padding = is_stepped or (has_state and bool(clip_probe.audio.transform.frame_length))
        for term in examples.terms:
            output = next(each for each in outputs if each.name == term.reading.output)
            if output.row_shape and (own := clip_probe.frames(output)):
                frames[term.reading.name] = (own.axis - len(output.row_shape), output.row_shape[own.axis])
            ignores_padding = ignores_padding and term.reading.name in frames
            ignores_padding = ignores_padding and (is_stepped or clip_probe.ignores_padding(output))
        shared = _training_lengths(clip_probe.lengths, clip_probe.audio.transform.padding)
        clips = replace(clip_probe.clips, frames=frames, ignores_padding=ignores_padding, training_lengths=shared)
        binding = replace(binding, rows={**binding.rows, LENGTHS: LengthFeed(clip_probe.lengths)}, clips=clips)
    return replace(examples, binding=binding, padding=None)


def _training_lengths(lengths: Array, padding: float) -> tuple[int, ...]:
    """Pick so few of the clips' lengths that each clip reaches one with this share of padding.

    They do not depend on the batches, so neither does what the model gets of a clip.
    """
    picked: list[int] = []
    for length in np.unique(lengths)[::-1].tolist() if padding else ():
        if not picked or length * (1 + padding) < picked[-1]:
            picked.append(length)
    return tuple(reversed(picked))


def _with_padding_marked(examples: Examples) -> Examples:
    """Put NaN in the padding of targets that are floats. Until now they had zeros, to pass the checks on targets."""
    columns = dict(examples.dataset.columns)
    terms = []
    for term in examples.terms:
        name = term.spec.target
        if isinstance(name, str) and isinstance(column := columns[name], FrameTargets):
            term = replace(term, on_frames=True, skips_nan=column.dtype.kind == "f" and column.is_padded)
            if term.skips_nan:
                _check_it_can_skip(term)
                columns[name] = column.filled_with(np.nan)
        terms.append(term)
    if not any(term.on_frames for term in terms):
        return examples
    return replace(examples, dataset=replace(examples.dataset, columns=columns), terms=terms)


def _check_it_can_skip(term: LossTerm) -> None:
    if not loss_class(term).can_skip_nan or term.soft_labels:
        raise InvalidSpec(
            f"The clips are padded, and the loss `{term.spec.kind}` cannot leave the padding out. Choose another, or "
            "upload clips that all have the model's length."
        )


def _check_rows_can_run_apart(examples: Examples) -> None:
    size = examples.binding.fixed_rows or 1
    if size > 1:
        cause = f"the model takes exactly {size} rows at a time"
    elif whole := [term.name for term in examples.terms if term.row_shape is None or term.views]:
        cause = f"the loss {listed(whole)} needs a whole batch at once"
    else:
        return
    raise InvalidSpec(
        f"The clips differ in length, but {cause}. Give a `length` in `preprocess` to cut and pad them to.",
        "shape_mismatch",
    )
