"""Scores a model on examples: the torch module while it trains, and a file in onnxruntime."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from onnxfit.graph.reference_runner import ReferenceRunFailed, ReferenceRunner
from onnxfit.graph.stored import Array
from onnxfit.losses import build_loss
from onnxfit.losses.classification import ClassificationLoss
from onnxfit.losses.ctc import Ctc
from onnxfit.losses.detection import Detection
from onnxfit.planning.examples import Batch, Examples
from onnxfit.planning.metrics import ReportedMetric, is_of_a_ranking
from onnxfit.planning.plan import Plan
from onnxfit.runtime.batches import BatchedModule, run_reference
from onnxfit.runtime.interpreter import NodeFailed
from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.rounding import differ_by_rounding
from onnxfit.runtime.values import CPU, from_numpy, on_device, to_numpy
from onnxfit.schemas.descriptions import Breakdown, Scores
from onnxfit.spec import JobSpec
from onnxfit.system import liveness
from onnxfit.training.evaluation.average_precision import DetectionMetrics
from onnxfit.training.evaluation.entities import EntityMetrics
from onnxfit.training.evaluation.joined_batches import steps_to_join
from onnxfit.training.evaluation.length_groups import in_length_groups, order_by_length
from onnxfit.training.evaluation.metrics import ClassificationMetrics, FrameRegressionMetrics, RegressionMetrics
from onnxfit.training.evaluation.pooled_rows import PooledRows
from onnxfit.training.evaluation.ranking import RankingMetrics
from onnxfit.training.evaluation.segmentation import SegmentationMetrics
from onnxfit.training.evaluation.single_rows import row_by_row
from onnxfit.training.evaluation.transcripts import TranscriptMetrics
from onnxfit.training.objective.forward import Network, forward
from onnxfit.training.objective.tally import CurveLayout, RunningMeans
from onnxfit.training.row_independence import rows_are_independent

Metrics = ClassificationMetrics | DetectionMetrics | RegressionMetrics | TranscriptMetrics
_ROUNDING = 1e-5  # of an output's scale


class ScoreSummary(NamedTuple):
    """The three numbers that decisions in training go by. The last two are NaN for a loss that has no such measure."""

    loss: float
    skill: float  # 1 for a perfect model, and 0 for one as good as a constant guess
    quality: float  # the accuracy, Dice, R² or the like

    @property
    def is_exact(self) -> bool:
        """Whether only rounding is left to gain."""
        return self.skill > 1 - 1e-10


@dataclass(frozen=True)
class Measurement:
    """A model's scores on some rows, with the detail that comparing two models needs."""

    scores: dict[str, float]  # the loss, and each reported metric
    metrics: dict[str, Metrics]  # by the name of their loss
    row_losses: Array  # each row's part of the loss
    row_hits: Array | None  # how many of each row's labels or characters are right, or its ranking's score
    rankings: Sequence[RankingMetrics] = ()

    def summary(self) -> ScoreSummary:
        """Average the skill and the quality over the losses that have them."""
        skills = [metrics.skill() for metrics in self.metrics.values()]
        qualities = [metrics.quality() for metrics in self.rankings or self.metrics.values()]
        skill, quality = (float(np.mean(each)) if each else math.nan for each in (skills, qualities))
        return ScoreSummary(self.scores["loss"], skill, quality)

    def no_better_than_a_constant(self) -> list[str]:
        """The losses on which always giving the same answer would do as well."""
        return [name for name, each in self.metrics.items() if not each.beats_a_constant()]

    def far_off(self) -> list[str]:
        """The losses on which the model does far worse than a constant guess."""
        return [name for name, each in self.metrics.items() if each.is_far_off()]

    def finite_scores(self) -> Scores:
        """Return the scores for JSON, with None for those that are not finite."""
        return Scores.model_validate(
            {name: each if math.isfinite(each) else None for name, each in self.scores.items()}
        )

    def breakdown(self) -> Breakdown:
        """Return the details of the first regression and of the first classification."""
        breakdown = Breakdown()
        for metrics in reversed(self.metrics.values()):  # so that the first of each kind stays
            if isinstance(metrics, RegressionMetrics):
                breakdown.predictions = metrics.predictions()
            elif isinstance(metrics, DetectionMetrics):
                breakdown.per_class, breakdown.confusion = metrics.per_class(), None
            elif isinstance(metrics, ClassificationMetrics):
                breakdown.per_class = metrics.per_class()
                breakdown.confusion = None if metrics.confusion is None else metrics.confusion.tolist()
        return breakdown


