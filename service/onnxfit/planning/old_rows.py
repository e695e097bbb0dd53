"""Joins the old rows of `preserve.dataset_id` to a job's data, so that both are read and prepared alike."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from onnxfit.data.binding import column_like, columns_of
from onnxfit.data.columns import ColumnSource, Dataset, RaggedSource, open_dataset, write_dataset
from onnxfit.data.lazy import Column, ImageFiles, Picked, Ragged, TextColumn, blocks
from onnxfit.errors import InvalidSpec, listed
from onnxfit.graph.files import new_folder
from onnxfit.planning.examples import Examples, Replay
from onnxfit.planning.validation import held_out
from onnxfit.spec import JobSpec, Text


@dataclass(frozen=True)
class Joined:
    """A job's files, in which its dataset has any old rows after its own."""

    files: Mapping[str, Path]
    new_rows: int | None = None  # if there are old ones
    lacking: frozenset[str] = frozenset()  # the columns that the old rows only have a filler for

    def apart(self, spec: JobSpec, examples: Examples) -> tuple[Examples, Examples | None]:
        """The new rows and the old ones. Refuses old rows that lack a column which the job reads."""
        if self.new_rows is None:
            return examples, None
        pairs = [each.pair for each in spec.preprocess.values() if isinstance(each, Text)]
        sources = [*spec.inputs.values(), *spec.preprocess, *pairs, spec.sample_weight]
        sources += [loss.target for loss in spec.losses]
        read = {column_like(examples.dataset, name) for source in sources for name in columns_of(source)}
        if lacking := sorted(self.lacking & read):
            detail = f"The old rows lack the columns {listed(lacking)}, or have another kind of value in them."
            raise InvalidSpec(detail, "unknown_column")
        column = next(iter(examples.dataset.columns.values()))
        count = int(np.searchsorted(column.rows, self.new_rows)) if isinstance(column, Picked) else self.new_rows
        if not count or len(examples.rows) - count < 2:
            raise InvalidSpec("`preserve.dataset_id` needs new rows, and at least 2 old ones, that lack no value.")
        return replace(examples, rows=examples.rows[:count]), replace(examples, rows=examples.rows[count:])


@contextmanager
def with_old_rows(spec: JobSpec, files: Mapping[str, Path], scratch: Path) -> Iterator[Joined]:
    """Within this, a refusal also says how the rows are counted."""
    if not spec.preserve or not spec.preserve.dataset_id:
        yield Joined(files)
        return
    new, old = open_dataset(files[spec.dataset_id]), open_dataset(files[spec.preserve.dataset_id])
    sources, lacking = [], set()
    for name, column in new.columns.items():
        old_name = column_like(old, name) or ""
        other = _counterpart(column, old, old_name)
        if other is None:
            lacking.add(name)
            other = Picked(column, np.zeros(old.rows, np.int64))
        sources.append(_one_after_the_other(name, column, other))
        typed = [new.as_typed.get(name, column), old.as_typed.get(old_name, other)]
        if (name in new.as_typed or old_name in old.as_typed) and all(isinstance(each, TextColumn) for each in typed):
            sources.append(_one_after_the_other(name, typed[0], typed[1], {"as_typed": True}))
    write_dataset(path := new_folder(scratch) / "joined", sources)
    try:
        yield Joined({**files, spec.dataset_id: path}, new.rows, frozenset(lacking))
    except InvalidSpec as refusal:
        counting = f"The rows of `preserve.dataset_id` are counted from {new.rows + 1}."
        raise InvalidSpec(f"{refusal.detail} {counting}", refusal.code) from None


def replaying(spec: JobSpec, train: Examples, old: Examples | None) -> tuple[Examples, Examples | None]:
    """The training rows with the old ones that are replayed, and the old ones that are measured."""
    if old is None or not spec.preserve or not spec.preserve.share:
        return train, old
    replayed, measured = held_out(old, spec.seed)
    replay = Replay(int(old.rows[0]), spec.preserve.share)
    return replace(train, rows=np.concatenate([train.rows, replayed.rows]), replay=replay), measured


def _counterpart(column: Column, old: Dataset, old_name: str) -> Column | None:
    """The old rows' column of that name, if it holds the same kind of values."""
    for other in (old.columns.get(old_name), old.as_typed.get(old_name)):
        if other is None or type(other) is not type(column) or other.size // len(other) != column.size // len(column):
            continue
        if (other.dtype.kind == "U") == (column.dtype.kind == "U"):
            return other
    return None


def _one_after_the_other(
    name: str, first: Column, second: Column, facts: dict[str, Any] | None = None
) -> ColumnSource | RaggedSource:
    if not isinstance(first, Ragged):
        dtype, shape = np.promote_types(first.dtype, second.dtype), (len(first) + len(second), *first.shape[1:])
        parts = chain(blocks(first), blocks(second))
        return ColumnSource(name, dtype, shape, (np.ascontiguousarray(block, dtype).data for _, block in parts))
    facts = first.facts | (facts or {})
    if isinstance(second, Ragged):
        offsets, content = second.offsets, second.content
    else:  # a filler: the first row, again and again
        offsets, content = np.arange(len(second) + 1) * first.offsets[1], first.content[: first.offsets[1]]
        content = np.tile(content, len(second))
    if isinstance(second, ImageFiles):
        sizes = zip(facts["shape"], second.facts["shape"], strict=True)
        facts["shape"] = [size if size == other else None for size, other in sizes]
    joined = np.concatenate([first.offsets, first.offsets[-1] + offsets[1:]])
    cells = [first.content.data, content.data]
    return RaggedSource(name, "image" if isinstance(first, ImageFiles) else "text", joined, cells, facts)
