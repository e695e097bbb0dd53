"""Turns spans of time into a label for each frame of an output, and matches their labels to its classes."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from onnxfit.data.audio import spans
from onnxfit.data.audio.decoded import source_of
from onnxfit.data.audio.frame_targets import SpanLabels
from onnxfit.data.class_names import BACKGROUND, is_background, plain_name
from onnxfit.data.lazy import Column, FileColumn, blocks
from onnxfit.errors import InvalidSpec, listed
from onnxfit.graph.interface import Label, outputs_of
from onnxfit.graph.outputs.readings import final_activation
from onnxfit.spec import Loss
from onnxfit.targets.frames import ClipProbe, Frames
from onnxfit.targets.labels import IGNORED
from onnxfit.targets.ml_classifiers import classes_by_score
from onnxfit.targets.output_and_target import squeezed
from onnxfit.targets.probing import ProbedOutput

_NOTHING = ("silence", "sil", "nonspeech", "nospeech", "none", "negative", "0", "false")
_FEWEST_FRAMES = 8
_SHORTEST_PIECE = 0.1  # in seconds
_UNLABELLED = "span"
_POSITION = re.compile(r"[0-9]{1,6}")
_INTEGERS, _FLOATS = np.dtype(np.int64), np.dtype(np.float32)


def holds_spans(column: Column) -> bool:
    source = source_of(column).column
    return isinstance(source, FileColumn) and source.kind == spans.KIND


def span_classes(stored: Column) -> list[Label]:
    """The classes that a new head needs for these spans. The first is for the time between them."""
    return [BACKGROUND, *(label or _UNLABELLED for label in _labels_in(stored) if not _marks_nothing(label))]


def _labels_in(stored: Column) -> list[str]:
    return sorted({span.label for _, block in blocks(stored) for cell in block for span in spans.unpack(cell)})


def frames_for_labels(loss: Loss, stored: Column, output: ProbedOutput, clip_probe: ClipProbe) -> Frames | None:
    """The frames of an output that has one score, or one for each class, in each. None for any other output."""
    shape, audio = output.row_shape or (), clip_probe.audio
    transform = audio.transform
    # The frames of calls that overlap could not be put in a row, and a short call gives a single one.
    is_in_pieces = transform.frame_length == transform.frame_step >= _SHORTEST_PIECE * transform.rate
    if is_in_pieces and shape[:1] == (audio.width,) and _has_frames(shape[1:], loss, stored, output):
        axis = shape.index(max(shape[1:]), 1)
        return replace(clip_probe.even_frames(axis, audio.width * shape[axis]), calls=audio.width)
    if not 1 <= len(squeezed(shape)) <= 2:
        return None
    if frames := clip_probe.frames(output):
        # A clip may have been padded for the model's sake, and whole frames of that do not count.
        seconds = clip_probe.samples / transform.rate
        begun = np.ceil(np.round((seconds - frames.first) / frames.step + 0.5, 6)).astype(np.int64)
        return replace(frames, counts=np.minimum(frames.counts, begun.clip(1)))
    if clip_probe.clips.input_axes and clip_probe.lengths_differ:  # it would have grown
        return None
    if transform.frame_length:
        return clip_probe.even_frames(shape.index(audio.width), audio.width) if audio.width in shape else None
    if _has_frames(shape, loss, stored, output):
        return clip_probe.even_frames(shape.index(max(shape)), max(shape))
    return None


def _has_frames(shape: tuple[int, ...], loss: Loss, stored: Column, output: ProbedOutput) -> bool:
    """Whether what one call of a fixed length gives has an axis of time, and not only one of classes.

    Nothing shows which of two axes that is, but there are seldom more classes than frames.
    """
    sizes = squeezed(shape)
    if len(sizes) != 1:
        return len(sizes) == 2
    model, (size,) = output.probe.model, sizes
    events = [label for label in _labels_in(stored) if not _marks_nothing(label)]
    is_named = len(loss.classes or classes_by_score(model, output.name, size) or ()) == size
    if is_named or final_activation(model.program, output.name) not in (None, "sigmoid"):
        return False
    declared = next((info.shape for info in outputs_of(model) if info.name == output.name), None)
    has_one_class = len(events) <= 1 or len(declared or ()) > 2
    return has_one_class and size > max(_FEWEST_FRAMES, len(events) + 1)


def span_labels(loss: Loss, stored: Column, output: ProbedOutput, frames: Frames) -> tuple[SpanLabels, Loss]:
    """Make the target for this output. Returns it with the loss, whose kind and classes are filled in."""
    shape = output.row_shape or ()
    times = frames.first + frames.step * np.arange((frames.calls or 1) * shape[frames.axis])
    labels = _labels_in(stored)
    of_time = (frames.axis, 0) if frames.calls else (frames.axis,)
    others = [axis for axis, size in enumerate(shape) if axis not in of_time and size > 1]
    if frames.calls:
        times = times.reshape(frames.calls, -1)

    def made(column: SpanLabels, kind: str, **choices: Any) -> tuple[SpanLabels, Loss]:
        return column, loss.model_copy(update={"kind": loss.kind or kind, "output": output.name, **choices})

    if not others:
        marks = {label: None if _marks_nothing(label, loss.classes) else 1 for label in labels}
        return made(SpanLabels(stored, times, frames.counts, marks, 0, _FLOATS, filler=0), "binary_cross_entropy")

    model, (class_axis,) = output.probe.model, others
    count = shape[class_axis]
    activation = final_activation(model.program, output.name)
    names = loss.classes or classes_by_score(model, output.name, count)
    has_sigmoids = activation == "sigmoid" or loss.kind == "binary_cross_entropy"
    if names is None or len(names) != count:
        names = _classes_of_labels(labels, count, has_sigmoids, loss)
    places = _places(labels, names, count, str(loss.target))
    background = _background(names)
    # With no class for the time between spans, that is told by all scores being low.
    if has_sigmoids or (background is None and not activation and loss.kind is None):
        axis = (times.ndim - int(class_axis < frames.axis), count)
        column = SpanLabels(stored, times, frames.counts, places, 0, _FLOATS, filler=0, class_axis=axis)
        return made(column, "binary_cross_entropy", classes=names)
    outside = IGNORED if background is None else background
    column = SpanLabels(stored, times, frames.counts, places, outside, _INTEGERS, filler=IGNORED)
    return made(column, "cross_entropy", classes=names, class_axis=1 + class_axis)


def _marks_nothing(label: str, classes: list[Label] | None = None) -> bool:
    """Whether a span with this label says that nothing is there. One with no label says the opposite."""
    if classes and label == str(classes[0]):
        return True
    return is_background(label) or plain_name(label) in _NOTHING


def _classes_of_labels(labels: list[str], count: int, has_sigmoids: bool, loss: Loss) -> list[Label] | None:
    """Name the classes by the labels in sorted order, after one for the time between spans if there is room."""
    if loss.classes:
        raise InvalidSpec(f"`classes` must name {count} classes, as the model's output has that many.")
    if all(_POSITION.fullmatch(label) and int(label) < count for label in labels):
        return None
    events = [label for label in labels if not _marks_nothing(label)]
    if events == [""] and count == 2:
        return None
    if len(events) == count and "" not in events:
        return list(events)
    if len(events) == count - 1 and "" not in events and not has_sigmoids:
        return [BACKGROUND, *events]
    raise InvalidSpec(
        f"The spans in {loss.target!r} have {len(events)} labels ({listed(events)}), but the model's output has "
        f"{count} classes and does not name them. List all {count} in `classes`, in the output's order, with "
        f"{BACKGROUND!r} for any that stands for the time between spans.",
        "unknown_class",
    )


def _places(labels: list[str], names: list[Label] | None, count: int, column: str) -> dict[str, int | None]:
    """Give each label its position among the output's classes, or None if it stands for the time between spans."""
    positions = {str(name): place for place, name in enumerate(names or range(count))}
    events = [place for name, place in positions.items() if not _marks_nothing(name)]
    places: dict[str, int | None] = {}
    for label in labels:
        if label in positions:
            places[label] = positions[label]
        elif _marks_nothing(label):
            places[label] = None
        elif not label and len(events) == 1:
            places[label] = events[0]
        else:
            raise InvalidSpec(
                f"A span in {column!r} has the label {label!r}, which is not among the model's classes, "
                f"{listed(positions)}. `classes` can name them anew.",
                "unknown_class",
            )
    return places


def _background(names: list[Label] | None) -> int | None:
    """The position of the class for the time between spans, if there is one."""
    if names is None:
        return 0
    return next((place for place, name in enumerate(names) if _marks_nothing(str(name))), None)
