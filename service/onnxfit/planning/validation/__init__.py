"""Divides the rows between training and validation, so that a model is measured on rows that it never saw."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from onnxfit.data import splits
from onnxfit.data.binding import column_like, columns_of, find_column
from onnxfit.data.lazy import Array
from onnxfit.data.windows.columns import Windows, windows_in
from onnxfit.errors import InvalidSpec
from onnxfit.planning.examples import Examples
from onnxfit.planning.validation import windows as in_time
from onnxfit.planning.validation.duplicates import units_of
from onnxfit.planning.validation.own_parts import OwnParts, names_in
from onnxfit.planning.validation.time_order import is_series, moments_of, time_column
from onnxfit.spec import JobSpec, Lbfgs, Validation

_FRACTION, _LEAST_FRACTION, _ROWS_ENOUGH = 0.2, 0.02, 2000
_FOLDS, _FOLDS_IN_TIME = 4, 3
_GROUPS_TO_TEST = 8  # fewer could hardly show any gain to be clear, and a single one never
# Folds cost a run each, so the more rows there are to hold out, the cheaper a job must be to get them.
_SECONDS_FOR_FOLDS = ((200, 120.0), (2000, 10.0))
_SECONDS_FOR_FOLDS_IN_TIME = 120.0  # without folds, the latest rows would never be learned
_MOST_ROWS_IN_FOLDS = 2**21  # even a short job would spend long on scoring them
_MOST_ROWS_IN_SOLVED_FOLDS = 10_000


@dataclass(frozen=True)
class RowSplit:
    """Which of a dataset's rows train and which are measured."""

    validation: Validation | None  # with every choice made
    train: Array
    held: Array | None = None
    folds: list[splits.Split] = field(default_factory=list)
    units: Array | None = None  # for each row, a number that it shares with its copies or its group


def divide(spec: JobSpec, own: OwnParts, is_automatic: bool, job_seconds: Callable[[], float]) -> RowSplit:
    """Split the rows as the spec asks, and choose what it leaves open. `job_seconds` estimates one run on all rows.

    Only the rows of the spec's `part` train, and any fraction or folds come out of them.
    """
    examples = own.only(spec.part, "part")
    validation = spec.split
    if spec.validation == "auto" and (is_automatic or spec.early_stopping or own.first_of("validation", "test")):
        validation = Validation()
    if validation is None or validation.dataset_id:
        return RowSplit(validation, examples.rows)

    has_spare_part = "validation" in own.names and "validation" not in names_in(spec.part)
    says_how_to_split = validation.group_by or validation.order_by or validation.by_time
    if has_spare_part and validation.needs_size and not says_how_to_split:
        validation = validation.model_copy(update={"part": "validation"})
    if validation.part:
        if validation.part in (names_in(spec.part) or ["train"]):
            raise InvalidSpec(f"`validation.part` is {validation.part!r}, which the job trains on.", "unknown_part")
        return RowSplit(validation, examples.rows, own.only(validation.part, "validation.part").rows)

    if windows := windows_in(examples.dataset):
        return _divide_windows(spec, validation, examples, windows, is_automatic, job_seconds)
    validation = _with_published_folds(validation, examples)
    validation = _with_time_order(validation, examples, is_automatic)
    validation = _with_whole_queries(validation, examples)
    couples_rows = any(term.couples_rows for term in examples.terms)
    if couples_rows and (validation.folds or validation.refit):
        raise InvalidSpec(
            "This loss compares all measured rows with each other, so one model must score them. Give `validation` a "
            "plain `fraction` or a dataset, with no `folds` or `refit`."
        )
    groups = _row_groups(validation, examples)
    distinct = int(np.count_nonzero(np.bincount(groups)))
    if validation.needs_size and is_automatic and distinct < 2:
        return RowSplit(None, examples.rows)
    validation = _with_size(spec, validation, examples, distinct, is_automatic, job_seconds)
    return _divided(validation, examples, groups, spec.seed)


def without_folds(validation: Validation) -> Validation:
    """The same kind of split, with the usual share of the rows held out."""
    return validation.model_copy(update={"folds": None, "refit": False, "fraction": _FRACTION})


def held_out(examples: Examples, seed: int) -> tuple[Examples, Examples]:
    """Split the examples into rows to train on and rows to measure on, in the usual proportion."""
    fraction = _usual_fraction(len(examples.rows))
    if windows := windows_in(examples.dataset):
        kept, held = _some(in_time.latest_of_each_series(windows, examples.rows, fraction), windows)[0]
    else:
        kept, held = splits.hold_out(units_of(examples), fraction, seed, _classes(examples))
    return replace(examples, rows=examples.rows[kept]), replace(examples, rows=examples.rows[held])


