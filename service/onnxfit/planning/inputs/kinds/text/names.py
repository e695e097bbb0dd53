"""What the columns of a table of text are for, by their usual names, where the spec does not say."""

import re
from typing import TypeVar

import numpy as np

from onnxfit.data.binding import column_like, columns_of
from onnxfit.data.columns import ColumnDataset
from onnxfit.data.dates import date_columns
from onnxfit.data.lazy import Column, TextColumn
from onnxfit.data.lists import holds_lists
from onnxfit.errors import InvalidSpec, listed
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.tokens import token_inputs
from onnxfit.planning.inputs.kinds.base import Preparation, recorded_preprocess
from onnxfit.planning.inputs.kinds.text.choice import given_source, is_prose
from onnxfit.planning.inputs.roles import TARGET_NAMES
from onnxfit.schemas.descriptions import Notice
from onnxfit.spec import Chat, Columns, JobSpec, Text, Tokenised, Words

_ANCHOR = re.compile(r"anchor|query|question|premise|(sentence|sent|text|question)[ _]?[1a]", re.IGNORECASE)
_POSITIVE = re.compile(r"pos(itives?)?([ _]\w+)?", re.IGNORECASE)
_PASSAGE = re.compile(
    r"answer|passage|document|doc|context|hypothesis|(sentence|sent|text|question)[ _]?[2b]", re.IGNORECASE
)
_NEGATIVE = re.compile(r"(hard[ _])?neg(atives?)?([ _]\w+|\d+)?", re.IGNORECASE)
_SCORES = ("score", "similarity", "similarity_score", "relevance", "relevant", "is_duplicate")
_JUDGEMENT = re.compile(r"label|class|judg|relev|match|similar|duplicate|gold|rating|score", re.IGNORECASE)
_ID = re.compile(r"(?i:(.*[ _.-]|[qp]|doc|uu|gu)?(id[sx]?|index|url|link)\d*|unnamed: \d+|column_1)|.*[a-z]I[dD]")
_CATEGORY_LENGTH, _ROWS_OF_A_CATEGORY = 40, 5  # on average
_ROWS_TRIED = 1000

Entry = TypeVar("Entry", Text, Chat, Words)


def is_open(job: Preparation, dataset: ColumnDataset) -> bool:
    """Whether the model takes tokens, and neither the spec nor a column of tokens says where they come from."""
    spec, inputs = job.spec, token_inputs(job.model)
    if inputs is None or any(isinstance(entry, Tokenised) for entry in spec.preprocess.values()):
        return False
    has_tokens = (name := column_like(dataset, inputs.ids.name)) and dataset.columns[name].dtype.kind in "iuf"
    return not has_tokens and given_source(spec, inputs.ids.name) is None


def are_a_named_pair(texts: list[str]) -> bool:
    """Whether the first two of these columns are called like a query and its passage."""
    return bool(_ANCHOR.fullmatch(texts[0]) and (_POSITIVE.fullmatch(texts[1]) or _PASSAGE.fullmatch(texts[1])))


def only_entry(spec: JobSpec, kind: type[Entry]) -> tuple[str, Entry] | None:
    """The spec's entry of this kind with its column, if it has one. It must be the only one that makes tokens."""
    tokenised = {name: entry for name, entry in spec.preprocess.items() if isinstance(entry, Tokenised)}
    found = next(((name, entry) for name, entry in tokenised.items() if isinstance(entry, kind)), None)
    if found and len(tokenised) > 1:
        raise InvalidSpec(f"`preprocess` tokenises {listed(tokenised)}, but only one sequence can be made.")
    return found


