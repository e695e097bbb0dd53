"""Finds out which of an output's frames belong to a clip, and when in the clip each lies, by running the model."""

import math
from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np

from onnxfit.data.audio.decoded import DecodedAudio, RealSamples, source_of
from onnxfit.data.clips import Clips
from onnxfit.data.feeds import ColumnFeed
from onnxfit.data.lazy import Array
from onnxfit.errors import InvalidSpec
from onnxfit.graph.reference_runner import ReferenceRunFailed
from onnxfit.runtime.batches import run_reference
from onnxfit.runtime.rounding import differ_by_rounding
from onnxfit.targets.frame_counts import Count, Growth, counts_by_search, next_growth
from onnxfit.targets.probing import Probe, ProbedOutput

_CHECKS = 3
_ROUNDING = 1e-5  # of an output's scale
Shapes = dict[str, tuple[int, ...]]  # of one row, by output
_SEEN: WeakKeyDictionary[Probe, dict[int, Shapes | str]] = WeakKeyDictionary()  # by length: the shapes, or a failure


@dataclass(frozen=True, eq=False)
class Frames:
    """The frames of one output."""

    axis: int  # of the output's `row_shape`
    counts: Array  # for each row of the dataset, how many stand for its clip and not for padding
    first: float  # when the middle of the first frame is, in seconds
    step: float  # the seconds from one frame to the next
    calls: int | None = None  # if a row takes several, and `axis` has the frames of each


