"""Lists of words with a tag for each, as a tagger learns from. A word's tag goes on its first token."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from onnxfit.data.binding import column_like, columns_of, find_column
from onnxfit.data.columns import ColumnDataset
from onnxfit.data.lazy import Column, TextColumn
from onnxfit.data.lists import first_cells, lists_in, place_of
from onnxfit.data.token_rows import TokenRow, TokenSequences
from onnxfit.data.tokens import Tokenizer, in_chunks
from onnxfit.errors import InvalidSpec, listed
from onnxfit.graph.interface import Label
from onnxfit.graph.outputs.class_lists import classes_of
from onnxfit.graph.tokens import gives_embeddings
from onnxfit.planning.inputs.kinds.base import ColumnKind, Preparation, Prepared
from onnxfit.planning.inputs.kinds.text.names import TextTable, is_open, only_entry
from onnxfit.planning.inputs.kinds.text.tokenising import Tokenising
from onnxfit.schemas.descriptions import Notice
from onnxfit.spec import JobSpec, Words
from onnxfit.targets.labels import IGNORED
from onnxfit.user_text import is_unicode

_WORDS = ("words", "tokens")
_TAGS = ("tags", "ner_tags", "labels", "ner", "label", "upos", "pos_tags")
_MOST_TAGS = 10_000


class WordsKind(ColumnKind):
    """The column of tags becomes a label for each token: the tag's position among the classes, or `IGNORED`."""

    def recognise(self, job: Preparation, dataset: ColumnDataset) -> JobSpec:
        spec = job.spec
        found = only_entry(spec, Words)
        if not found and is_open(job, dataset):
            found = _usual_entry(job, TextTable(spec, dataset))
        if not found:
            return spec
        column, entry = found
        tags = find_column(dataset, entry.tags, "preprocess")
        if any(column_like(dataset, name) != tags for name in columns_of(spec.target)):
            raise InvalidSpec(f"`preprocess` takes the tags from {tags!r}, but `target` is {spec.target!r}.")
        preprocess = {**spec.preprocess, column: entry}
        return spec.model_copy(
            update={"preprocess": preprocess, "target": tags, "classes": _classes(job, dataset, tags)}
        )

    def prepare(self, data: Prepared, job: Preparation) -> Prepared:
        if not (found := only_entry(job.spec, Words)):
            return data
        dataset, classes = data.dataset, job.spec.classes
        words, tags = (find_column(dataset, name, "preprocess") for name in found[1].columns_read(found[0]))
        tokenising = Tokenising(words, job)
        max_length = tokenising.max_length(found[1].max_length)

        advice = "List all tags in `classes`" if job.spec.head else 'For other tags, give "head": {}'

        def rows() -> Iterator[list[TokenRow]]:
            return _token_rows(_sentences(dataset, words, tags, classes, advice), tokenising.tokenizer, max_length)

        sequences = tokenising.sequences(["words", words, tags, classes, max_length], rows)
        width = tokenising.width(sequences)
        made = {**tokenising.columns(sequences, width), tags: tokenising.labels(sequences, width)}
        entries = {words: Words(kind="words", tags=tags, max_length=max_length)}
        warnings = [*tokenising.warnings(sequences, width, [words]), *_untagged_words(sequences)]
        return tokenising.bound(data, made, entries, warnings)


def _usual_entry(job: Preparation, table: TextTable) -> tuple[str, Words] | None:
    if not table.named_target and (earlier := table.earlier(job.model, Words)):
        return earlier
    lists = table.lists()
    tags = table.first_of(*(columns_of(table.named_target)[:1] or _TAGS))
    if tags is None or not _may_hold_lists(table.free.columns[tags]):
        return None
    others = [name for name in lists if name != tags]
    words = table.first_of(*_WORDS) or (others[0] if len(others) == 1 else None)
    if words not in others or any(isinstance(each, dict) for each in next(lists_in(words, table.free.columns[words]))):
        return None
    return words, Words(kind="words", tags=tags)


def _may_hold_lists(values: Column) -> bool:
    """Lists of numbers that all have one length are stored as an array, and a CSV file may not mark them at all."""
    if isinstance(values, TextColumn):
        return all(cell.startswith("[") for cell in first_cells(values)[:1])
    return values.ndim == 2


