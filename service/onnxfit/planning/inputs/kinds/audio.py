"""Turns columns of audio files into the samples that a model takes, and feeds the inputs that go with them."""

import re
from dataclasses import replace

import numpy as np

from onnxfit.data.audio import spans
from onnxfit.data.audio.decoded import DecodedAudio, RealSamples, SampleCounts
from onnxfit.data.audio.files import AUDIO, formats_in
from onnxfit.data.audio.pairs import CLEAN_WORDS
from onnxfit.data.binding import Source, column_like, columns_of
from onnxfit.data.casts import numpy_dtype
from onnxfit.data.columns import ColumnDataset
from onnxfit.data.lazy import Array, Column, FileColumn, LazyColumn
from onnxfit.errors import InvalidSpec, listed
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.interface import INPUTS_KEY, inputs_of, outputs_of, recorded
from onnxfit.planning.inputs.kinds.audio_lengths import length_multiple
from onnxfit.planning.inputs.kinds.audio_settings import (
    RATE_NAME,
    AudioInput,
    as_transform,
    audio_input,
    fitted,
    frames_needed,
    piece_length,
    refuse_a_glimpse,
    required_rate,
    with_what_the_model_states,
)
from onnxfit.planning.inputs.kinds.base import FileKind, Preparation, Prepared, recorded_preprocess
from onnxfit.planning.inputs.kinds.text.choice import given_source
from onnxfit.planning.inputs.roles import TARGET_NAMES
from onnxfit.planning.state_pairs import state_pairs
from onnxfit.schemas.descriptions import Notice, TensorInfo
from onnxfit.spec import Audio, Constant, JobSpec
from onnxfit.spec.audio import HIGHEST_RATE, LOWEST_RATE, MOST_SAMPLES
from onnxfit.transformer_names import is_mask

_OF_SAMPLES = re.compile(r"audio|wav|signal|speech|pcm|sample|noisy|mix|^x$|^input(_values)?$", re.IGNORECASE)
_OF_LENGTHS = re.compile(r"(.*[-_.])?(len|length|num_samples)s?", re.IGNORECASE)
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
        """Let an entry called `audio` stand for all columns of clips, and find a target of spans or of clean clips."""
        spec, clips = job.spec, _files_of(dataset, self.name)
        if not clips:
            return spec
        if isinstance(spec.preprocess.get(self.name), Audio) and not column_like(dataset, self.name):
            entries = {"*" if name == self.name else name: entry for name, entry in spec.preprocess.items()}
            spec = spec.model_copy(update={"preprocess": entries})
        stated = [*spec.preprocess.values(), *recorded_preprocess(job.model).values()]
        is_framed = any(isinstance(each, Audio) and (each.frame_length or each.frame_step) for each in stated)
        if is_framed and spec.state is None and not state_pairs(spec, job.model, dataset):
            spec = spec.model_copy(update={"state": {}})  # a row is a sequence all the same
        is_open = not spec.target and all(not loss.target and loss.kind != "ctc" for loss in spec.losses)
        if is_open and (target := _implied_target(spec, job.model, dataset, is_framed)):
            spec = spec.model_copy(update={"target": target})
        return spec if is_framed else self._in_pieces(replace(job, spec=spec), dataset)

    def _in_pieces(self, job: Preparation, dataset: ColumnDataset) -> JobSpec:
        """Take long clips through a model of a fixed length piece by piece, if every moment of them has a target."""
        spec, inputs = job.spec, inputs_of(job.model)
        named = [name for loss in spec.losses for name in columns_of(loss.target or spec.target)]
        targets = {column_like(dataset, name) for name in named}
        clips = _files_of(dataset, self.name)
        fed = [name for name in clips if name not in targets and name not in spec.ignore]
        have_times = bool(targets) and targets <= {*clips, *_files_of(dataset, spans.KIND)}
        if not have_times or len(fed) != 1 or len(inputs) != 1 or spec.state is not None:
            return spec
        (column,), (info,) = fed, inputs
        given = spec.preprocess.get(column) or spec.preprocess.get("*") or self.default_settings
        if not isinstance(given, Audio) or given.length:
            return spec
        files, rate = dataset.columns[column], self._stated(given, column, info, job).rate
        assert isinstance(files, FileColumn)
        step = rate and piece_length(info, job.model, files, rate, gives_samples=bool(targets.intersection(clips)))
        if not step:
            return spec
        preprocess = {**spec.preprocess, column: given.model_copy(update={"frame_step": step})}
        return spec.model_copy(update={"preprocess": preprocess, "state": {}})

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
            data = _with_common_lengths(free, data, job)
        return _with_inputs_beside(next(iter(fed.values())), data, job)

    def as_input(
        self, column: str, files: FileColumn, settings: Audio, info: TensorInfo, data: Prepared, job: Preparation
    ) -> tuple[LazyColumn, Audio]:
        if info.dtype not in _TYPES:
            detail = f"Audio gives floats or 16-bit integers, but the input {info.name!r} takes {info.dtype}."
            raise InvalidSpec(detail, "type_mismatch")
        settings = self._stated(settings, column, info, job)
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
            settings = settings.model_copy(update={"rate": self._stated(of_input, column, info, job).rate})
        # Its length and its frames follow the model's output.
        settings = Audio(kind="audio", rate=settings.rate, normalize=bool(settings.normalize))
        rate = required_rate(column, files, settings)
        return _decoded(column, files, settings, rate, AudioInput(None), "float32"), settings

    def _stated(self, settings: Audio, column: str, info: TensorInfo, job: Preparation) -> Audio:
        """Add what the spec's `inputs` and the model itself say."""
        constants = (given_source(job.spec, each.name) for each in inputs_of(job.model) if _is_for_the_rate(each))
        for value in (each.value for each in constants if isinstance(each, Constant)):
            if settings.rate is None and isinstance(value, int) and LOWEST_RATE <= value <= HIGHEST_RATE:
                settings = settings.model_copy(update={"rate": value})
        return with_what_the_model_states(settings, job.model, info.name, column)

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
            elif not source and info.dtype in _TYPES and not _goes_beside(info):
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


