"""Turns columns of audio files into the samples that a model takes."""

import re
from dataclasses import replace

from onnxfit.data.audio import spans
from onnxfit.data.audio.decoded import DecodedAudio
from onnxfit.data.audio.files import AUDIO, formats_in
from onnxfit.data.binding import column_like, columns_of
from onnxfit.data.casts import numpy_dtype
from onnxfit.data.columns import ColumnDataset
from onnxfit.data.lazy import FileColumn, LazyColumn
from onnxfit.errors import InvalidSpec, listed
from onnxfit.graph.interface import INPUTS_KEY, inputs_of, recorded
from onnxfit.planning.inputs.kinds.audio_beside import goes_beside, stated_settings, with_inputs_beside
from onnxfit.planning.inputs.kinds.audio_lengths import with_common_lengths
from onnxfit.planning.inputs.kinds.audio_settings import (
    AudioInput,
    as_transform,
    audio_input,
    fitted,
    frames_needed,
    refuse_a_glimpse,
    required_rate,
)
from onnxfit.planning.inputs.kinds.audio_targets import with_what_clips_imply
from onnxfit.planning.inputs.kinds.base import FileKind, Preparation, Prepared
from onnxfit.planning.inputs.kinds.text.choice import given_source
from onnxfit.planning.state_pairs import state_pairs
from onnxfit.schemas.descriptions import Notice, TensorInfo
from onnxfit.spec import Audio, JobSpec
from onnxfit.spec.audio import MOST_SAMPLES

_OF_SAMPLES = re.compile(r"audio|wav|signal|speech|pcm|sample|noisy|mix|^x$|^input(_values)?$", re.IGNORECASE)
_TYPES = ("float32", "float64", "float16", "int16")
_USUAL_PADDING = 0.3
_NOTABLE_CUT = 0.1  # of all the audio


class AudioKind(FileKind[Audio]):
    """Audio files are decoded, mixed and resampled for the input that they feed, a batch at a time.

    As targets, they and their spans are lined up with the model's output later, in `planning/clips/`.
    """

    name = AUDIO.kind
    default_settings = Audio(kind="audio")

    def recognise(self, job: Preparation, dataset: ColumnDataset) -> JobSpec:
        return with_what_clips_imply(job, dataset)

    def prepare(self, data: Prepared, job: Preparation) -> Prepared:
        stored = self._stored(data)
        inputs_fed = self._inputs_fed(data, list(stored))
        data = super().prepare(data, job)
        if not inputs_fed:
            return data
        decoded = {name: each for name, each in data.dataset.columns.items() if isinstance(each, DecodedAudio)}
        fed = {name: decoded[name] for name in inputs_fed}
        bound = {info.name: name for name, info in inputs_fed.items()}
        roles = replace(data.roles, given_inputs={**data.roles.given_inputs, **bound})
        warnings = [warning for name, audio in fed.items() for warning in _cut_warning(name, audio)]
        data = replace(data, roles=roles, warnings=(*data.warnings, *warnings))
        if free := {name: audio for name, audio in fed.items() if not audio.transform.length}:
            data = with_common_lengths(free, data, job)
        return with_inputs_beside(next(iter(fed.values())), data, job)

    def as_input(
        self, column: str, files: FileColumn, settings: Audio, info: TensorInfo, data: Prepared, job: Preparation
    ) -> tuple[LazyColumn, Audio]:
        if info.dtype not in _TYPES:
            detail = f"Audio gives floats or 16-bit integers, but the input {info.name!r} takes {info.dtype}."
            raise InvalidSpec(detail, "type_mismatch")
        settings = stated_settings(settings, column, info, job)
        taken = audio_input(info, job.model, is_framed=bool(settings.frame_length or settings.frame_step))
        rate = required_rate(column, files, settings)
        has_a_length = bool(settings.length)
        settings = fitted(settings, taken, info)
        if taken.samples and not settings.frame_length and state_pairs(job.spec, job.model, data.dataset):
            raise frames_needed(column, rate, taken.samples)
        if settings.length and not has_a_length:
            refuse_a_glimpse(info, settings.length / rate, files)
        if settings.padding is None and not (settings.length or settings.frame_length):
            settings = settings.model_copy(update={"padding": _usual_padding(data, job.spec)})
        audio = _decoded(column, files, settings, rate, taken, info.dtype)
        audio.has_no_row_axis = not settings.frame_length and len(info.shape or ()) == len(audio.shape) - 1
        return audio, settings

    def as_target(self, column: str, files: FileColumn, settings: Audio, job: Preparation) -> tuple[LazyColumn, Audio]:
        """A target has the rate of the model's audio input, unless it has one of its own."""
        if not settings.rate:
            given = [entry.rate for entry in job.spec.preprocess.values() if isinstance(entry, Audio) and entry.rate]
            info = _likeliest(inputs_of(job.model)) or inputs_of(job.model)[0]
            of_input = Audio(kind="audio", rate=given[0] if given else None)
            settings = settings.model_copy(update={"rate": stated_settings(of_input, column, info, job).rate})
        # Its length and its frames follow the model's output.
        settings = Audio(kind="audio", rate=settings.rate, normalize=bool(settings.normalize))
        rate = required_rate(column, files, settings)
        return _decoded(column, files, settings, rate, AudioInput(None), "float32"), settings

    def _inputs_fed(self, data: Prepared, names: list[str]) -> dict[str, TensorInfo]:
        """Clips feed an input alone, so a table's other columns need not be ignored."""
        model, given = data.roles.model, data.roles.given_inputs
        earlier = recorded(model, INPUTS_KEY)
        inputs_fed, open_inputs = {}, []
        for info in inputs_of(model):
            source = given_source(data.spec, info.name) or given.get(info.name)
            wanted = columns_of(source) if source else [*map(str, earlier.get(info.name, ())), info.name]
            named = [name for each in wanted if (name := column_like(data.dataset, each)) in names]
            if named and (source or named[0] not in data.roles.reserved):
                inputs_fed[str(named[0])] = info
            elif not source and info.dtype in _TYPES and not goes_beside(info):
                open_inputs.append(info)
        left = [name for name in names if name not in inputs_fed and name not in data.roles.reserved]
        if inputs_fed or not left or not (likeliest := _likeliest(open_inputs)):
            return inputs_fed
        if len(left) > 1:
            raise InvalidSpec(
                f"The columns {listed(left)} hold audio. Say which to predict with `target`, which feeds the model "
                "with `inputs`, or which to leave out with `ignore`.",
                "unbound_input",
            )
        return {left[0]: likeliest}


