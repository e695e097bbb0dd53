"""Settles how a job's categories and labels are spelt: as the model knows them, or else as they were typed."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from onnxfit.data.binding import column_like, columns_of
from onnxfit.data.casts import refuse_lists
from onnxfit.data.categories import DistinctValues, text_of
from onnxfit.data.columns import ColumnDataset
from onnxfit.data.lazy import Categories, Column, TextColumn
from onnxfit.data.tables.spellings import TRUTH_WORDS
from onnxfit.data.transcripts import as_transcripts
from onnxfit.errors import InvalidSpec
from onnxfit.graph.estimators.vocabulary import Vocabulary, has_encoders, vocabularies
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.interface import inputs_of, outputs_of
from onnxfit.graph.outputs.class_lists import classes_of
from onnxfit.planning.inputs.roles import ColumnRoles
from onnxfit.schemas.descriptions import Notice
from onnxfit.spec import JobSpec, Loss, Words

_MOST_NAMED = 10


def settle_spelling(
    dataset: ColumnDataset, roles: ColumnRoles, spec: JobSpec, as_text: list[str]
) -> tuple[ColumnDataset, tuple[Notice, ...]]:
    """Give each column that the job takes as text the model's spelling. Returns the dataset, and any warnings."""
    model = roles.model
    if spec.split and spec.split.group_by:
        as_text = [spec.split.group_by, *as_text]
    settled = {column: _as_typed(dataset, column) for name in as_text if (column := column_like(dataset, name))}
    warnings: list[Notice] = []
    for name, known, is_text in _categorical_inputs(dataset, roles):
        if is_text:
            settled[name] = _categories(dataset, name, known, warnings)
        else:
            _check_numbered_categories(dataset.columns[name], name, known, warnings)
    for loss, target in zip(spec.losses, roles.loss_targets, strict=True):
        if not isinstance(target, str) or target not in dataset.columns or loss.target_type == "tokens":
            continue
        if loss.target_type == "transcripts":
            settled[target] = as_transcripts(dataset, target)
            continue
        if any(isinstance(entry, Words) for entry in spec.preprocess.values()):  # it has lists of labels
            continue
        if (labels := _labels(dataset, target, loss, spec, model, warnings)) is not None:
            settled[target] = labels
    return replace(dataset, columns=dataset.columns | settled), tuple(warnings)


def _as_typed(dataset: ColumnDataset, name: str) -> Column:
    """Read a column as it was typed, for a use that has no list of names to match it to."""
    column, typed = dataset.columns[name], dataset.as_typed.get(name)
    if typed is None or isinstance(column, TextColumn):
        return column
    cells = DistinctValues.of(typed)
    return Categories(cells.spelt_as([]), cells.codes)


def _categorical_inputs(
    dataset: ColumnDataset, roles: ColumnRoles
) -> Iterator[tuple[str, list[Vocabulary | None], bool]]:
    """Each column that feeds a string input or an encoder: its name, its values' vocabularies, and if it is text."""
    model = roles.model
    text_inputs = {info.name for info in inputs_of(model) if info.dtype == "str"}
    if not text_inputs and not has_encoders(model.program):
        return
    sources = roles.sources(dataset)
    columns = {name: columns_of(source) for name, source in sources.items() if columns_of(source)}
    widths = {name: math.prod(dataset.row_shape(fed)) for name, fed in columns.items()}
    by_position = vocabularies(model.program, widths, text_inputs)
    for name, fed in columns.items():
        start = 0
        for column in fed:
            end = start + math.prod(dataset.row_shape([column]))
            known = [by_position.get((name, position)) for position in range(start, end)]
            if dataset.columns[column].dtype.kind != "O" and (name in text_inputs or any(known)):
                yield column, known, name in text_inputs
            start = end


def _categories(dataset: ColumnDataset, name: str, known: list[Vocabulary | None], warnings: list[Notice]) -> Column:
    """Respell a column by the model's vocabularies, one for each value in a row. Appends to `warnings`."""
    if not any(known):
        return _as_typed(dataset, name)
    refuse_lists(name, dataset.columns[name])
    column = dataset.as_typed.get(name, dataset.columns[name])
    names: list[str | None] = []
    codes = []
    for position, vocabulary in enumerate(known):
        where, cells = _at_position(column, name, position)
        categories = vocabulary.categories if vocabulary else []
        spelt = cells.spelt_as(categories)
        if _are_measurements(cells, spelt, categories):
            return column  # binding refuses it
        if vocabulary:
            warnings += _respelt(where, cells, spelt, categories)
            warnings += _unknown(where, cells.count(spelt), vocabulary)
        codes.append(cells.codes + len(names))
        names += spelt
    return Categories(names, np.stack(codes, axis=1).reshape(column.shape))


def _check_numbered_categories(
    column: Column, name: str, known: list[Vocabulary | None], warnings: list[Notice]
) -> None:
    """Check a column of numbered categories against the model's vocabularies. Appends to `warnings`."""
    if column.dtype.kind not in "iuf":
        return  # binding refuses it
    for position, vocabulary in enumerate(known):
        if vocabulary:
            where, cells = _at_position(column, name, position)
            numbers = [_as_a_key(value) for value in cells.values]
            warnings += _unknown(where, cells.count(numbers), vocabulary)


