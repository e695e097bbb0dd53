"""Turns a stored clip into the samples that a model takes."""

from dataclasses import dataclass

import numpy as np

from onnxfit.data.audio.files import decoded
from onnxfit.data.lazy import Array

_EPSILON = 1e-7  # as in transformers' feature extractors


@dataclass(frozen=True)
class AudioTransform:
    """Mixes, resamples, cuts, normalises and frames a clip, in that order. `spec.Audio` describes the fields."""

    rate: int
    channels: int = 1
    channels_last: bool = False
    length: int | None = None
    normalize: bool = False
    frame_length: int | None = None
    has_channel_axis: bool = False  # even for a single channel
    padding: float = 0  # it is added to a batch, and only in training
    frame_step: int = 1  # without frames, a step along a row is one sample

    def samples_of(self, samples: Array, rates: Array) -> Array:
        """How many samples clips of these lengths and rates have, once they are resampled and cut."""
        rounded = (2 * samples * self.rate + rates) // (2 * rates)
        return np.asarray(rounded.clip(1, self.length))

    def steps_of(self, samples: Array) -> Array:
        """How many frames so many samples make, or without frames, that number itself."""
        return -(-samples // self.frame_step)

    def shape_of(self, steps: int) -> tuple[int, ...]:
        """The shape of a row of so many steps."""
        samples = self.frame_length or steps
        piece: tuple[int, ...] = (samples,)
        if self.channels > 1 or self.has_channel_axis:
            piece = (samples, self.channels) if self.channels_last else (self.channels, samples)
        return (steps, *piece) if self.frame_length else piece

    def waveform(self, stored: bytes, own_rate: int, samples: int) -> Array:
        """Decode a clip to [samples, channels]. `samples` comes from `samples_of`."""
        sound = decoded(stored)
        if sound.shape[1] != self.channels:
            sound = sound.mean(axis=1, keepdims=True)
        if own_rate != self.rate:
            import soxr  # which only audio waits for

            if self.length:  # a second more than is kept, for the filter to look ahead
                sound = sound[: (self.length // self.rate + 2) * own_rate]
            sound = soxr.resample(sound, own_rate, self.rate)
        sound = sound[:samples].clip(-1, 1)
        sound = np.pad(sound, [(0, samples - len(sound)), (0, 0)])
        if self.normalize:
            sound = (sound - sound.mean()) / np.sqrt(sound.var() + np.float32(_EPSILON))
        return np.broadcast_to(sound, (samples, self.channels))

    def laid_out(self, waveform: Array) -> Array:
        """Give a waveform the form of `shape_of`, for its own number of steps."""
        if self.frame_length:
            waveform = in_frames(waveform, self.frame_length, self.frame_step)
        if self.channels == 1 and not self.has_channel_axis:
            return waveform[..., 0]
        return waveform if self.channels_last else waveform.swapaxes(-1, -2)


def in_frames(waveform: Array, length: int, step: int) -> Array:
    """View [samples, channels] as [frames, length, channels]. Each frame ends with its step, and zeros fill in."""
    padded = np.pad(waveform, [(length - step, -len(waveform) % step), (0, 0)])
    return np.lib.stride_tricks.sliding_window_view(padded, length, axis=0)[::step].swapaxes(1, 2)