def _likeliest(inputs: list[TensorInfo]) -> TensorInfo | None:
    """The input that is for samples by its name, or else the first."""
    return max(inputs, key=lambda info: bool(_OF_SAMPLES.search(info.name)), default=None)


def _decoded(column: str, files: FileColumn, settings: Audio, rate: int, taken: AudioInput, dtype: str) -> DecodedAudio:
    audio = DecodedAudio(files, as_transform(settings, rate, taken), numpy_dtype(dtype))
    if audio.size // len(audio) > MOST_SAMPLES:
        raise InvalidSpec(
            f"At {rate} Hz, the longest row of {column!r} would have more than {MOST_SAMPLES:,} samples. Upload "
            "shorter clips, or give a `length` to cut them to.",
            "shape_mismatch",
        )
    return audio


def _usual_padding(data: Prepared, spec: JobSpec) -> float:
    """Let an automatic job pad its clips if its targets are for each frame, since that changes only the last frames.

    A recurrent layer takes about as long for many clips as for one. A score for a whole clip would count the padding.
    """
    targets = [data.dataset.columns.get(name) for target in data.roles.loss_targets for name in columns_of(target)]
    are_by_frame = all(isinstance(each, FileColumn) and each.kind in (AUDIO.kind, spans.KIND) for each in targets)
    return _USUAL_PADDING if targets and are_by_frame and spec.optimizer.learning_rate == "auto" else 0


def _cut_warning(column: str, audio: DecodedAudio) -> list[Notice]:
    transform = audio.transform
    samples, _, rates = formats_in(audio.files).T
    whole = replace(transform, length=None).samples_of(samples, rates)
    lost = 1 - audio.samples.sum() / whole.sum()
    if not transform.length or lost < _NOTABLE_CUT:
        return []
    detail = (
        f"{(whole > audio.samples).sum():,} clips of {column!r} are cut to their first "
        f"{transform.length / transform.rate:g} s, which leaves out {lost:.0%} of the audio. If the model takes a "
        "clip frame by frame, give `frame_length` and `frame_step` in `preprocess`."
    )
    return [Notice(code="clips_cut", detail=detail)]