def by_module(module: OnnxModule, examples: Examples) -> Network:
    """Wrap the torch module as a `Network` whose inputs are arrays."""
    network = BatchedModule(module, examples.binding)

    @torch.no_grad()
    def run(inputs: Mapping[str, Array], rows: int) -> Mapping[str, Tensor]:
        tensors = on_device(list(inputs.values()), module.options.device)
        return network(dict(zip(inputs, tensors, strict=True)), rows)

    return run


def by_reference(runner: ReferenceRunner, examples: Examples) -> Network:
    """Wrap a file in onnxruntime as a `Network` whose inputs are arrays."""

    def run(inputs: Mapping[str, Array], rows: int) -> Mapping[str, Tensor]:
        outputs = run_reference(runner, examples.binding, inputs, rows)
        return {name: from_numpy(np.asarray(values)) for name, values in outputs.items()}

    if runner.rounds_by_batch:
        return row_by_row(run, examples)
    return in_length_groups(run, examples)


def evaluate_module(
    plan: Plan, module: OnnxModule, examples: Examples, known_to_join: int | None = None
) -> Measurement:
    """Score the torch module on these examples. `known_to_join` is from `steps_known_to_join`."""
    scorer = Scorer(plan.spec, plan.reported, examples, module.options.device)
    if known_to_join:
        scorer.add_unchecked(by_module(module, examples), examples, known_to_join)
    else:
        scorer.add(by_module(module, examples), examples, steps_to_join(plan, module, examples))
    return scorer.measured()


def steps_known_to_join(plan: Plan, module: OnnxModule) -> int | None:
    """Find out once, for a job that scores its weights many times, how many steps' rows may make one batch.

    Returns None if the present weights cannot tell, since they give every row the same output.
    """
    examples, step_rows = plan.train, plan.spec.batch_size * plan.spec.accumulation
    joined = steps_to_join(plan, module, examples, fewest=2)
    if joined == 1:
        return None
    scorer, network = Scorer(plan.spec, {}, examples, module.options.device), by_module(module, examples)
    outputs = scorer.outputs(network, examples, next(examples.in_order(step_rows)))
    if any((values == values[:1]).all() for values in outputs.values()):
        return None
    return joined if scorer.may_join(network, examples, joined * step_rows) else 1


def evaluate_file(plan: Plan, module: OnnxModule, runner: ReferenceRunner, examples: Examples) -> Measurement:
    """Score a file on these examples. `module` only tells how large a batch may be."""
    joined = steps_to_join(plan, module, examples)
    return evaluate(plan.spec, plan.reported, by_reference(runner, examples), examples, CPU, joined)


def evaluate(
    spec: JobSpec,
    reported: dict[str, ReportedMetric],
    network: Network,
    examples: Examples,
    device: torch.device = CPU,
    joined: int = 1,
) -> Measurement:
    """Score any network on these examples, with `joined` steps' rows in a batch."""
    scorer = Scorer(spec, reported, examples, device)
    scorer.add(network, examples, joined)
    return scorer.measured()