def _files_of(dataset: ColumnDataset, kind: str) -> list[str]:
    return [name for name, each in dataset.columns.items() if isinstance(each, FileColumn) and each.kind == kind]


def _implied_target(spec: JobSpec, model: OnnxFile, dataset: ColumnDataset, is_framed: bool) -> str | None:
    """Find the column of spans or of clean clips, unless the model is to learn a label of each whole clip."""
    has_labels = any(column_like(dataset, name) for name in TARGET_NAMES)
    clips = _files_of(dataset, AUDIO.kind)
    if has_labels and not is_framed and all(map(_is_one_vector, outputs_of(model))):
        return None
    clean = [name for name in clips if set(re.findall("[a-z]+", name.lower())).intersection(CLEAN_WORDS)]
    found = _files_of(dataset, spans.KIND) or (clean if len(clips) > 1 else [])
    found = [name for name in found if name not in spec.ignore]
    return found[0] if len(found) == 1 else None


def _is_one_vector(output: TensorInfo) -> bool:
    """Whether an output's declared shape is that of a whole clip's scores."""
    sizes = [size for size in (output.shape or [None, None])[1:] if size != 1]
    return len(output.shape or ()) == 2 and all(isinstance(size, int) for size in sizes)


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


def _with_common_lengths(columns: dict[str, DecodedAudio], data: Prepared, job: Preparation) -> Prepared:
    """Pad the clips that share a row to the longest of them, and on to a length that the model takes."""
    name, first = next(iter(columns.items()))
    lengths = np.max([audio.lengths for audio in columns.values()], axis=0)

    def fed_as(lengths: Array) -> Prepared:
        for audio in columns.values():
            audio.feed_as(lengths)
        return _with_inputs_beside(first, data, job)

    settings = data.preprocess[name]
    assert isinstance(settings, Audio)
    if settings.frame_length:
        return fed_as(lengths)
    multiple = settings.multiple
    if state_pairs(job.spec, job.model, data.dataset):  # it cannot be tried before its state is bound
        multiple = multiple or 1
    if multiple is None:
        row = int(lengths.argsort()[len(lengths) // 2])
        multiple = length_multiple(job.model, lambda each: fed_as(np.full_like(lengths, each)), row, int(lengths[row]))
    filled = {column: data.preprocess[column].model_copy(update={"multiple": multiple}) for column in columns}
    return replace(fed_as(lengths + -lengths % multiple), preprocess={**data.preprocess, **filled})


def _usual_padding(data: Prepared, spec: JobSpec) -> float:
    """Let an automatic job pad its clips if its targets are for each frame, since that changes only the last frames.

    A recurrent layer takes about as long for many clips as for one. A score for a whole clip would count the padding.
    """
    targets = [data.dataset.columns.get(name) for target in data.roles.loss_targets for name in columns_of(target)]
    are_by_frame = all(isinstance(each, FileColumn) and each.kind in (AUDIO.kind, spans.KIND) for each in targets)
    return _USUAL_PADDING if targets and are_by_frame and spec.optimizer.learning_rate == "auto" else 0


def _is_for_the_rate(info: TensorInfo) -> bool:
    return bool(RATE_NAME.fullmatch(info.name))


def _goes_beside(info: TensorInfo) -> bool:
    return _is_for_the_rate(info) or is_mask(info.name) or bool(_OF_LENGTHS.fullmatch(info.name))


def _with_inputs_beside(audio: DecodedAudio, data: Prepared, job: Preparation) -> Prepared:
    """Feed the inputs for the rate, the mask and the lengths."""
    columns: dict[str, Column] = {}
    sources: dict[str, Source] = {}
    rate = audio.transform.rate
    for info in filter(_goes_beside, inputs_of(job.model)):
        given = given_source(job.spec, info.name)
        if _is_for_the_rate(info):
            if isinstance(given, Constant) and given.value not in (rate, [rate]):
                raise InvalidSpec(f"`inputs` gives {info.name!r} the value {given.value}, but the `rate` is {rate}.")
            sources[info.name] = given or Constant(value=rate)
        elif given in (None, info.name) and not audio.transform.frame_length:
            kind = RealSamples if is_mask(info.name) else SampleCounts
            columns[info.name], sources[info.name] = kind(audio, numpy_dtype(info.dtype)), info.name
    roles = replace(data.roles, given_inputs={**data.roles.given_inputs, **sources})
    return replace(data, dataset=ColumnDataset(data.dataset.columns | columns), roles=roles)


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
