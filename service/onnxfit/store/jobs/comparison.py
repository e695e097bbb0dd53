"""Compares the results of jobs. A score only competes with those that measure the same thing on the same rows.

That is decided from the jobs' resolved specs. Where those leave a doubt, the scores count as different.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import sqlalchemy as sa

from onnxfit.errors import NotFound
from onnxfit.schemas.companions import TOKENIZER_PARTS
from onnxfit.schemas.descriptions import Notice
from onnxfit.schemas.resources import Comparison, Contest, Job, ScoreComparison
from onnxfit.spec import JobSpec, Loss
from onnxfit.spec.losses import LOSS_KINDS
from onnxfit.store.blobs import references
from onnxfit.store.catalog import datasets, inputs
from onnxfit.store.jobs import records

_LOWER_IS_BETTER = ("loss", "mae", "rmse", "perplexity", "cer", "wer")
_MOST_TRAINING_ROWS_MEASURED = 10_000  # with more, a job measures a sample that depends on its seed
_LOSS_OPTIONS = {"kind", "weight", "reduction", "label_smoothing", "keep_noise"}
_DIFFERENCES = {
    "different_rows": "The jobs were measured on different rows. Their data or their `validation` differs, or the "
    "`seed` or the input columns that decide which rows are measured.",
    "different_targets": "The jobs have different targets or classes.",
    "different_losses": "The jobs have different losses, or different options for them.",
    "different_class_weights": "The jobs weight the classes differently.",
    "different_sample_weights": "The jobs weight the rows differently.",
}

Basis = dict[str, Any]  # what a score depends on besides the model, by the codes of `_DIFFERENCES`


def compare(tx: sa.Connection, ids: Sequence[str]) -> Comparison:
    """Compare the scores of these jobs. Ids that do not exist are listed as missing."""
    jobs, missing = [], []
    for id in dict.fromkeys(ids):
        try:
            jobs.append(records.get(tx, id))
        except NotFound:
            missing.append(id)

    entries: dict[str, list[tuple[str, float, Basis]]] = {}
    for job in jobs:
        if not job.result:
            continue
        measurement = _Measurement(tx, job)
        for name, value in job.result.after:
            if value is not None:
                entries.setdefault(name, []).append((job.id, value, measurement.basis_of(name)))
    scores = {name: _compare_score(name, score_entries) for name, score_entries in entries.items()}
    return Comparison(jobs=jobs, missing=missing, scores=scores)


def _compare_score(name: str, entries: list[tuple[str, float, Basis]]) -> ScoreComparison:
    """Group the jobs whose values of one score are comparable, and say what sets the groups apart."""
    bases: list[Basis] = []
    for _, _, basis in entries:
        if basis not in bases:
            bases.append(basis)
    contests = []
    for basis in bases:
        comparable = {id: value for id, value, own_basis in entries if own_basis == basis}
        contests.append(_contest(name, comparable))
    differences = []
    for code, detail in _DIFFERENCES.items():
        if any(basis.get(code) != bases[0].get(code) for basis in bases):
            differences.append(Notice(code=code, detail=detail))
    return ScoreComparison(groups=contests, differences=differences)


def _contest(name: str, values: dict[str, float]) -> Contest:
    """Find the best of these comparable values. If all are equal, none is the best."""
    lowest, highest = min(values.values()), max(values.values())
    best = lowest if name.partition("/")[0] in _LOWER_IS_BETTER else highest
    winners = [id for id, value in values.items() if value == best and lowest != highest]
    return Contest(job_ids=list(values), best_job_ids=winners)


class _Measurement:
    """How one job's scores were measured: on which rows, against which targets, and with which losses."""

    def __init__(self, tx: sa.Connection, job: Job) -> None:
        assert job.result
        self._tx = tx
        self._spec = job.spec
        self._result = job.result
        self._rows = self._rows_measured()

    def basis_of(self, score: str) -> Basis:
        """What a score depends on besides the model.

        A metric counts every row alike, whatever the loss, so only a loss depends on its formula and its weights.
        """
        losses = self._losses_behind(score)
        basis: Basis = {"different_rows": self._rows, "different_targets": [self._target(loss) for loss in losses]}
        if score.partition("/")[0] == "loss":
            basis["different_losses"] = [self._formula(loss) for loss in losses]
            basis["different_class_weights"] = [_class_weights(loss) for loss in losses]
            basis["different_sample_weights"] = self._spec.sample_weight
        return basis

    def _losses_behind(self, score: str) -> list[Loss]:
        """The losses whose targets a score was measured against.

        A metric's bare name belongs to the first loss that it fits. With several losses, it also appears as
        `metric/loss`.
        """
        losses = self._spec.losses
        if score == "loss" or len(losses) == 1:
            return losses
        own = [loss for loss in losses if score.partition("/")[2] == loss.name]
        fitting = [loss for loss in losses if f"{score}/{loss.name}" in self._result.after]
        return (own or fitting)[:1]

    def _rows_measured(self) -> dict[str, Any]:
        """Everything that decides which rows the job was measured on."""
        spec, split = self._spec, self._spec.split
        dataset_id = split.dataset_id if split and split.dataset_id else spec.dataset_id
        rows: dict[str, Any] = {"measured_on": self._result.measured_on, "data": self._content(dataset_id)}
        rows["part"] = split.part if split and (split.part or split.dataset_id) else spec.part
        if spec.missing == "drop":
            rows["columns_in_use"] = _input_columns(spec), [loss.target for loss in spec.losses], spec.sample_weight
        if split is None:
            if self._may_have_been_sampled(dataset_id):
                rows["seed"] = spec.seed
            return rows
        if split.dataset_id or split.part or (split.folds and not split.by_time):  # random folds hold out each row once
            return rows

        # With `refit`, the same rows are measured, by a run that never saw them.
        rows["measured_on"] = "validation"
        rows["split"] = split.model_dump(include={"fraction", "folds", "group_by", "order_by"})
        if not split.by_time:
            rows["seed"] = spec.seed
        if not split.by_time and not split.group_by:  # the split is stratified by class
            rows["classes"] = [loss.target for loss in spec.losses if loss.target_type == "classes"]
        if split.duplicates == "together" and not split.group_by:  # and the inputs tell which rows are copies
            rows["copies"] = _input_columns(spec)
        return rows

    def _may_have_been_sampled(self, dataset_id: str) -> bool:
        with suppress(NotFound):
            return datasets.get(self._tx, dataset_id).rows > _MOST_TRAINING_ROWS_MEASURED
        return True

    def _target(self, loss: Loss) -> dict[str, Any]:
        target: dict[str, Any] = {"columns": loss.target, "scale": loss.target_scale, "classes": _class_names(loss)}
        if loss.target_type == "tokens":  # the labels are the tokens themselves
            files = inputs.companions_of(self._tx, self._spec.model_id)
            tokenizer = {part: file.sha256 for part, file in files.items() if part in TOKENIZER_PARTS}
            target["tokens"] = self._spec.preprocess, tokenizer
        if loss.texts:  # the others are what is to be found for each anchor
            target["texts"] = loss.texts
        return target

    def _formula(self, loss: Loss) -> dict[str, Any]:
        """Everything that decides a loss's value for given outputs and targets, apart from the weights of rows and
        classes.
        """
        own_options = set(LOSS_KINDS[loss.kind].options) if loss.kind else set()
        formula = loss.model_dump(include=_LOSS_OPTIONS | own_options, exclude={"model_id"})
        formula["label_smoothing"] = loss.label_smoothing or None
        if loss.model_id:
            formula["graph"] = self._content(loss.model_id)
        if loss.kind == "output":
            formula["graph"] = self._content(self._spec.model_id), loss.output
        if loss.reduction == "sum" or loss.kind in ("output", "onnx"):  # a graph may sum over its batch too
            formula["batch"] = self._spec.batch_size, self._spec.accumulation
        return formula

    def _content(self, id: str) -> str:
        """Identify a model or dataset by its hash, since one file may be uploaded again for each job.

        One that was deleted has only its id left.
        """
        file = references.find(self._tx, id, references.FILE)
        return file.sha256 if file else id


def _input_columns(spec: JobSpec) -> set[str]:
    columns = {name for column, settings in spec.preprocess.items() for name in settings.columns_read(column)}
    for source in spec.inputs.values():
        if isinstance(source, str):
            columns.add(source)
        elif isinstance(source, list):
            columns.update(source)
    return columns


def _class_names(loss: Loss) -> set[str] | None:
    """The names of a loss's classes. It is None if they only have numbers, whether or not the spec lists those."""
    names = [str(label) for label in loss.classes or []]
    is_numbered = names == [str(number) for number in range(len(names))]
    return None if is_numbered else set(names)


def _class_weights(loss: Loss) -> dict[str, float] | None:
    """A loss's weights by class name, or None if it has none or all are 1.

    A resolved spec has them as a list, and two models may order their classes differently.
    """
    if not isinstance(weights := loss.class_weights, list) or set(weights) == {1}:
        return None
    return {str(name): weight for name, weight in zip(loss.classes or range(len(weights)), weights, strict=False)}
