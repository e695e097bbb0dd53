"""Joins the old rows of `preserve.dataset_id` to a job's data, so that both are read and prepared alike."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from onnxfit.data.binding import column_like, columns_of
from onnxfit.data.columns import open_dataset
from onnxfit.data.joining.appending import write_appended
from onnxfit.data.lazy import RowSubset
from onnxfit.data.parts import Part
from onnxfit.errors import InvalidSpec, listed
from onnxfit.graph.files import new_folder
from onnxfit.planning.examples import Examples, OldRowReplay
from onnxfit.planning.inputs.prepare import columns_preprocessed
from onnxfit.planning.validation import held_out
from onnxfit.planning.validation.duplicates import units_of
from onnxfit.planning.validation.own_parts import OwnParts
from onnxfit.spec import JobSpec


@dataclass(frozen=True)
class JoinedFiles:
    """A job's files, in which its dataset has any old rows after its own."""

    files: Mapping[str, Path]
    stored: Mapping[str, Path]  # as they were uploaded
    new_rows: int | None = None  # if there are old ones
    old_file: Path | None = None
    lacking: frozenset[str] = frozenset()  # the columns that the old rows only have a filler for

    def apart(self, spec: JobSpec, examples: Examples) -> tuple[Examples, Examples | None]:
        """Separate the new rows from the old ones. Refuses old rows that lack a column which the job reads."""
        if self.new_rows is None or self.old_file is None:
            return examples, None
        sources = [*spec.inputs.values(), *columns_preprocessed(spec.preprocess), spec.sample_weight]
        sources += [loss.target for loss in spec.losses]
        read = {column_like(examples.dataset, name) for source in sources for name in columns_of(source)}
        if lacking := sorted(self.lacking & read):
            detail = f"The old rows lack the columns {listed(lacking)}, or have another kind of value in them."
            raise InvalidSpec(detail, "unknown_column")
        column = next(iter(examples.dataset.columns.values()))
        count = self.new_rows
        if isinstance(column, RowSubset):  # rows with missing values were dropped
            count = int(np.searchsorted(column.rows, self.new_rows))
        # A whole history holds the new rows too. Replaying those would train on the ones that are held out.
        units = units_of(examples)
        old_rows = examples.rows[count:][~np.isin(units[count:], units[:count])]
        own = OwnParts.of(replace(examples, rows=old_rows), self.old_file, self.new_rows)
        if own.parts is not None:  # their validation and test parts are held out of any job
            old_rows = old_rows[own.parts == Part.TRAIN]
        if not count or len(old_rows) < 2:
            raise InvalidSpec(
                "`preserve.dataset_id` needs new rows, and at least 2 old ones that are no copies of them. Rows that "
                "lack a value do not count, nor do a validation or a test part."
            )
        return replace(examples, rows=examples.rows[:count]), replace(examples, rows=old_rows)


@contextmanager
def with_old_rows(spec: JobSpec, files: Mapping[str, Path], scratch: Path) -> Iterator[JoinedFiles]:
    """Append any old rows to the job's dataset. A refusal inside the block also says how the rows are numbered."""
    if not spec.preserve or not spec.preserve.dataset_id:
        yield JoinedFiles(files, files)
        return
    new, old = open_dataset(files[spec.dataset_id]), open_dataset(files[spec.preserve.dataset_id])
    path = new_folder(scratch) / "joined"
    lacking = write_appended(path, new, old)
    try:
        yield JoinedFiles({**files, spec.dataset_id: path}, files, new.rows, files[spec.preserve.dataset_id], lacking)
    except InvalidSpec as refusal:
        counting = f"The rows of `preserve.dataset_id` are counted from {new.rows + 1}."
        raise InvalidSpec(f"{refusal.detail} {counting}", refusal.code) from None


def replaying(spec: JobSpec, train: Examples, old: Examples | None) -> tuple[Examples, Examples | None]:
    """Add old rows to the training rows. Returns those, and the old rows that are held out to be measured."""
    if old is None or not spec.preserve or not spec.preserve.share:
        return train, old
    replayed, measured = held_out(old, spec.seed)
    replay = OldRowReplay(int(old.rows[0]), spec.preserve.share)
    return replace(train, rows=np.concatenate([train.rows, replayed.rows]), replay=replay), measured
