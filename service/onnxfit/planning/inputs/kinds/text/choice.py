"""Chooses the column of text that becomes a model's tokens."""

import json
from fnmatch import fnmatchcase

from onnxfit.data.binding import Source, column_like, columns_of, find_column
from onnxfit.data.columns import ColumnDataset
from onnxfit.data.lazy import Column, TextColumn
from onnxfit.errors import InvalidSpec, listed
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.interface import INPUTS_KEY, inputs_of, recorded
from onnxfit.graph.tokens import TokenInputs
from onnxfit.planning.inputs.kinds.base import Prepared, recorded_preprocess
from onnxfit.spec import JobSpec, Text

TextChoice = tuple[str, Text]  # with the columns named as the dataset spells them


def given_text(spec: JobSpec, data: Prepared) -> TextChoice | None:
    """Find the text column that the spec's `preprocess` names, with its settings."""
    entries = {name: settings for name, settings in spec.preprocess.items() if isinstance(settings, Text)}
    if len(entries) > 1:
        raise InvalidSpec(
            f"`preprocess` tokenises {listed(entries)}, but only one sequence can be made. To join two columns, write "
            f"{_example(*list(entries)[:2])}."
        )
    return next((_checked(data, name, entry) for name, entry in entries.items()), None)


def default_text(
    spec: JobSpec, data: Prepared, model: OnnxFile, inputs: TokenInputs, has_tokenizer: bool
) -> TextChoice | None:
    """Choose a text column where `preprocess` names none.

    Returns None if something else feeds the model's tokens, or if there is no text.
    """
    dataset = data.dataset
    earlier = {name: entry for name, entry in recorded_preprocess(model).items() if isinstance(entry, Text)}
    if len(earlier) > 1:  # those of texts that were compared
        earlier = {}
    column, entry = next(iter(earlier.items()), (None, Text(kind="text")))
    if (source := given_source(spec, inputs.ids.name)) is not None:
        named = [find_column(dataset, name, "inputs") for name in columns_of(source)]
        if len(named) not in (1, 2) or not all(_is_text(dataset.columns[name]) for name in named):
            return None
        return _checked(data, named[0], entry.model_copy(update={"pair": named[1] if named[1:] else None}))
    if any(info.dtype == "str" for info in inputs_of(model)):
        return None
    free = _free_columns(spec, data)
    texts = [name for name, values in free.columns.items() if is_prose(values)]
    if not texts or _has_tokens(dataset, free, model, inputs, has_tokenizer):
        return None
    if column is not None:
        if all(column_like(free, name) for name in entry.columns_read(column)):
            return _checked(data, column, entry)
        if entry.pair is not None:
            raise InvalidSpec(
                f"The model was last trained on the columns {column!r} and {entry.pair!r} as a pair, but the text here "
                f"is in {listed(texts)}. Say which to use, as in {_example(*texts[:2])}.",
                "unknown_column",
            )
    if len(texts) > 1 and has_tokenizer:
        raise InvalidSpec(
            f"The columns {listed(texts)} all hold text. Say which to tokenise, as in {_example(texts[0])}, or for a "
            f"pair, {_example(*texts[:2])}. If one holds the labels or the answers, name it in `target`. For an "
            "encoder to compare texts, call them `anchor`, `positive` and `negative`.",
            "ambiguous_text",
        )
    return texts[0], entry


def given_source(spec: JobSpec, input_name: str) -> Source | None:
    """What the spec's `inputs` says of one input."""
    by_pattern = (source for pattern, source in spec.inputs.items() if fnmatchcase(input_name, pattern))
    return spec.inputs.get(input_name, next(by_pattern, None))


def _free_columns(spec: JobSpec, data: Prepared) -> ColumnDataset:
    """Keep the columns that have no other use."""
    dataset, roles = data.dataset, data.roles
    taken = {*roles.reserved, *roles.ignored, *roles.dates}
    named = [*spec.preprocess, *(name for source in spec.inputs.values() for name in columns_of(source))]
    taken |= {column_like(dataset, name) or "" for name in named}
    return ColumnDataset({name: values for name, values in dataset.columns.items() if name not in taken})


def _has_tokens(
    dataset: ColumnDataset, free: ColumnDataset, model: OnnxFile, inputs: TokenInputs, has_tokenizer: bool
) -> bool:
    """Whether columns of numbers are there to feed the ids."""
    for name in (inputs.ids.name, *recorded(model, INPUTS_KEY).get(inputs.ids.name, ())):
        if (column := column_like(dataset, str(name))) and dataset.columns[column].dtype.kind in "iuf":
            return True
    # A model's single input takes all other columns. Beside a tokenizer, plain ones are rather ids, dates or the like.
    numbers = [values for values in free.columns.values() if values.dtype.kind in "iu"]
    are_tokens = any(values.ndim > 1 or not (has_tokenizer or inputs.is_named) for values in numbers)
    return len(inputs_of(model)) == 1 and are_tokens


def _checked(data: Prepared, column: str, entry: Text) -> TextChoice:
    """Check that an entry's columns hold text and are not ignored, and spell them as the dataset does."""
    dataset = data.dataset
    names = [find_column(dataset, name, "preprocess") for name in entry.columns_read(column)]
    for name in names:
        require_text(name, dataset.columns[name])
        if name in data.roles.ignored:
            raise InvalidSpec(f"The column {name!r} is to be tokenised, but is also in `ignore`.")
    return names[0], entry.model_copy(update={"pair": names[1] if names[1:] else None})


def require_text(name: str, column: Column) -> None:
    if not _is_text(column):
        detail = f"`preprocess` tokenises the column {name!r}, which does not hold one text for each row."
        raise InvalidSpec(detail, "type_mismatch")


def _is_text(column: Column) -> bool:
    return column.dtype.kind == "U" and column.size == len(column)


def is_prose(column: Column) -> bool:
    """Text, and not numbers with a stray word among them."""
    return _is_text(column) and not (isinstance(column, TextColumn) and column.facts.get("odd_cell") is not None)


def _example(column: str, pair: str | None = None) -> str:
    entry = {"kind": "text"}
    if pair is not None:
        entry["pair"] = pair
    return f'"preprocess": {json.dumps({column: entry}, ensure_ascii=False)}'