def _with_size(
    spec: JobSpec,
    validation: Validation,
    examples: Examples,
    distinct: int,
    is_automatic: bool,
    job_seconds: Callable[[], float],
) -> Validation:
    """Choose folds or a fraction where the spec gives neither. `distinct` counts the groups of rows."""
    if not validation.needs_size:
        return validation
    rows, size = len(examples.rows), {"fraction": _FRACTION}
    couples_rows = any(term.couples_rows for term in examples.terms)
    if is_automatic and isinstance(spec.optimizer, Lbfgs):
        size = _size_for_the_solver(validation, rows, distinct)
    # A job on boxes or masks is too long to repeat for each fold, and each image has many labels to measure.
    elif is_automatic and (spec.early_stopping or examples.are_annotated or couples_rows):
        size = {"fraction": _usual_fraction(rows)}
    elif is_automatic:
        size = _size(validation, rows, distinct, job_seconds)
    return validation.model_copy(update=size)


def _divide_windows(
    spec: JobSpec,
    validation: Validation,
    examples: Examples,
    windows: Windows,
    is_automatic: bool,
    job_seconds: Callable[[], float],
) -> RowSplit:
    """Hold out the latest windows of each series, or whole groups of them, with no target on both sides."""
    assert spec.window
    rows, may_go_without = examples.rows, is_automatic and validation.needs_size
    is_in_another_order = validation.order_by and validation.order_by not in columns_of(spec.window.order_by)
    if is_in_another_order or (validation.by_time is False and not validation.group_by):
        raise InvalidSpec(
            "Windows overlap, so the latest of each series are held out, by `window.order_by`. Leave `order_by` and "
            "`by_time` out of `validation`. Its `group_by` holds out whole series."
        )
    validation = validation.model_copy(update={"by_time": not validation.group_by, "order_by": None})
    if validation.group_by:
        groups = _row_groups(validation, examples)
        validation = _with_size(spec, validation, examples, int(groups.max()) + 1, is_automatic, job_seconds)
        parts = [
            in_time.sharing_no_target(windows, rows, each) for each in _splits(validation, examples, groups, spec.seed)
        ]
    else:
        validation = _with_size(spec, validation, examples, len(rows), is_automatic, job_seconds)
        if validation.folds:
            parts = in_time.folds_in_time(windows, rows, validation.folds)
        else:
            parts = in_time.latest_of_each_series(windows, rows, validation.fraction or _FRACTION)
    if may_go_without and not parts:
        return RowSplit(None, rows)
    if len(rows) < len(windows):
        parts = [(rows[kept], rows[held]) for kept, held in parts]
    parts = _some(parts, windows)
    if validation.folds or validation.refit:
        return RowSplit(validation, rows, folds=parts)
    return RowSplit(validation, *parts[0])


def _some(parts: list[splits.Split], windows: Windows) -> list[splits.Split]:
    if not parts:
        raise InvalidSpec(
            f"The table has {len(windows):,} windows, too few to hold some out and train on others that share no "
            "target with them. Add rows, or give `validation` a smaller `fraction`, a dataset or null.",
            "too_few_steps",
        )
    return parts


def _with_time_order(validation: Validation, examples: Examples, is_automatic: bool) -> Validation:
    """Settle `by_time` and `order_by`, looking for a time column or a series where the spec leaves them open."""
    if validation.order_by:
        return validation.model_copy(update={"by_time": True})
    may_be_by_time = validation.by_time
    if may_be_by_time is None:
        may_be_by_time = is_automatic and not validation.group_by
    if not may_be_by_time:
        return validation.model_copy(update={"by_time": False})
    column = time_column(examples)
    by_time = bool(validation.by_time or column or is_series(examples))
    return validation.model_copy(update={"by_time": by_time, "order_by": column})


def _with_published_folds(validation: Validation, examples: Examples) -> Validation:
    """Hold out whole folds of a table of clips. Their makers keep the cuts of one recording in one fold."""
    says_how = validation.group_by or validation.order_by or validation.by_time or validation.duplicates == "apart"
    name = column_like(examples.dataset, "fold")
    if says_how or not validation.needs_size or name is None or not examples.are_clips:
        return validation
    folds = examples.dataset.columns[name][examples.rows]
    if folds.dtype.kind not in "iu" or len(np.unique(folds)) < _FOLDS:
        return validation
    return validation.model_copy(update={"group_by": name})


