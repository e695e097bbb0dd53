"""Notices data that does not belong to the model, and names the cause and the fix.

Drift and untrained models must train, so a poor score is never enough. Each check needs evidence of its own cause: the
data itself, a scaler's stored statistics, or a simple repair under which the model does better than chance allows.
"""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from onnxfit.data.columns import open_dataset
from onnxfit.data.windows.columns import windows_in
from onnxfit.errors import InvalidSpec
from onnxfit.graph.files import OnnxFile
from onnxfit.planning.examples import Examples
from onnxfit.planning.mismatch.evidence import Evidence
from onnxfit.planning.mismatch.ids import id_columns, id_for_a_feature
from onnxfit.planning.mismatch.order import order_by_skill, order_by_statistics
from onnxfit.planning.mismatch.sample import Sample, SampleScorer, affordable_rows
from onnxfit.planning.mismatch.scalers import stored_statistics
from onnxfit.planning.mismatch.scaling import scaled_twice, scaler_left_outside
from onnxfit.planning.mismatch.targets import transformed_target
from onnxfit.planning.mismatch.totals import find_totals
from onnxfit.planning.mismatch.windows import order_in_a_window
from onnxfit.planning.plan import Plan
from onnxfit.schemas.descriptions import Notice
from onnxfit.spec import JobSpec
from onnxfit.targets.terms import LossTerm

_CODE = "data_mismatch"
_IN_VALIDATION = "In the validation dataset: "
_FEWEST_ROWS = 12
_MOST_OUTPUTS = 1024
_MOST_IDS_TRIED = 3
# What a total's label, its gaps and its size are refused as.
_ABOUT_CELLS = ("type_mismatch", "missing_values", "unknown_class", "bad_target", "lossy_cast", "bad_index")


def check_data_belongs(plan: Plan, files: Mapping[str, Path]) -> list[Notice]:
    """Refuse data that does not belong to the model, or warn of it if the spec says to train all the same."""
    detail = next(_findings(plan, files), None)
    if detail is None:
        return []
    if plan.spec.mismatch == "train":
        return [Notice(code=_CODE, detail=detail)]
    raise InvalidSpec(f'{detail} To train on the data as it is, give "mismatch": "train".', _CODE)


def explain_refusal(
    refusal: InvalidSpec, spec: JobSpec, files: Mapping[str, Path], make_plan: Callable[[JobSpec], Plan]
) -> InvalidSpec:
    """Name the cause of a refusal to plan a job, if that is a row of totals or a surplus id."""
    if refusal.code in _ABOUT_CELLS and spec.mismatch == "error":
        for prefix, dataset_id in _datasets(spec):
            if totals := find_totals(open_dataset(files[dataset_id])):
                return InvalidSpec(f"{prefix}{totals.detail} As it is, the data is refused: {refusal.detail}", _CODE)
    if refusal.code == "shape_mismatch" and (ids := _surplus_ids(spec, files, make_plan)):
        ignore = json.dumps([*spec.ignore, *ids], ensure_ascii=False)
        detail = (
            f"The data has more columns than the model has features. The column {ids[0]!r} looks like an id, as it "
            f'differs in each row. The columns fit with "ignore": {ignore}.'
        )
        return InvalidSpec(detail, _CODE if spec.mismatch == "error" else refusal.code)
    return refusal


def _surplus_ids(spec: JobSpec, files: Mapping[str, Path], make_plan: Callable[[JobSpec], Plan]) -> list[str]:
    """Find id columns without which the job can be planned, by trying to plan it."""
    dataset = open_dataset(files[spec.dataset_id])
    ids = [name for name in id_columns(dataset) if name not in spec.ignore][:_MOST_IDS_TRIED]
    for count in range(1, len(ids) + 1):
        try:
            make_plan(spec.model_copy(update={"ignore": [*spec.ignore, *ids[:count]]}))
        except InvalidSpec:
            continue
        return ids[:count]
    return []


def _datasets(spec: JobSpec) -> Iterator[tuple[str, str]]:
    """Yield the id of each of the job's datasets, after the prefix for messages about it."""
    yield "", spec.dataset_id
    if spec.split and spec.split.dataset_id:
        yield _IN_VALIDATION, spec.split.dataset_id


def _findings(plan: Plan, files: Mapping[str, Path]) -> Iterator[str]:
    """Yield a description of each mismatch, lazily, since only the first is reported."""
    spec = plan.spec
    parts = [plan.train.new]
    if plan.validation and plan.validation.dataset is plan.train.dataset:
        is_used = np.zeros(plan.train.dataset.rows, bool)  # `np.union1d` takes many seconds on millions of rows
        is_used[plan.train.new.rows] = is_used[plan.validation.rows] = True
        parts = [replace(plan.train.new, rows=np.flatnonzero(is_used))]
    elif plan.validation:
        parts.append(plan.validation)
    for examples, (prefix, dataset_id) in zip(parts, _datasets(spec), strict=False):
        totals = None if spec.window else find_totals(open_dataset(files[dataset_id]))
        if totals and totals.is_in(examples):
            yield prefix + totals.detail
        # Wrong data overflows, and a constant column has no spread to divide by. Each check takes NaN for no evidence.
        with np.errstate(all="ignore"):
            detail = _first_finding(plan.model, examples, keeps_weights=spec.init == "keep" and not spec.head)
        if detail:
            yield prefix + detail


def _first_finding(model: OnnxFile, examples: Examples, keeps_weights: bool) -> str | None:
    # The rows are shuffled, since a search takes the first ones. The job's seed has no say in the verdict.
    random = np.random.default_rng(0)
    count = min(affordable_rows(model, examples), len(examples.rows))
    if count < _FEWEST_ROWS:
        return None
    examples = replace(examples, rows=random.choice(examples.rows, count, replace=False))
    terms = []
    if keeps_weights:  # the scores of a model that is about to lose its weights show nothing
        terms = [term for term in examples.terms if _can_be_scored(term)]
    samples = [Sample(model, examples, SampleScorer(model, examples, term)) for term in terms]
    for sample in samples or [Sample(model, examples, None)]:
        if sample.rows >= _FEWEST_ROWS and (detail := _examine(sample)):
            return detail
    return None


def _can_be_scored(term: LossTerm) -> bool:
    """Tell whether the loss compares one label, or a few numbers, for each row."""
    if term.is_regression or (term.uses_sigmoids and not term.pixels):
        return term.spec.weight > 0 and math.prod(term.row_shape or ()) <= _MOST_OUTPUTS
    return term.spec.weight > 0 and term.labels_rows


def _examine(sample: Sample) -> str | None:
    """Run the checks on one sample, and describe the first mismatch."""
    evidence = None
    if sample.scorer and sample.truth.var(axis=0).any():
        evidence = Evidence(sample)
    if windows_in(sample.examples.dataset):  # the checks of single columns would take each step for one
        return order_in_a_window(evidence) if evidence else None
    stored = stored_statistics(sample)
    for by_statistics in (id_for_a_feature, order_by_statistics, scaled_twice):
        if detail := by_statistics(sample, stored, evidence):
            return detail
    if evidence is None or (evidence.term.classifies and not sample.feeds):
        return None
    if not stored and (detail := scaler_left_outside(evidence)):
        return detail
    return transformed_target(evidence, stored) or order_by_skill(evidence, stored)
