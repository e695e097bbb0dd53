"""Which metrics a job reports, and on which loss each is measured."""

import math
from dataclasses import dataclass

import numpy as np

from onnxfit.errors import InvalidSpec, listed
from onnxfit.losses import loss_class
from onnxfit.planning.examples import Examples
from onnxfit.spec import JobSpec
from onnxfit.targets.terms import LossTerm

_MOST_SCORES_RANKED = 2**25  # AUC sorts them all, so they must fit in memory
_LOWER_IS_BETTER = ("loss", "mae", "rmse", "perplexity", "cer", "wer")


@dataclass(frozen=True)
class ReportedMetric:
    """A metric of one loss."""

    metric: str
    term: int  # its place among the losses


def gain(name: str, before: float, after: float) -> float:
    """Compute how much the metric called `name` improved. It is negative if the metric got worse."""
    if name.partition("/")[0] in _LOWER_IS_BETTER:
        return before - after
    return after - before


def choose_metrics(spec: JobSpec, terms: list[LossTerm], rows: int) -> tuple[list[str], dict[str, ReportedMetric]]:
    """Choose a job's metrics. Returns the value for the spec's `metrics`, and every reported score by its name.

    A metric's bare name is for the first loss that it fits. With several losses, each also has `<metric>/<its name>`.
    """
    watched = _watched(spec)
    chosen = spec.metrics
    if chosen is None:
        chosen = [name for term in terms for name in _usual(term, rows)]
    chosen = list(dict.fromkeys([*chosen, *(name.partition("/")[0] for name in watched)]))
    reported = {}
    for metric in dict.fromkeys([*chosen, "loss"]):
        fitting = [at for at, term in enumerate(terms) if metric == "loss" or _fits(metric, term, rows)]
        if not fitting:
            usual = listed(dict.fromkeys(["loss", *(name for term in terms for name in _usual(term, rows))]))
            raise InvalidSpec(f"The metric {metric!r} does not fit this job's loss and data. These do: {usual}.")
        if metric != "loss":
            reported[metric] = ReportedMetric(metric, fitting[0])
        if len(terms) > 1:
            reported |= {f"{metric}/{terms[at].name}": ReportedMetric(metric, at) for at in fitting}
    if unknown := set(watched) - {"loss", *reported}:
        raise InvalidSpec(f"The job has no metric {listed(sorted(unknown))}. It has {listed(['loss', *reported])}.")
    return [name for name in chosen if name != "loss"], reported


def check_watched(spec: JobSpec, reported: dict[str, ReportedMetric], examples: Examples) -> None:
    """Refuse a metric of `require` or `early_stopping` that is undefined because the measured target is constant."""
    for name in _watched(spec):
        if name not in reported or reported[name].metric not in ("auc", "r2"):
            continue
        if _has_constant_target(examples.terms[reported[name].term], examples):
            raise InvalidSpec(
                f"{name!r} is not defined: the {len(examples.rows)} rows that it is measured on all have the same "
                "target. Validate on more rows, or watch another metric."
            )


def top_k(metric: str) -> int | None:
    """Read k from a name such as `top_5_accuracy`. None for any other metric."""
    k = metric.removeprefix("top_").removesuffix("_accuracy")
    return int(k) if k.isdecimal() and metric == f"top_{int(k)}_accuracy" else None


def is_of_a_ranking(metric: str) -> bool:
    """Whether a metric is about the order of rows, and so cannot be added up batch by batch."""
    return metric in ("mrr", "spearman") or metric.startswith(("recall_at_", "ndcg_at_"))


def _watched(spec: JobSpec) -> list[str]:
    """List the metrics that decide something: those of `require` and `early_stopping`."""
    return [rule.metric for rule in (*spec.require, spec.early_stopping) if rule]


def _has_constant_target(term: LossTerm, examples: Examples) -> bool:
    assert term.target is not None
    first = term.target.take(examples.dataset, examples.rows[:1])
    if not (first == first.flat[0]).all():
        return False
    parts = np.array_split(examples.rows, 1 + len(examples.rows) * first.size // 2**22)  # to bound the memory
    return all((term.target.take(examples.dataset, rows) == first).all() for rows in parts)


def _usual(term: LossTerm, rows: int) -> list[str]:
    names = loss_class(term).usual_metrics(term)
    if term.tags_entities:
        names = ["entity_f1", *names]
    if term.queries and term.queries.are_shared:
        names = ["ndcg_at_10", "mrr", "recall_at_1", *names]
    return [name for name in names if _fits(name, term, rows)]


def _fits(metric: str, term: LossTerm, rows: int) -> bool:
    if metric == "spearman":
        return term.spec.kind == "cosent"
    if is_of_a_ranking(metric):
        return term.spec.kind == "contrastive" or term.queries is not None
    if metric in ("cer", "wer"):
        return term.spec.kind == "ctc"
    if metric == "entity_f1":
        return term.tags_entities
    if metric in ("map50", "map"):
        return term.spec.kind == "detection"
    if metric in ("mae", "rmse", "r2"):
        same_shape = getattr(term.target, "row_shape", None) == term.row_shape
        return term.target is not None and same_shape and not term.classifies
    if metric == "auc":
        return term.classifies and rows * math.prod(term.row_shape or ()) <= _MOST_SCORES_RANKED
    if metric in ("dice", "iou"):
        return term.classifies and not term.labels_rows
    if metric in ("accuracy", "f1"):
        return term.classifies
    return term.class_axis is not None and (
        (metric == "perplexity" and not term.soft_labels) or top_k(metric) is not None
    )
