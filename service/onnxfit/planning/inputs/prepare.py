"""Opens a job's dataset, with its text and images made into model inputs and its gaps dealt with."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from onnxfit.data.binding import column_like, columns_of
from onnxfit.data.casts import refuse_lists
from onnxfit.data.columns import ColumnDataset, open_dataset
from onnxfit.data.lazy import missing_rows
from onnxfit.data.parts import with_parts
from onnxfit.errors import InvalidSpec
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.interface import INPUTS_KEY, imputed_inputs, recorded
from onnxfit.planning.inputs import images, text
from onnxfit.planning.inputs.columns import columns_apart, sources_of, suspecting_the_target
from onnxfit.planning.inputs.preprocessing import Prepared
from onnxfit.planning.inputs.spelling import settle_spelling
from onnxfit.schemas.descriptions import Notice
from onnxfit.spec import JobSpec, Text


def prepare(spec: JobSpec, dataset_id: str, model: OnnxFile, files: Mapping[str, Path], scratch: Path) -> Prepared:
    named = [spec.target, spec.sample_weight, *spec.inputs.values(), *(loss.target for loss in spec.losses)]
    named += [[str(each) for each in columns] for columns in recorded(model, INPUTS_KEY).values()]
    stored = with_parts(open_dataset(files[dataset_id]), (column for each in named for column in columns_of(each)))
    with suspecting_the_target(spec, stored, model):
        stored, warnings = settle_spelling(stored, spec, model)
        prepared = images.decode(text.tokenise(Prepared(spec, stored, warnings), model, files, scratch), model)
        _refuse_lists_in_use(prepared, model)
        return _without_gaps(prepared, stored, model, is_validation=dataset_id != spec.dataset_id)


def _refuse_lists_in_use(prepared: Prepared, model: OnnxFile) -> None:
    spec, dataset = prepared.spec, prepared.dataset
    sources = sources_of(spec, model, dataset, model.program.graph.inputs)
    in_use = columns_apart(spec, dataset).union(*map(columns_of, sources.values()))
    for name, column in dataset.columns.items():
        if name in in_use:
            refuse_lists(name, column)


def _without_gaps(prepared: Prepared, stored: ColumnDataset, model: OnnxFile, is_validation: bool) -> Prepared:
    """Refuses or drops the rows that lack a value in a column in use. `stored` is the dataset before preprocessing."""
    spec, dataset, imputed = prepared.spec, prepared.dataset, imputed_inputs(model.program)
    sources = sources_of(spec, model, dataset, model.program.graph.inputs)
    in_use = {column for name, source in sources.items() if name not in imputed for column in columns_of(source)}
    in_use |= columns_apart(spec, dataset) | spec.preprocess.keys()
    in_use |= {
        column_like(stored, each.pair) or ""
        for each in spec.preprocess.values()
        if isinstance(each, Text) and each.pair
    }
    lacking, counts = np.zeros(dataset.rows, bool), {}
    for name, column in (dataset.columns | stored.columns).items():
        if name in in_use and (gaps := missing_rows(column)).any():
            lacking |= gaps
            counts[name] = int(gaps.sum())
            if spec.missing == "error":
                others = f", as in {counts[name]} rows in all" if counts[name] > 1 else ""
                raise InvalidSpec(
                    f"Column {name!r}, row {gaps.argmax() + 1}: a value is missing{others}. "
                    'Fill them in, or leave those rows out with "missing": "drop".',
                    "missing_values",
                )
    if not counts:
        return prepared
    where = ", ".join(f"{count} in {name!r}" for name, count in list(counts.items())[:10])
    if lacking.all():
        raise InvalidSpec(f"Every row lacks a value ({where}), so none is left.", "missing_values")
    which = " of the validation dataset" if is_validation else ""
    dropped = Notice(
        code="rows_dropped", detail=f"{lacking.sum()} of {dataset.rows} rows{which} lack a value: {where}."
    )
    return replace(prepared, dataset=dataset.only(np.flatnonzero(~lacking)), warnings=(*prepared.warnings, dropped))
