"""Settles how a column of clips becomes one input of a model: its rate, its channels, its length and its frames."""

import json
import re
from collections import Counter
from dataclasses import dataclass

import numpy as np

from onnxfit.data.audio.files import formats_in
from onnxfit.data.audio.transform import AudioTransform
from onnxfit.data.lazy import FileColumn
from onnxfit.errors import InvalidSpec
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.interface import INPUTS_KEY, outputs_of, recorded
from onnxfit.planning.inputs.kinds.base import recorded_preprocess
from onnxfit.schemas.descriptions import TensorInfo
from onnxfit.spec import Audio
from onnxfit.spec.audio import HIGHEST_RATE, LOWEST_RATE

RATE_NAME = re.compile(r"sr|fs|(audio[-_. ]?)?sampl(e|ing)[-_ ]?rate", re.IGNORECASE)  # of an input, or of metadata
_OF_FEATURES = re.compile(r"mel|spec|fbank|mfcc|stft|feat|freq", re.IGNORECASE)
_OF_CHANNELS = re.compile(r"c|ch|.*chan.*", re.IGNORECASE)
_OF_A_BATCH = re.compile(r"[nb]|.*batch.*", re.IGNORECASE)
_MOST_CHANNELS = 8
_WORTH_PIECES = 0.01  # of all the audio
_SHORTEST_CLIP, _MOST_CUT = 0.1, 4  # in seconds, and the times that a clip may be as long as such an input


@dataclass(frozen=True)
class AudioInput:
    """How an input of a model lays out a waveform."""

    samples: int | None  # if it fixes them
    channels: int = 1
    channels_last: bool = False
    has_free_channels: bool = False  # it takes any number of channels, and so gets one


def audio_input(info: TensorInfo, model: OnnxFile, is_framed: bool) -> AudioInput:
    """Read an input's declared shape. Refuses one that is for a spectrogram."""
    sizes = list(info.shape or [None])
    is_samples_by_channels = len(sizes) == 2 and _is_for_channels(sizes[1]) and not _OF_A_BATCH.fullmatch(str(sizes[0]))
    if len(sizes) > 1 and not is_samples_by_channels:
        del sizes[0]  # the batch
    long = [axis for axis, size in enumerate(sizes) if not _is_for_channels(size)]
    # Of two long axes, a free first one may be for the frames, or for any number of channels.
    if len(long) == 2 and not isinstance(sizes[long[0]], int) and (is_framed or not isinstance(sizes[long[1]], int)):
        del long[0]
    bands = model.configs.processor.feature_size if model.configs.processor else None
    if len(long) != 1 or (bands or 1) > 1 or _OF_FEATURES.search(info.name):
        raise InvalidSpec(
            f"The input {info.name!r}, of the shape {info.shape}, seems to take a spectrogram or other features, and "
            "not a waveform. Audio files give only samples. Compute the features as the model's makers do and upload "
            "them as arrays, or export the model with its feature extraction.",
            "needs_features",
        )
    samples = sizes[long[0]]
    fixed = [(size, axis) for axis, size in enumerate(sizes) if axis != long[0] and isinstance(size, int)]
    free = [(1, axis) for axis, size in enumerate(sizes) if axis != long[0] and not isinstance(size, int)]
    channels, axis = max(fixed + free, default=(1, 0))
    return AudioInput(
        samples if isinstance(samples, int) else None, channels, axis > long[0], bool(free) and not is_framed
    )


def _is_for_channels(size: int | str | None) -> bool:
    if isinstance(size, int):
        return size <= _MOST_CHANNELS
    return bool(_OF_CHANNELS.fullmatch(size or ""))


def with_what_the_model_states(settings: Audio, model: OnnxFile, input_name: str, column: str) -> Audio:
    """Fill in what the spec leaves open: from the model's last training, and then from its makers' files."""
    entries = recorded_preprocess(model)
    candidates = (entries.get(str(name)) for name in recorded(model, INPUTS_KEY).get(input_name, [column]))
    known = next((entry for entry in candidates if isinstance(entry, Audio)), None)
    if known is None:
        processor = model.configs.processor
        rate = processor.sampling_rate if processor else None
        known = Audio(kind="audio", rate=rate or _rate_in_metadata(model))
        known.normalize = bool(processor and processor.do_normalize)
    inherited = known.model_dump(exclude={"padding"})
    # Numbers of samples belong to their rate, and a frame's step to its length.
    if settings.rate not in (None, known.rate):
        inherited["length"] = None
    if settings.rate not in (None, known.rate) or settings.frame_length or settings.frame_step:
        inherited |= {"frame_length": None, "frame_step": None}
    return Audio(**inherited | settings.model_dump(exclude_none=True))


