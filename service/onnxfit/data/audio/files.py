"""Checks and decodes one audio file. A column stores each file as it came, behind a prefix with its format."""

import io
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, Self

import numpy as np

from onnxfit.data.lazy import Array, FileColumn
from onnxfit.data.media.medium import Medium
from onnxfit.errors import InvalidDataset
from onnxfit.spec.audio import HIGHEST_RATE, LOWEST_RATE, MOST_SAMPLES

# It includes formats that cannot be read, so that such files are refused and not silently left out.
_SUFFIX = re.compile(r"\.(wave?|flac|og[ga]|opus|mp3|aif[fc]?|w64|rf64|caf|sph|au|m4a|aac|wma|amr)\Z", re.IGNORECASE)
_SIGNATURE = re.compile(rb"(RIF[FX]|RF64)....WAVE|fLaC[\0\x80]|OggS\0|ID3[\2-\4]\0|FORM....AIF[FC]", re.DOTALL)
_LAYOUTS = (
    "Give each class a folder, such as `yes/1.wav`, or add a table with a column of file names and the targets. For "
    "spans of time, add a table with `start` and `end`. For a denoiser, use the folders `noisy` and `clean`."
)
AUDIO = Medium("audio", "clip", _SUFFIX, _SIGNATURE, _LAYOUTS)

# libsndfile knows many more, which are seldom used and so less tested.
_FORMATS = ("WAV", "WAVEX", "RF64", "W64", "FLAC", "OGG", "MP3", "AIFF", "CAF", "NIST", "AU")
_PREFIX_BYTES = 12
_SAMPLES_AT_ONCE = 2**20
_LOUDEST = 64  # a file of floats may pass 1 a little. One that passes this holds whole numbers of an unknown depth.


class ClipFormat(NamedTuple):
    """What a clip decodes to."""

    samples: int  # in each channel
    channels: int
    rate: int

    @classmethod
    def of(cls, files: FileColumn, row: int) -> Self:
        """The format of one stored clip."""
        return cls(*formats_in(files, np.array([row]))[0].tolist())

    @property
    def seconds(self) -> float:
        return self.samples / self.rate

    def as_prefix(self) -> bytes:
        return np.array(self, "<i4").tobytes()

    def __str__(self) -> str:
        channels = {1: "mono", 2: "stereo"}.get(self.channels, f"{self.channels} channels")
        return f"{self.seconds:,.2f} s, {self.rate:,} Hz, {channels}"


def formats_in(files: FileColumn, rows: Array | None = None) -> Array:
    """The fields of each row's `ClipFormat`, as [rows, 3], with no decoding. A missing clip has no samples."""
    if rows is None:
        rows = np.arange(len(files))
    starts = files.offsets[rows]
    is_there = files.offsets[rows + 1] > starts
    formats = np.tile(np.array([0, 1, 1], np.int64), (len(rows), 1))
    formats[is_there] = files.content[starts[is_there, None] + np.arange(_PREFIX_BYTES)].view("<i4")
    return formats


def checked_format(name: str, content: bytes) -> ClipFormat:
    """Return a clip's format. It decodes the whole file, so that none fails during training."""
    with _refusing_bad_clip(name), _opened(content) as sound:
        samples = 0
        # A header may claim any length, so what counts is what decodes.
        for block in _blocks(sound):
            samples += len(block)
            if samples * sound.channels > MOST_SAMPLES:
                raise ValueError(f"it has more than {MOST_SAMPLES:,} samples. Cut it into shorter clips")
            if not np.abs(block).max() <= _LOUDEST:
                raise ValueError("it holds floats that are far outside -1 to 1, or are not numbers")
        if not samples:
            raise ValueError("it has no samples")
        return ClipFormat(samples, sound.channels, sound.samplerate)


def decoded(stored: bytes) -> Array:
    """Decode a stored clip to floats of [samples, channels], at its own rate."""
    with _opened(stored[_PREFIX_BYTES:]) as sound:
        return np.concatenate(list(_blocks(sound)))


class Recording:
    """An open audio file, of which only the stretches that are cut out are decoded."""

    def __init__(self, name: str, sound: Any) -> None:
        self._name, self._sound = name, sound
        self.rate: int = sound.samplerate
        self.seconds: float = sound.frames / sound.samplerate

    def cut(self, start: float, end: float) -> bytes:
        """Make a file of the samples between two times. It is AU, since a WAV file of floats has the time of day."""
        import soundfile

        sound, buffer = self._sound, io.BytesIO()
        first, last = (min(round(time * self.rate), sound.frames) for time in (start, end))
        with _refusing_bad_clip(self._name):
            if (last - first) * sound.channels > MOST_SAMPLES:
                raise ValueError(f"a segment of it has more than {MOST_SAMPLES:,} samples")
            # An MP3 frame leans on those before it, so decoding starts a little early.
            lead = min(first, self.rate) if sound.format == "MP3" else 0
            sound.seek(first - lead)
            dtype, subtype = ("int16", "PCM_16") if sound.subtype == "PCM_16" else ("float32", "FLOAT")
            soundfile.write(buffer, sound.read(lead + last - first, dtype)[lead:], self.rate, subtype, format="AU")
        return buffer.getvalue()


@contextmanager
def open_recording(name: str, content: bytes) -> Iterator[Recording]:
    """Open a file to cut segments out of it, or refuse it by its name."""
    with ExitStack() as stack:
        with _refusing_bad_clip(name):
            sound = stack.enter_context(_opened(content))
        yield Recording(name, sound)


@contextmanager
def _opened(content: bytes) -> Iterator[Any]:
    import soundfile  # which only audio waits for

    with soundfile.SoundFile(_Content(content)) as sound:
        if sound.format not in _FORMATS:
            raise ValueError(f"its format is {sound.format}")
        if not LOWEST_RATE <= sound.samplerate <= HIGHEST_RATE:
            raise ValueError(f"its rate is {sound.samplerate:,} Hz, and not from {LOWEST_RATE} to {HIGHEST_RATE:,}")
        yield sound


class _Content(io.BytesIO):
    """A file's bytes. A damaged header can send libsndfile to a place before their start, which must not raise in C."""

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        try:
            return super().seek(offset, whence)
        except (ValueError, OverflowError):
            return self.tell()


def _blocks(sound: Any) -> Iterator[Array]:
    while len(block := sound.read(_SAMPLES_AT_ONCE // sound.channels, "float32", always_2d=True)):
        yield block


@contextmanager
def _refusing_bad_clip(name: str) -> Iterator[None]:
    """Turn whatever goes wrong in decoding a clip into a refusal that names it."""
    import soundfile

    try:
        yield
    except soundfile.LibsndfileError as error:
        cause = error.error_string.removeprefix("Error :").strip(" .")
        detail = f"The clip {name!r} is broken, or is not WAV, FLAC, Ogg, MP3 or AIFF ({cause})."
    except ValueError as error:
        detail = f"The clip {name!r} cannot be used: {error}."
    else:
        return
    raise InvalidDataset(detail, "bad_clip")