class Scorer:
    """Adds up the scores of all of `examples`. They may come in parts, each with a model of its own, as folds do."""

    def __init__(
        self, spec: JobSpec, reported: dict[str, ReportedMetric], examples: Examples, device: torch.device = CPU
    ) -> None:
        self._spec, self._reported, self._terms, self._device = spec, reported, examples.terms, device
        self._losses = [build_loss(term, device) for term in examples.terms]
        self._means = RunningMeans(len(self._losses))
        self._row_losses: list[Array] = []  # each is [losses, rows]
        self._row_hits: list[Array] = []
        self._metrics: dict[int, Metrics] = {}
        self._pooled: dict[int, PooledRows] = {}  # for the losses whose rows are scored together
        for index, loss in enumerate(self._losses):
            names = {metric.metric for metric in reported.values() if metric.term == index} - {"loss"}
            term, of_rankings = loss.term, set(filter(is_of_a_ranking, names))
            if term.couples_rows or of_rankings or (term.queries and term.queries.are_shared):
                self._pooled[index] = PooledRows(loss)
            names -= of_rankings
            if isinstance(loss, ClassificationLoss):
                kind = EntityMetrics if term.tags_entities else ClassificationMetrics
                self._metrics[index] = (SegmentationMetrics if term.segments else kind)(loss, names)
            elif isinstance(loss, Detection):
                self._metrics[index] = DetectionMetrics(loss)
            elif isinstance(loss, Ctc):
                self._metrics[index] = TranscriptMetrics(loss)
            elif names or loss.term.is_regression:
                of_errors = FrameRegressionMetrics if term.on_frames else RegressionMetrics
                self._metrics[index] = of_errors(len(examples.rows))

    def add(self, network: Network, examples: Examples, joined: int = 1) -> None:
        """Score these rows as if in batches of the job's size, since a summed loss or the graph's own depends on it.

        `joined` steps make one batch, unless the model's outputs show that its rows affect each other.
        """
        step_rows = self._spec.batch_size * self._spec.accumulation
        if joined > 1 and not self.may_join(network, examples, joined * step_rows):
            joined = 1
        self.add_unchecked(network, examples, joined)

    def add_unchecked(self, network: Network, examples: Examples, joined: int) -> None:
        """Do what `add` does, where it is known that `joined` steps may make one batch.

        Padded rows are batched by length, where that changes no score.
        """
        order = order_by_length(examples)
        if order is None:
            order = np.arange(len(examples.rows))
        first, places = len(self._row_losses), order.argsort()
        self._add_in_order(network, replace(examples, rows=examples.rows[order]), joined)
        row_losses = np.hstack(self._row_losses[first:])[:, places]
        row_hits = np.concatenate(self._row_hits[first:])[places]
        for index, pooled in self._pooled.items():
            losses, credit = pooled.score(examples, places)
            if losses is not None:
                row_losses[index] = losses
                self._means.sums[0, index] += losses.sum()
            if credit is not None:  # a ranking says more than whether each score lies on the right side of 0
                row_hits = credit
        self._row_losses[first:], self._row_hits[first:] = [row_losses], [row_hits]

    @torch.no_grad()
    def _add_in_order(self, network: Network, examples: Examples, joined: int) -> None:
        losses, size = self._losses, self._spec.batch_size
        step_rows = size * self._spec.accumulation
        summed = np.array([loss.spec.reduction == "sum" for loss in losses])
        rows_done = 0
        # A step's loss is summed over all its batches, so it is the steps that a mean of sums is taken over.
        for arrays in _in_steps(examples, step_rows, joined, bool(summed.any())):
            sums, rows = np.zeros((2, len(losses))), len(arrays[0])
            at_once = rows if rows > step_rows else size  # joined steps make one batch
            for start in range(0, rows, at_once):
                liveness.tick()
                liveness.count_rows(rows_done + start, len(examples.rows))
                sums += self._add_batch(network, examples, [array[start : start + at_once] for array in arrays])
            rows_done += rows
            totals = zip(losses, sums.T, strict=True)
            sums[0] = [float(loss.reduced(*torch.from_numpy(pair))) for loss, pair in totals]
            sums[0, summed] /= max(1, rows // step_rows)
            self._means.add(sums[None])

    def measured(self) -> Measurement:
        """Return the scores of all the rows that were added."""
        means, metrics = self._means.means(), self._metrics
        scores = {"loss": float(CurveLayout(self._terms, []).named(means)["train/loss"])}
        for name, reported in self._reported.items():
            if reported.metric == "loss":
                scores[name] = float(means[reported.term])
            elif is_of_a_ranking(reported.metric):
                scores[name] = self._pooled[reported.term].metrics.score(reported.metric)
            else:
                scores[name] = metrics[reported.term].score(reported.metric)
        shares = np.array([term.spec.weight for term in self._terms]) / self._means.sums[1].clip(1e-30)
        with np.errstate(invalid="ignore"):
            row_losses = shares @ np.hstack(self._row_losses)
        row_hits = None
        rankings = [pooled.metrics for pooled in self._pooled.values() if pooled.ranks]
        if rankings or any(term.classifies or term.frame_axis is not None for term in self._terms):
            row_hits = np.concatenate(self._row_hits)
        by_name = {self._terms[index].name: of_loss for index, of_loss in metrics.items()}
        return Measurement(scores, by_name, row_losses, row_hits, rankings)

    def _batch(self, examples: Examples, arrays: list[Array]) -> Batch[Any]:
        """Lay out a batch, with its targets and weights on the device. The inputs stay arrays, for the network."""

        def moved(array: Array | None) -> Any:
            return None if array is None else on_device([array], self._device)[0]

        batch = examples.batch(examples.unpadded(arrays))
        return replace(batch, targets=list(map(moved, batch.targets)), weights=moved(batch.weights))

    @torch.no_grad()
    def outputs(self, network: Network, examples: Examples, arrays: list[Array]) -> dict[str, Array]:
        """The output of each loss for one flat batch."""
        compared = forward(network, self._losses, self._batch(examples, arrays))
        return {term.name: to_numpy(output) for term, (output, _) in zip(self._terms, compared, strict=True)}

    def may_join(self, network: Network, examples: Examples, rows: int) -> bool:
        """Whether so many rows at once give the same outputs as they do in batches of the job's size."""
        outputs = partial(self.outputs, network, examples)
        try:
            return rows_are_independent(outputs, next(examples.in_order(rows)), _same_outputs, self._spec.batch_size)
        except (ReferenceRunFailed, NodeFailed):
            return False

    def _add_batch(self, network: Network, examples: Examples, arrays: list[Array]) -> Array:
        """Score one batch. Returns [2, losses]: each loss's total, and the denominator of its mean."""
        batch = self._batch(examples, arrays)
        compared = forward(network, self._losses, batch)
        row_losses, counts = [], []
        hits = np.zeros(batch.rows)
        for index, (loss, (output, target)) in enumerate(zip(self._losses, compared, strict=True)):
            metrics = self._metrics.get(index)
            if index in self._pooled:
                self._pooled[index].keep(output, target, batch.weights)
            if loss.couples_rows:  # its loss waits for all rows
                row_losses.append(np.zeros(batch.rows))
            else:
                row_losses.append(loss.by_row(output, target, batch.weights).double().cpu().numpy())
            counts.append(float(loss.count(target, batch.weights, batch.rows)))
            if isinstance(metrics, ClassificationMetrics | TranscriptMetrics) and target is not None:
                hits += metrics.add(output, target)
            elif metrics and target is not None:
                metrics.add(output, target)
        self._row_losses.append(np.stack(row_losses))
        if batch.weights is not None:
            hits = hits * batch.weights.cpu().numpy()
        self._row_hits.append(hits)
        return np.array([self._row_losses[-1].sum(axis=1), counts])


def _in_steps(examples: Examples, step_rows: int, joined: int, only_whole: bool) -> Iterator[list[Array]]:
    """Yield the rows of up to `joined` steps at a time. With `only_whole`, a short last step comes alone."""
    end = len(examples.rows)
    if joined > 1 and only_whole:
        end -= end % step_rows
    for rows in np.split(examples.rows, [end]):
        yield from replace(examples, rows=rows).in_order(joined * step_rows)


def _same_outputs(actual: Array, expected: Array) -> bool:
    """Whether two batches' outputs differ only by rounding."""
    return differ_by_rounding(actual, expected, _ROUNDING)
