"""Takes a table's column as it was typed, where its reading as numbers or truth values would mean something else."""

from dataclasses import replace

from onnxfit.data.binding import column_like, columns_of
from onnxfit.data.columns import Dataset
from onnxfit.data.tables.spellings import TRUTH_WORDS
from onnxfit.graph.class_lists import classes_of
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.interface import inputs_of
from onnxfit.planning.labels import distinct
from onnxfit.planning.sources import sources_of, target_of
from onnxfit.spec import JobSpec


def as_typed(dataset: Dataset, spec: JobSpec, model: OnnxFile) -> Dataset:
    """That is for a string input, for `group_by`, and for labels that the classes' names speak of."""
    if not dataset.as_typed:
        return dataset
    sources = sources_of(spec, model, dataset, model.program.graph.inputs)
    wanted = {name for each in inputs_of(model) if each.dtype == "str" for name in columns_of(sources.get(each.name))}
    if spec.split and spec.split.group_by:
        wanted.add(column_like(dataset, spec.split.group_by) or "")
    for loss in spec.losses:
        target = target_of(loss, spec, dataset)
        if not isinstance(target, str) or target not in dataset.as_typed:
            continue
        outputs = [loss.output] if loss.output else model.program.graph.outputs
        own = next(filter(None, (classes_of(model, name) for name in outputs)), None)
        given = loss.classes or spec.classes or (spec.head.classes if spec.head else own)
        names = {name.lower() for name in given if isinstance(name, str)} if isinstance(given, list) else set()
        cells = {cell.lower() for cell in distinct(dataset.as_typed[target], len(names)).tolist()}
        if names & cells or (names & TRUTH_WORDS and cells & TRUTH_WORDS):
            wanted.add(target)
    typed = {name: column for name, column in dataset.as_typed.items() if name in wanted}
    return replace(dataset, columns=dataset.columns | typed)
