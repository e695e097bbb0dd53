"""Opens a job's dataset, with its text and images made into model inputs and its gaps dealt with."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from onnxfit.data.binding import Source, columns_of, find_column
from onnxfit.data.casts import refuse_lists
from onnxfit.data.columns import ColumnDataset, open_dataset
from onnxfit.data.slices import with_slices
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.interface import INPUTS_KEY, imputed_inputs, recorded
from onnxfit.planning.inputs.kinds import KINDS
from onnxfit.planning.inputs.kinds.base import Preparation, Prepared
from onnxfit.planning.inputs.missing import rows_to_drop
from onnxfit.planning.inputs.roles import ColumnRoles
from onnxfit.planning.inputs.sequences import with_sequences
from onnxfit.planning.inputs.spelling import settle_spelling
from onnxfit.planning.inputs.windows import prepare_windows
from onnxfit.planning.inputs.windows.recorded import with_recorded_window
from onnxfit.spec import JobSpec, Preprocess


def prepare(job: Preparation) -> Prepared:
    """Open a dataset, settle what each column is for, and prepare those that are in use."""
    model = job.model
    stored = with_slices(open_dataset(job.files[job.dataset_id]), _columns_named(job.spec, model))
    job = replace(job, spec=with_recorded_window(job.spec, model, stored), request=job.spec)
    if job.spec.window:
        return prepare_windows(job, stored)
    for kind in KINDS:
        job = replace(job, spec=kind.recognise(job, stored))
    spec = job.spec
    roles = ColumnRoles.of(spec, model, stored, [name for kind in KINDS for name in kind.columns_to_make(model)])
    with roles.suspecting_the_target():
        as_text = [name for kind in KINDS for name in kind.text_columns(spec)]
        stored, warnings = settle_spelling(with_sequences(stored, roles, spec), roles, spec, as_text)
        data = Prepared(spec, stored, roles, {}, warnings)
        for kind in KINDS:
            data = kind.prepare(data, job)
        for name in sorted(roles.reserved):  # one that was to be made may not have been
            find_column(data.dataset, name, "target")
        sources = data.roles.sources(data.dataset)
        _refuse_lists_in_use(data, sources)
        return _without_gaps(data, stored, sources, job)


def columns_preprocessed(preprocess: Mapping[str, Preprocess]) -> list[str]:
    """All columns that these entries read."""
    return [column for name, entry in preprocess.items() for column in entry.columns_read(name)]


def _columns_named(spec: JobSpec, model: OnnxFile) -> list[str]:
    """List the columns that the spec or the model's record of its last training names.

    Some may be parts of a column, such as `x[0]`.
    """
    named = [spec.target, spec.sample_weight, *spec.inputs.values(), *(loss.target for loss in spec.losses)]
    earlier = [str(column) for columns in recorded(model, INPUTS_KEY).values() for column in columns]
    return [*(column for source in named for column in columns_of(source)), *earlier]


def _refuse_lists_in_use(data: Prepared, sources: Mapping[str, Source]) -> None:
    in_use = data.roles.reserved.union(*map(columns_of, sources.values()))
    for name, column in data.dataset.columns.items():
        if name in in_use:
            refuse_lists(name, column)


def _without_gaps(
    prepared: Prepared, stored: ColumnDataset, sources: Mapping[str, Source], job: Preparation
) -> Prepared:
    """Refuse or drop the rows that lack a value in a column in use. `stored` is the dataset before preprocessing."""
    dataset = prepared.dataset
    imputed = imputed_inputs(job.model.program)
    in_use = {column for name, source in sources.items() if name not in imputed for column in columns_of(source)}
    in_use.update(prepared.roles.reserved, columns_preprocessed(prepared.preprocess))
    columns = {name: column for name, column in (dataset.columns | stored.columns).items() if name in in_use}
    lacking, warnings = rows_to_drop(columns, job)
    if not warnings:
        return prepared
    return replace(prepared, dataset=dataset.only(np.flatnonzero(~lacking)), warnings=(*prepared.warnings, *warnings))
