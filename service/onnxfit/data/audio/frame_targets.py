"""Columns with a target for each frame of a model's output: labels from spans of time, or the samples of a clip."""

import copy
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from onnxfit.data.audio import spans
from onnxfit.data.audio.decoded import DecodedAudio
from onnxfit.data.audio.transform import in_frames
from onnxfit.data.lazy import Array, Column
from onnxfit.data.media.prefetching import PrefetchedColumn


class FrameTargets(PrefetchedColumn):
    """A target with an axis of time. `filler` stands for whatever lies beyond a row's clip."""

    def __init__(self, dtype: np.dtype[Any], shape: tuple[int, ...], filler: float) -> None:
        super().__init__(dtype, shape)
        self.filler = filler

    @property
    @abstractmethod
    def is_padded(self) -> bool:
        """Whether any row has a filler."""

    def filled_with(self, filler: float) -> Self:
        """The same column with another filler."""
        column = copy.copy(self)
        column.filler, column._ahead = filler, {}
        return column


class SpanLabels(FrameTargets):
    """Each frame has the class of the span that its middle lies in, and else that of the `background`.

    With a `class_axis`, a row has a 0 or a 1 for each frame and class instead, so that spans may overlap.
    """

    def __init__(
        self,
        stored: Column,
        times: Array,
        counts: Array,
        classes: Mapping[str, int | None],
        background: int,
        dtype: np.dtype[Any],
        filler: float,
        class_axis: tuple[int, int] | None = None,
    ) -> None:
        """`times` are the frames' middles, in the target's shape, and `counts` each row's real frames. `classes` are by
        label, with None for one that marks nothing. `class_axis` is that axis and its size.
        """
        shape = list(times.shape)
        if class_axis:
            shape.insert(*class_axis)
        super().__init__(dtype, (len(stored), *shape), filler)
        self._stored, self._times, self._counts = stored, times, counts
        self._classes, self._background, self._class_axis = classes, background, class_axis

    @property
    def is_padded(self) -> bool:
        return bool((self._counts < self._times.size).any())

    def _make(self, row: int) -> Array:
        axis, count = self._class_axis or (-1, 1)
        by_frame = np.full((self._times.size, count), self._background, self.dtype)
        # They are in the order of their starts, so a span that lies within another is not lost.
        for span in sorted(spans.unpack(self._stored[row]), key=lambda span: (span.start, -span.end)):
            first, end = self._times.ravel().searchsorted([span.start, span.end])
            if (place := self._classes[span.label]) is None:
                continue
            if self._class_axis:
                by_frame[first:end, place] = 1
            else:
                by_frame[first:end] = place
        by_frame[self._counts[row] :] = self.filler
        return np.moveaxis(by_frame.reshape(*self._times.shape, count), -1, axis).reshape(self.shape[1:])


class TargetSamples(FrameTargets):
    """Clips in the shape of a model's output, from their first sample on.

    `counts` are the samples that count in each of the `rows` of `audio`. `frames` are the length and the step of the
    output's frames, if it has its samples in such.
    """

    def __init__(
        self,
        audio: DecodedAudio,
        rows: Array,
        counts: Array,
        width: int,
        frames: tuple[int, int] | None,
        row_shape: tuple[int, ...],
    ) -> None:
        super().__init__(np.dtype(np.float32), (len(rows), *row_shape), filler=0)
        self._audio, self._rows, self._counts, self._width, self._frames = audio, rows, counts, width, frames

    @property
    def is_padded(self) -> bool:
        return bool((self._counts < self._width).any())

    def _make(self, row: int) -> Array:
        transform, count = self._audio.transform, self._counts[row]
        samples = np.full((self._width, transform.channels), self.filler, self.dtype)
        samples[:count] = self._audio.waveform(int(self._rows[row]))[:count]
        if self._frames:
            samples = in_frames(samples, *self._frames)
        if not transform.channels_last:
            samples = samples.swapaxes(-1, -2)
        return samples.reshape(self.shape[1:])