def _rate_in_metadata(model: OnnxFile) -> int | None:
    for key, value in model.metadata.items():
        match = re.fullmatch(r"\s*([0-9]{1,7})(\.0*)?\s*(hz)?\s*", value[:100], re.IGNORECASE)
        if RATE_NAME.fullmatch(key) and match and LOWEST_RATE <= int(match[1]) <= HIGHEST_RATE:
            return int(match[1])
    return None


def required_rate(column: str, files: FileColumn, settings: Audio) -> int:
    """Return the settings' rate, or refuse the job. The clips' own rate says nothing of the model's."""
    if settings.rate:
        return settings.rate
    formats = formats_in(files)
    rates = Counter(formats[formats[:, 0] > 0, 2].tolist()).most_common(5)
    found = ", ".join(f"{count:,} at {rate} Hz" for rate, count in rates)
    entry = json.dumps({column: {"kind": "audio", "rate": 16000}}, ensure_ascii=False)
    raise InvalidSpec(
        "The model does not state the sample rate that it was made for, and a wrong one would spoil it. Give it as "
        f'`rate`, as in "preprocess": {entry}. The clips are resampled to it, and are {found}.',
        "rate_needed",
    )


def fitted(settings: Audio, taken: AudioInput, info: TensorInfo) -> Audio:
    """Fill in the length or the frames from the input's shape, and refuse what does not fit that."""
    field = "frame_length" if settings.frame_length or settings.frame_step else "length"
    size = getattr(settings, field) or taken.samples
    if taken.samples not in (None, size):
        detail = f"`{field}` is {size}, but the input {info.name!r} has the shape {info.shape}."
        raise InvalidSpec(detail, "shape_mismatch")
    if field == "length":
        return settings.model_copy(update={"length": size})
    size = size or settings.frame_step
    assert size
    step = settings.frame_step or size
    if step > size:
        detail = f"`frame_step` is {step}, but the input {info.name!r} takes only {size} samples at a time."
        raise InvalidSpec(detail, "shape_mismatch")
    return settings.model_copy(update={"frame_length": size, "frame_step": step})


def frames_needed(column: str, rate: int, samples: int) -> InvalidSpec:
    """Word the refusal of a streaming model whose step is not stated. No file tells how its frames overlap."""
    entry = {column: {"kind": "audio", "rate": rate, "frame_length": samples, "frame_step": samples}}
    return InvalidSpec(
        f"The model has a state, and takes {samples} samples at a time. Give the `frame_step` from each frame to the "
        f'next, as in "preprocess": {json.dumps(entry, ensure_ascii=False)}. It is less if a frame begins with the end '
        "of the one before: Silero's detector takes 576 samples for each 512.",
        "frames_needed",
    )


def refuse_a_glimpse(info: TensorInfo, seconds: float, files: FileColumn) -> None:
    """Refuse an input that holds so little of a clip that it must be for one frame, or for features."""
    samples, _, rates = formats_in(files).T
    if seconds < _SHORTEST_CLIP and np.median(samples / rates) > _MOST_CUT * seconds:
        raise InvalidSpec(
            f"The input {info.name!r}, of the shape {info.shape}, would get only the first {1000 * seconds:.3g} ms of "
            "each clip. If it takes a clip frame by frame, give `frame_step` in `preprocess`. If it takes features, "
            "such as MFCCs, upload those as arrays. If that start is all that it needs, give its `length`.",
            "shape_mismatch",
        )


def piece_length(info: TensorInfo, model: OnnxFile, files: FileColumn, rate: int, gives_samples: bool) -> int | None:
    """The samples that an input takes at a time, if it is fixed and cutting the clips to it would lose much of them."""
    fixed = audio_input(info, model, is_framed=False).samples
    if not fixed or fixed < _SHORTEST_CLIP * rate:  # such short frames often overlap, which only the user knows
        return None
    rows = (info.shape or [])[0]
    has_a_fixed_batch = isinstance(rows, int) and rows not in (1, fixed)
    leaves_gaps = gives_samples and not any(fixed in (output.shape or ()) for output in outputs_of(model))
    if has_a_fixed_batch or leaves_gaps:
        return None
    samples, _, rates = formats_in(files).T
    seconds = samples / rates
    return fixed if (seconds - fixed / rate).clip(0).sum() > _WORTH_PIECES * seconds.sum() else None


def as_transform(settings: Audio, rate: int, taken: AudioInput) -> AudioTransform:
    return AudioTransform(
        rate,
        taken.channels,
        taken.channels_last,
        settings.length,
        bool(settings.normalize),
        settings.frame_length,
        taken.has_free_channels,
        settings.padding or 0,
        settings.frame_step or 1,
    )
