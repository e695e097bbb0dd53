"""Lines up a target of audio with the samples of an output, such as a denoiser's."""

import math
from dataclasses import replace

import numpy as np

from onnxfit.data.audio.decoded import DecodedAudio, source_of
from onnxfit.data.audio.frame_targets import TargetSamples
from onnxfit.data.lazy import Column
from onnxfit.targets.frames import ClipProbe
from onnxfit.targets.output_and_target import squeezed
from onnxfit.targets.probing import ProbedOutput

_MOST_CHANNELS = 8
_LEEWAY = 0.25  # an output may lack its last samples, or have a few more


def target_samples(column: Column, output: ProbedOutput, clip_probe: ClipProbe | None) -> TargetSamples | None:
    """Make the target for this output, or return None if that is no waveform at the target's rate."""
    audio, rows = source_of(column)
    assert isinstance(audio, DecodedAudio)
    shape = list(squeezed(output.row_shape or ()))
    given = clip_probe.audio if clip_probe else None
    frame_count = None
    if given and given.transform.frame_length and len(shape) > 1 and shape[0] == given.width:
        frame_count = shape.pop(0)
    if not shape or len(shape) > 2 or math.prod(shape) > _MOST_CHANNELS * max(shape):
        return None
    samples = max(shape)
    transform = replace(audio.transform, channels=math.prod(shape) // samples, channels_last=shape[-1] != samples)
    audio = DecodedAudio(audio.files, transform, audio.dtype)
    width, frames, counts = samples, None, audio.samples[rows]
    if clip_probe and given:
        ratio = transform.rate / given.transform.rate
        step = round(given.transform.frame_step * ratio)
        if frame_count:
            if samples not in (step, round((given.transform.frame_length or 0) * ratio)):
                return None
            width, frames = frame_count * step, (samples, step)
        elif abs(samples / (given.width * given.transform.frame_step * ratio) - 1) > _LEEWAY:
            return None
        counts = np.minimum(counts, np.ceil(clip_probe.samples * ratio).astype(np.int64))
        if not frame_count and (of_output := clip_probe.frames(output)):
            counts = np.minimum(counts, of_output.counts)
    return TargetSamples(audio, rows, counts.clip(max=width), width, frames, output.row_shape or ())