def _classes(job: Preparation, dataset: ColumnDataset, tags: str) -> list[Label] | None:
    """The tags in the order of the model's scores. None if they are numbers, and nothing names those."""
    spec, model = job.spec, job.model
    of_the_head = spec.head.classes if spec.head and isinstance(spec.head.classes, list) else None
    if given := spec.classes or spec.losses[0].classes or of_the_head:
        return given
    own = next(filter(None, (classes_of(model, name) for name in model.program.graph.outputs)), None)
    if own and not spec.head:
        return own
    if not spec.head and not spec.losses[0].output and gives_embeddings(model):
        raise InvalidSpec(
            'The model is an encoder, with no scores for tags. Give it a new head, with "head": {}.',
            "shape_mismatch",
        )
    names: set[str] = set()
    for row in lists_in(tags, dataset.columns[tags]):
        names.update(tag.strip() for tag in row if isinstance(tag, str))
        if len(names) > _MOST_TAGS:
            raise InvalidSpec(f"The column {tags!r} has over {_MOST_TAGS:,} different tags. Does it hold the words?")
    if not all(map(is_unicode, names)):
        raise InvalidSpec(f"The column {tags!r} has a tag that is not valid Unicode text.")
    if names and not spec.head:
        raise InvalidSpec(
            f"The model does not name its classes, so the tags {listed(sorted(names))} cannot be matched to them. Give "
            'its config.json, list them in `classes` in the order of its output, or start anew with "head": {}.',
            "unknown_class",
        )
    return [*sorted(names)] or None


def _sentences(
    dataset: ColumnDataset, words: str, tags: str, classes: list[Label] | None, advice: str
) -> Iterator[tuple[list[str], list[int]]]:
    """Yield each row's words, and the position of each one's tag among the classes."""
    positions = {str(name): at for at, name in enumerate(classes or ())}
    are_named = any(isinstance(name, str) for name in classes or ())
    rows = zip(lists_in(words, dataset.columns[words]), lists_in(tags, dataset.columns[tags]), strict=True)
    for row, (row_words, row_tags) in enumerate(rows):
        where = f"Column {tags!r}, {place_of(dataset.columns[tags], row)}"
        if not (row_words and row_tags):  # a missing value
            yield [], []
            continue
        if len(row_words) != len(row_tags):
            raise InvalidSpec(f"{where}: there are {len(row_tags)} tags for {len(row_words)} words.", "shape_mismatch")
        labels = [_label(tag, positions, are_named) for tag in row_tags]
        if None in labels:
            known = f"the classes {listed(classes)}. {advice}" if classes else "the numbers"
            raise InvalidSpec(
                f"{where}: the tag {row_tags[labels.index(None)]!r} is not among {known}.", "unknown_class"
            )
        yield [str(word) for word in row_words], [label for label in labels if label is not None]


def _label(tag: Any, positions: dict[str, int], are_named: bool) -> int | None:
    """A number is a position among named classes. Numbered classes are matched to it later, as any target's are."""
    if isinstance(tag, str):
        position = positions.get(tag.strip())
        return int(tag) if position is not None and not are_named else position
    if not isinstance(tag, int | float) or tag % 1 != 0:
        return None
    return int(tag) if tag == IGNORED or 0 <= tag < (len(positions) if are_named else _MOST_TAGS) else None


def _token_rows(
    sentences: Iterator[tuple[list[str], list[int]]], tokenizer: Tokenizer, max_length: int | None
) -> Iterator[list[TokenRow]]:
    for chunk in in_chunks(sentences, lambda sentence: sum(map(len, sentence[0]))):
        rows = []
        encoded = tokenizer.of_words([words for words, _ in chunk], max_length)
        for (encoding, uncut), (_, tags) in zip(encoded, chunk, strict=True):
            owners = np.array([-1 if word is None else word for word in encoding.word_ids], np.int64)
            is_first = (owners >= 0) & (owners != np.r_[-1, owners[:-1]])
            labels = np.full(len(owners), IGNORED)
            labels[is_first] = np.array(tags, np.int64)[owners[is_first]]
            rows.append(TokenRow(encoding.ids, encoding.type_ids, uncut, labels, len(tags) - int(is_first.sum())))
        yield rows


def _untagged_words(sequences: TokenSequences) -> Iterator[Notice]:
    if lost := int(sequences.lost_labels.sum()):
        first = np.flatnonzero(sequences.lost_labels)[0] + 1
        detail = (
            f"{lost} words are neither learned nor scored, the first in row {first}. They lie past `max_length`, or "
            "the tokenizer makes no token of them."
        )
        yield Notice(code="words_dropped", detail=detail)