def _with_whole_queries(validation: Validation, examples: Examples) -> Validation:
    """Keep the passages of a reranker's query on one side, unless the spec says how to split or there are few."""
    queries = next((term.queries for term in examples.terms if term.queries and term.queries.are_shared), None)
    if queries is None or validation.group_by or validation.by_time or validation.duplicates == "apart":
        return validation
    if len(np.unique(queries.numbers[examples.rows])) < _GROUPS_TO_TEST:
        return validation
    return validation.model_copy(update={"group_by": queries.column})


def _row_groups(validation: Validation, examples: Examples) -> Array:
    """Number the groups of rows that must stay on one side of the split. In time, a group is a moment."""
    if validation.group_by is not None:
        name = find_column(examples.dataset, validation.group_by, "validation.group_by")
        return splits.numbered(name, examples.dataset.columns[name][examples.rows], "group_by")
    if validation.order_by is not None:
        return moments_of(find_column(examples.dataset, validation.order_by, "validation.order_by"), examples)
    if validation.by_time:
        return np.arange(len(examples.rows))
    return _copies(validation, examples)


def _copies(validation: Validation, examples: Examples) -> Array:
    """Give each row a number, which its copies share if the spec keeps them together."""
    if validation.duplicates == "together":
        return units_of(examples)
    return np.arange(len(examples.rows))


def _size(validation: Validation, rows: int, distinct: int, job_seconds: Callable[[], float]) -> dict[str, float]:
    """Choose folds where rows are scarce and the runs are affordable, and otherwise a fraction to hold out."""
    if validation.by_time:
        folds, affordable = _FOLDS_IN_TIME, _SECONDS_FOR_FOLDS_IN_TIME if rows <= _MOST_ROWS_IN_FOLDS else 0
    else:
        folds = min(_FOLDS, distinct)
        affordable = next((seconds for most, seconds in _SECONDS_FOR_FOLDS if distinct <= most), 0)
    if affordable and job_seconds() <= affordable:
        return {"folds": folds}
    return {"fraction": _usual_fraction(rows)}


def _size_for_the_solver(validation: Validation, rows: int, distinct: int) -> dict[str, float]:
    """Choose folds or a fraction for L-BFGS. It fits all rows either way, as the held-out runs share its passes."""
    if rows > _MOST_ROWS_IN_SOLVED_FOLDS:
        return {"fraction": _usual_fraction(rows), "refit": True}
    if validation.by_time:
        return {"folds": _FOLDS_IN_TIME}
    return {"folds": min(_FOLDS, distinct)}


def _usual_fraction(rows: int) -> float:
    return round(min(_FRACTION, max(_LEAST_FRACTION, _ROWS_ENOUGH / rows)), 2)


def _divided(validation: Validation, examples: Examples, groups: Array, seed: int) -> RowSplit:
    """Make the split that a fully settled `validation` describes."""
    parts = _splits(validation, examples, groups, seed)
    measured = np.concatenate([held for _, held in parts])
    has_few_groups = validation.group_by and len(np.unique(groups[measured])) < _GROUPS_TO_TEST
    units = groups
    if validation.by_time or has_few_groups:
        units = _copies(validation, examples)
    if validation.by_time:
        parts = [(kept, _unseen(held, kept, units)) for kept, held in parts]
    rows = examples.rows
    parts = [(rows[kept], rows[held]) for kept, held in parts]
    by_row = np.zeros(rows[-1] + 1, units.dtype)
    by_row[rows] = units
    if validation.folds or validation.refit:
        return RowSplit(validation, rows, folds=parts, units=by_row)
    return RowSplit(validation, *parts[0], units=by_row)


def _splits(validation: Validation, examples: Examples, groups: Array, seed: int) -> list[splits.Split]:
    if validation.folds and validation.by_time:
        return splits.folds_in_time(groups, validation.folds)
    if validation.folds:
        return splits.folds(groups, validation.folds, seed, _classes(examples))
    assert validation.fraction is not None
    if validation.by_time:
        return [splits.hold_out_latest(groups, validation.fraction)]
    if validation.group_by:
        return [splits.hold_out_groups(groups, validation.fraction, seed)]
    return [splits.hold_out(groups, validation.fraction, seed, _classes(examples))]


def _unseen(held: Array, kept: Array, units: Array) -> Array:
    """Drop the held-out rows that are copies of a training row, unless that would leave none."""
    is_new = ~np.isin(units[held], units[kept])
    return held[is_new] if is_new.any() else held


def _classes(examples: Examples) -> Array | None:
    """Give the labels to stratify a split by, if some loss has one for each row."""
    return next((examples.labels(term) for term in examples.terms if term.labels_rows and term.target), None)