class TextTable:
    """The columns of a dataset that a spec has given no other use."""

    def __init__(self, spec: JobSpec, dataset: ColumnDataset) -> None:
        used = [*spec.ignore, *spec.preprocess, spec.sample_weight, spec.split.order_by if spec.split else None]
        used += [name for source in spec.inputs.values() for name in columns_of(source)]
        taken = {column_like(dataset, name) for name in used if name} | dataset.part_columns
        self._dates = set(date_columns(dataset))
        self.free = ColumnDataset({name: values for name, values in dataset.columns.items() if name not in taken})
        self.named_target: Columns | None = spec.target or spec.losses[0].target
        self.target: Columns | None = self.named_target or self.first_of(*TARGET_NAMES)
        self._group = column_like(dataset, spec.split.group_by) if spec.split and spec.split.group_by else None

    def first_of(self, *names: str) -> str | None:
        """The first of these columns that is there, as the dataset spells it."""
        return next(filter(None, (column_like(self.free, name) for name in names)), None)

    def target_or_scores(self) -> Columns | None:
        """The target, or else a column that is called as if it said how well two texts go together."""
        return self.target or self.first_of(*_SCORES)

    def holds_one_number(self, columns: Columns) -> bool:
        """Whether these columns together have a single number for each row."""
        name = self.first_of(*columns_of(columns))
        if name is None or len(columns_of(columns)) > 1:
            return False
        return self.free.columns[name].ndim == 1 and self.free.columns[name].dtype.kind in "biuf"

    def lists(self) -> list[str]:
        """The columns that hold lists of words or of objects."""
        return [name for name, values in self.free.columns.items() if holds_lists(values)]

    def texts(self) -> list[str]:
        """The columns of text, other than the target. Ids, dates and categories count only under a text's name."""
        return [name for name in self._others() if self._is_text(name)]

    def texts_in_order(self) -> list[str]:
        """The anchor or query, its positive or passage, and any negatives. It is empty where that is in doubt.

        Without usual names, it is the file's order.
        """
        texts = self.texts()
        anchors, negatives = ([*filter(name.fullmatch, texts)] for name in (_ANCHOR, _NEGATIVE))
        positives = [*filter(_POSITIVE.fullmatch, texts)] or [*filter(_PASSAGE.fullmatch, texts)]
        if len(anchors) == len(positives) == 1:
            return [*anchors, *positives, *negatives]
        rest = sorted(
            set(texts) - set(negatives), key=lambda name: (name in positives, name not in anchors, texts.index(name))
        )
        is_an_unnamed_triple = len(texts) == 3 and not (anchors or positives or negatives)
        return [*rest, *negatives] if len(rest) == 2 or is_an_unnamed_triple else []

    def judgements(self) -> list[str]:
        """The other columns that may say whether a row's texts go together."""
        others = [name for name in self._others() if not self._is_text(name) and not _ID.fullmatch(name)]
        are_numbers = {name for name in others if self.holds_one_number(name) and name not in self._dates}
        return [name for name in others if name in are_numbers or _JUDGEMENT.search(name)]

    def _others(self) -> list[str]:
        targets = {column_like(self.free, name) for name in columns_of(self.target)}
        return [name for name in self.free.columns if name not in targets]

    def _is_text(self, name: str) -> bool:
        values = self.free.columns[name]
        if not isinstance(values, TextColumn) and not is_prose(values):
            return False
        if _ID.fullmatch(name):
            return False
        if any(role.fullmatch(name) for role in (_ANCHOR, _POSITIVE, _PASSAGE, _NEGATIVE)):
            return True
        is_other = holds_lists(values) or name in self._dates or name == self._group
        return is_prose(values) and not is_other and not _holds_categories(values)

    def earlier(self, model: OnnxFile, kind: type[Entry]) -> tuple[str, Entry] | None:
        """The entry of this kind that the model was last trained with, if the dataset has its columns."""
        entries = [(column, entry) for column, entry in recorded_preprocess(model).items() if isinstance(entry, kind)]
        if len(entries) != 1:  # several are those of texts that were compared
            return None
        column, entry = entries[0]
        return (column, entry) if all(self.first_of(name) for name in entry.columns_read(column)) else None


def _holds_categories(values: Column) -> bool:
    """Whether a column's texts are short, and each comes many times."""
    sample = values[np.unique(np.linspace(0, len(values) - 1, _ROWS_TRIED).astype(np.int64))].ravel()
    sample = sample[sample != ""]  # a text that few rows have is no category
    if not len(sample):
        return True
    is_short = np.strings.str_len(sample).mean() <= _CATEGORY_LENGTH
    return bool(is_short and _ROWS_OF_A_CATEGORY * len(np.unique(sample)) <= len(sample))


def guessed_texts(job: Preparation, texts: list[str], roles: str) -> list[Notice]:
    """Warn if only the file's order told what these columns are, which `roles` spells out."""
    request = job.request or job.spec
    was_told = any(loss.texts for loss in request.losses) or request.preprocess or request.inputs
    if was_told or job.training or are_a_named_pair(texts):
        return []
    detail = f"By their order, {listed(texts)} were taken for {roles}. If that is wrong, rename or `ignore` some."
    return [Notice(code="texts_guessed", detail=detail)]