def _as_a_key(number: float) -> float | None:
    """The number as an encoder holds it, which is in single precision unless it is whole. None if it is missing."""
    if math.isnan(number):
        return None
    if number % 1:
        return np.float32(number).item()
    return number


def _at_position(column: Column, name: str, position: int) -> tuple[str, DistinctValues]:
    """Take the value at one position of each row. Returns its name for messages, and the cells."""
    if column.size == len(column):
        return repr(name), DistinctValues.of(column)
    return repr(f"{name}[{position}]"), DistinctValues.of(column[:].reshape(len(column), -1)[:, position])


def _labels(
    dataset: ColumnDataset, target: str, loss: Loss, spec: JobSpec, model: OnnxFile, warnings: list[Notice]
) -> Column | None:
    """Respell a target as the classes are named. Returns None where its own values serve."""
    column, typed = dataset.columns[target], dataset.as_typed.get(target)
    # Whole numbers and truth values are matched to the classes later, as they may be positions too.
    if column.size != len(column) or (typed is None and column.dtype.kind not in "Uf"):
        return None
    outputs = [loss.output] if loss.output else model.program.graph.outputs
    own = next(filter(None, (classes_of(model, name) for name in outputs)), None)
    given: Sequence[str | int] | int | None = loss.classes or spec.classes
    if not given:
        given = spec.head.classes if spec.head else own
    known = []
    if isinstance(given, list):
        known = [name for name in given if isinstance(name, str)]
    elif typed is not None and _are_names(typed, column, loss, spec, model):
        return _as_typed(dataset, target)
    if not known:
        return None

    refuse_lists(target, column)
    cells = DistinctValues.of(column if typed is None else typed)
    if typed is None and column.dtype.kind == "f" and not any(value % 1 > 0 for value in cells.values):
        return None
    spelt = cells.spelt_as(known)
    if _are_measurements(cells, spelt, known):
        return None
    words = [{str(word).lower() for word in side} for side in (known, cells.values)]
    if set(spelt).isdisjoint(known) and not all(side & TRUTH_WORDS for side in words):
        return None
    warnings += _respelt(repr(target), cells, spelt, known)
    return Categories(spelt, cells.codes.reshape(column.shape))


def _are_names(typed: TextColumn, column: Column, loss: Loss, spec: JobSpec, model: OnnxFile) -> bool:
    """Whether a target that reads as numbers has labels of unnamed classes, which would not survive as numbers."""
    texts = [text for text in DistinctValues.of(typed).spelt_as([]) if text]
    widths = [info.shape[-1] for info in outputs_of(model) if info.shape and len(info.shape) > 1]
    # With `binary_cross_entropy`, such numbers are probabilities.
    may_take_names = loss.target_type in (None, "classes") and loss.kind != "binary_cross_entropy"
    fits_an_output = may_take_names and len(texts) > 1 and len(texts) in widths
    if column.dtype.kind in "Ub" or not (spec.head or loss.kind == "cross_entropy" or fits_an_output):
        return False
    numbers = [value for value in DistinctValues.of(column).values if not math.isnan(value)]
    has_fractions = any(number % 1 for number in numbers)
    return has_fractions or ("quoted" in typed.facts and set(texts) != set(map(text_of, numbers)))


def _are_measurements(cells: DistinctValues, spelt: list[str | None], known: Sequence[str]) -> bool:
    """Whether the column has fractions, none of which is a known code."""
    pairs = zip(cells.values, spelt, strict=True)
    fractions = {name for value, name in pairs if isinstance(value, float) and value % 1 > 0}
    return bool(fractions) and fractions.isdisjoint(known)


def _respelt(where: str, cells: DistinctValues, spelt: list[str | None], known: Sequence[str]) -> list[Notice]:
    """Warn of the values that were changed to the model's spelling."""
    pairs = zip(map(text_of, cells.values), spelt, strict=True)
    names = set(known)
    changes = [f"{text!r} as {name!r}" for text, name in pairs if name in names and text and name != text]
    if not changes:
        return []
    detail = f"In column {where}, values were read as the model spells them: {_first_few(changes)}."
    return [Notice(code="categories_respelt", detail=f"{detail} Its callers must use its spelling.")]


def _unknown(where: str, counts: Counter[Any], vocabulary: Vocabulary) -> list[Notice]:
    """Warn of the categories that the model lacks. Raises `InvalidSpec` if the model fails on those."""
    known = {None, *vocabulary.categories}
    lacking = [(name, rows) for name, rows in counts.most_common() if name not in known]
    if not lacking:
        return []
    named = _first_few([f"{text_of(name)[:60]!r} ({rows:,})" for name, rows in lacking])
    detail = (
        f"In column {where}, {sum(rows for _, rows in lacking):,} of {counts.total():,} rows have a category that the "
        f"model lacks: {named}. It knows {_first_few(list(map(repr, vocabulary.categories)))}."
    )
    if vocabulary.is_strict:
        advice = "Its encoder fails on any other. Leave those rows out, or export it with handle_unknown='ignore'."
        raise InvalidSpec(f"{detail} {advice}", "unknown_category")
    advice = "It treats all others alike, and retraining cannot add a category."
    return [Notice(code="unknown_categories", detail=f"{detail} {advice}")]


def _first_few(parts: list[str]) -> str:
    text = ", ".join(parts[:_MOST_NAMED])
    if len(parts) > _MOST_NAMED:
        text += f" and {len(parts) - _MOST_NAMED:,} more"
    return text