class ClipProbe:
    """A probe of a model that takes audio. It runs the model on a clip at any length."""

    def __init__(self, probe: Probe, audio: DecodedAudio, rows: Array, clips: Clips) -> None:
        self.probe, self.audio, self.clips = probe, audio, clips
        self.samples = audio.samples[rows]
        self._own_lengths = audio.lengths[rows]

    @classmethod
    def of(cls, probe: Probe) -> "ClipProbe | None":
        """Returns None if the model takes no audio."""
        clips = []
        axes = {}
        for name, feed in probe.binding.rows.items():
            if not isinstance(feed, ColumnFeed):
                continue
            column, rows = source_of(probe.dataset.columns[feed.columns[0]])
            audio = column.audio if isinstance(column, RealSamples) else column
            if not isinstance(audio, DecodedAudio):
                continue
            clips.append((audio, rows))
            if not audio.transform.length and audio.width in feed.row_shape:
                axes[name] = feed.row_shape.index(audio.width)
        if not clips:
            return None
        audio, rows = min(clips, key=lambda each: bool(each[0].transform.length))
        return cls(probe, audio, rows, Clips(axes))

    @cached_property
    def lengths(self) -> Array:
        """How many steps the model gets of each row. A clip that is too short is padded to the least it takes."""
        shortest, width = int(self._own_lengths.min()), self.audio.width
        if not self.clips.input_axes:
            return np.full_like(self._own_lengths, width)
        if shortest == width or self._runs_on(shortest):
            return self._own_lengths
        least = bisect_left(range(width), True, shortest, key=self._runs_on)
        return np.asarray(self._own_lengths.clip(least))

    @property
    def lengths_differ(self) -> bool:
        """Whether the model is to get any row shorter than it is stored."""
        return bool((self.lengths < self.audio.width).any())

    def check_lengths(self) -> None:
        """Refuse a model that fails on some of the clips' lengths, as a U-Net may on an odd one."""
        distinct = np.unique(self.lengths).tolist()
        for length in distinct[: _CHECKS + 1]:
            self._shapes(length)

    def frames(self, output: ProbedOutput) -> Frames | None:
        """The frames of an output, or None if it has no axis that grows with the clip."""
        if not self.clips.input_axes or output.row_shape is None:
            return None
        width, shortest = self.audio.width, int(self.lengths.min())
        shorter = next(filter(self._runs_on, [min(shortest, (width + 1) // 2), shortest]), width)
        whole, part = output.row_shape, self._shape(output, shorter)
        axes = [axis for axis, size in enumerate(whole) if size != part[axis]]
        if len(axes) != 1:
            return None
        (axis,) = axes
        seconds = self.audio.transform.frame_step / self.audio.transform.rate  # of a step of the input

        def count(length: int) -> int:
            return whole[axis] if length == width else self._shape(output, length)[axis]

        growth = self._growth(count, shorter)
        if growth is None or any(growth.at(length) != count(length) for length in self._lengths_to_check()):
            step = seconds * width / whole[axis]
            return Frames(axis, counts_by_search(count, self.lengths), step / 2, step)
        step = seconds * growth.period / growth.gain
        first = step / 2
        if growth.gain == 1:  # a frame lies in the middle of the shortest clip that gives it
            first = seconds * (growth.start - (growth.frames - 1) * growth.period) / 2
        return Frames(axis, np.asarray(growth.at(self.lengths)), first, step)

    def even_frames(self, axis: int, count: int) -> Frames:
        """Spread so many frames evenly over an input of a fixed length."""
        transform = self.audio.transform
        samples_in_a_frame = self.audio.width * transform.frame_step / count
        counts = np.ceil(self.samples / samples_in_a_frame).astype(np.int64).clip(1, count)
        step = samples_in_a_frame / transform.rate
        return Frames(axis, counts, step / 2, step)

    def ignores_padding(self, output: ProbedOutput) -> bool:
        """Whether the shortest clip's frames are the same alone as with padding after it."""
        alone, padded = (self._run(length)[output.name] for length in (int(self.lengths.min()), self.audio.width))
        return differ_by_rounding(padded[tuple(map(slice, alone.shape))], alone, _ROUNDING)

    def _growth(self, count: Count, shortest: int) -> Growth | None:
        """Find two lengths in a row at which the frames grow. Short clips are the cheapest to try."""
        try:
            first = next_growth(count, shortest, self.audio.width)
            second = first and next_growth(count, first, self.audio.width)
        except InvalidSpec:  # no clip need have the length that it failed on
            return None
        if not (first and second):
            return None
        return Growth(first, count(first), second - first, count(second) - count(first))

    def _lengths_to_check(self) -> list[int]:
        distinct = np.unique(self.lengths)
        return [*distinct[np.linspace(0, len(distinct) - 1, _CHECKS + 1).astype(int)].tolist(), self.audio.width]

    def _runs_on(self, length: int) -> bool:
        shapes = self._attempt(length)
        return isinstance(shapes, dict) and all(math.prod(shape) for shape in shapes.values())

    def _shape(self, output: ProbedOutput, length: int) -> tuple[int, ...]:
        """The `row_shape` that the output has at this length."""
        shape, rank = self._shapes(length)[output.name], len(output.row_shape or ())
        return ((1,) * rank + shape)[len(shape) :]

    def _shapes(self, length: int) -> Shapes:
        shapes = self._attempt(length)
        if isinstance(shapes, str):
            unit = "frames" if self.audio.transform.frame_length else "samples"
            raise InvalidSpec(
                f"The model does not run on a clip of {length:,} {unit}. Give a `length` in `preprocess` that it "
                f"takes, and all clips are cut or padded to that. {shapes}",
                "model_fails",
            )
        return shapes

    def _attempt(self, length: int) -> Shapes | str:
        seen = _SEEN.setdefault(self.probe, {})
        if length not in seen:
            try:
                seen[length] = {name: np.shape(values)[1:] for name, values in self._run(length).items()}
            except ReferenceRunFailed as failure:
                seen[length] = str(failure)
        return seen[length]

    def _run(self, length: int) -> dict[str, Array]:
        """Run the model on the shortest clip, cut or padded to this length. Any mask or count of samples fits that."""
        probe, row = self.probe, np.array([self._own_lengths.argmin()])
        inputs = {name: feed.take(probe.dataset, row) for name, feed in probe.binding.rows.items()}
        binding = replace(probe.binding, fixed_rows=probe.binding.fixed_rows or 1)
        results = run_reference(probe.runner, binding, self.clips.cut(inputs, length), 1)
        return {reading.output: results[reading.name] for reading in probe.readings}


def real_frames(output: ProbedOutput) -> Array | None:
    """For each row of the dataset, how many frames the output has for that clip alone.

    Returns None unless the model takes audio of any length, and the output has frames.
    """
    clip_probe = ClipProbe.of(output.probe)
    frames = clip_probe.frames(output) if clip_probe else None
    return frames.counts if frames else None
