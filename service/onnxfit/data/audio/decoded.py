"""Columns that decode clips on demand, and that tell a model which samples are real."""

from typing import Any, NamedTuple

import numpy as np

from onnxfit.data.audio.files import formats_in
from onnxfit.data.audio.transform import AudioTransform
from onnxfit.data.lazy import Array, Column, FileColumn, LazyColumn, RowSubset
from onnxfit.data.media.prefetching import PrefetchedColumn

MOST_BYTES_KEPT = 2**29


class DecodedAudio(PrefetchedColumn):
    """A column of audio files as arrays. Each row is padded with zeros to `width` steps, which are samples or frames.

    `samples` has each clip's real samples, and `lengths` the steps that the model is to get of it.
    """

    files: FileColumn

    def __init__(self, files: FileColumn, transform: AudioTransform, dtype: np.dtype[Any]) -> None:
        own_samples, _, self._rates = formats_in(files).T
        self.files, self.transform = files, transform
        self.samples = transform.samples_of(own_samples, self._rates)
        self._kept: dict[int, Array] = {}
        self._room = MOST_BYTES_KEPT
        super().__init__(dtype, ())
        self.feed_as(transform.steps_of(np.maximum(self.samples, transform.length or 1)))

    def feed_as(self, lengths: Array) -> None:
        """Set how many steps the model gets of each row. None may be fewer than the clip has."""
        self.lengths, self.width = lengths, int(lengths.max())
        self.shape = (len(lengths), *self.transform.shape_of(self.width))

    def waveform(self, row: int) -> Array:
        """A row's clip as [samples, channels]. The first few hundred megabytes are kept for later epochs."""
        if (kept := self._kept.get(row)) is not None:
            return kept
        waveform = self.transform.waveform(self.files[row], int(self._rates[row]), int(self.samples[row]))
        if waveform.nbytes <= self._room:  # with no lock, a race only miscounts the room by a clip
            self._room -= waveform.nbytes
            self._kept[row] = waveform
        return waveform

    def _make(self, row: int) -> Array:
        values = self.transform.laid_out(self.waveform(row))
        if self.dtype.kind == "i":
            return np.asarray((values * 2**15).round().clip(-(2**15), 2**15 - 1))
        return values


class RealSamples(LazyColumn):
    """The mask of a column of clips: 1 for a real sample, and 0 for the padding."""

    is_checked = True

    def __init__(self, audio: DecodedAudio, dtype: np.dtype[Any]) -> None:
        self.audio, self.dtype, self.shape = audio, dtype, (len(audio), audio.width)

    def take(self, rows: Array, axis: int = 0) -> Array:
        is_real = np.arange(self.shape[1]) < self.audio.samples[rows, None]
        return np.asarray(is_real, self.dtype)


class SampleCounts(LazyColumn):
    """Each clip's number of real samples. In floats it is their share of what the model gets, as SpeechBrain has it."""

    is_checked = True

    def __init__(self, audio: DecodedAudio, dtype: np.dtype[Any]) -> None:
        self.audio, self.dtype, self.shape = audio, dtype, (len(audio),)

    def take(self, rows: Array, axis: int = 0) -> Array:
        counts = self.audio.samples[rows]
        if self.dtype.kind == "f":
            counts = counts / self.audio.lengths[rows]
        return counts.astype(self.dtype)


class Source(NamedTuple):
    """A column as it was made, and which of its rows a dataset still has."""

    column: Column
    rows: Array


def source_of(column: Column) -> Source:
    """Look through any choice of rows, such as that which drops the rows with missing values."""
    if isinstance(column, RowSubset):
        inner = source_of(column.source)
        return Source(inner.column, inner.rows[column.rows])
    return Source(column, np.arange(len(column)))


def is_framed(column: Column) -> bool:
    """Whether a column's rows are the frames of clips."""
    audio = source_of(column).column
    return isinstance(audio, DecodedAudio) and bool(audio.transform.frame_length)
