"""Fills in what a dataset of clips implies for a job: its target, and whether its rows are sequences of frames."""

import re
from dataclasses import replace

from onnxfit.data.audio import spans
from onnxfit.data.audio.files import AUDIO
from onnxfit.data.audio.pairs import CLEAN_WORDS
from onnxfit.data.binding import column_like, columns_of
from onnxfit.data.columns import ColumnDataset
from onnxfit.data.lazy import FileColumn
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.interface import inputs_of, outputs_of
from onnxfit.planning.inputs.kinds.audio_beside import stated_settings
from onnxfit.planning.inputs.kinds.audio_settings import piece_length
from onnxfit.planning.inputs.kinds.base import Preparation, recorded_preprocess
from onnxfit.planning.inputs.roles import TARGET_NAMES
from onnxfit.planning.state_pairs import state_pairs
from onnxfit.schemas.descriptions import TensorInfo
from onnxfit.spec import Audio, JobSpec


def with_what_clips_imply(job: Preparation, dataset: ColumnDataset) -> JobSpec:
    """Let an entry called `audio` stand for all columns of clips, and find a target of spans or of clean clips."""
    spec, clips = job.spec, _files_of(dataset, AUDIO.kind)
    if not clips:
        return spec
    if isinstance(spec.preprocess.get(AUDIO.kind), Audio) and not column_like(dataset, AUDIO.kind):
        entries = {"*" if name == AUDIO.kind else name: entry for name, entry in spec.preprocess.items()}
        spec = spec.model_copy(update={"preprocess": entries})
    stated = [*spec.preprocess.values(), *recorded_preprocess(job.model).values()]
    is_framed = any(isinstance(each, Audio) and (each.frame_length or each.frame_step) for each in stated)
    if is_framed and spec.state is None and not state_pairs(spec, job.model, dataset):
        spec = spec.model_copy(update={"state": {}})  # a row is a sequence all the same
    is_open = not spec.target and all(not loss.target and loss.kind != "ctc" for loss in spec.losses)
    if is_open and (target := _implied_target(spec, job.model, dataset, is_framed)):
        spec = spec.model_copy(update={"target": target})
    return spec if is_framed else _in_pieces(replace(job, spec=spec), dataset)


def _in_pieces(job: Preparation, dataset: ColumnDataset) -> JobSpec:
    """Take long clips through a model of a fixed length piece by piece, if every moment of them has a target."""
    spec, inputs = job.spec, inputs_of(job.model)
    named = [name for loss in spec.losses for name in columns_of(loss.target or spec.target)]
    targets = {column_like(dataset, name) for name in named}
    clips = _files_of(dataset, AUDIO.kind)
    fed = [name for name in clips if name not in targets and name not in spec.ignore]
    have_times = bool(targets) and targets <= {*clips, *_files_of(dataset, spans.KIND)}
    if not have_times or len(fed) != 1 or len(inputs) != 1 or spec.state is not None:
        return spec
    (column,), (info,) = fed, inputs
    given = spec.preprocess.get(column) or spec.preprocess.get("*") or Audio(kind="audio")
    if not isinstance(given, Audio) or given.length:
        return spec
    files, rate = dataset.columns[column], stated_settings(given, column, info, job).rate
    assert isinstance(files, FileColumn)
    step = rate and piece_length(info, job.model, files, rate, gives_samples=bool(targets.intersection(clips)))
    if not step:
        return spec
    preprocess = {**spec.preprocess, column: given.model_copy(update={"frame_step": step})}
    return spec.model_copy(update={"preprocess": preprocess, "state": {}})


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
