"""Scores a model on examples: the torch module while it trains, and a file through the judge."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from onnxfit.graph.reference_runner import ReferenceRunFailed, ReferenceRunner
from onnxfit.graph.stored import Array
from onnxfit.losses import build_loss
from onnxfit.losses.classification import ClassificationLoss
from onnxfit.planning.examples import Batch, Examples
from onnxfit.planning.metrics import ReportedMetric
from onnxfit.planning.plan import Plan
from onnxfit.runtime.batches import BatchedModule, run_reference
from onnxfit.runtime.interpreter import NodeFailed
from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.values import CPU, from_numpy, on_device, to_numpy
from onnxfit.schemas.descriptions import Breakdown, Scores
from onnxfit.spec import JobSpec
from onnxfit.system import liveness
from onnxfit.training.evaluation.joined_batches import steps_to_join
from onnxfit.training.evaluation.metrics import Classification, Regression
from onnxfit.training.objective.forward import Network, forward
from onnxfit.training.objective.tally import CurveLayout, RunningMeans
from onnxfit.training.row_independence import rows_are_independent


class Summary(NamedTuple):
    """What decisions in training go by. The last two are NaN for a loss that has no such measure."""

    loss: float
    skill: float  # 1 for a perfect model, and 0 for one as good as a constant guess
    quality: float  # the accuracy or R²

    @property
    def is_exact(self) -> bool:
        """Whether only rounding is left to gain."""
        return self.skill > 1 - 1e-10


@dataclass(frozen=True)
class Measurement:
    scores: dict[str, float]  # the loss, and each metric
    gatherers: dict[str, Classification | Regression]  # by the name of their loss
    row_losses: Array  # each row's part of the loss
    row_hits: Array | None  # how many of each row's labels are right, if any loss classifies

    def summary(self) -> Summary:
        gatherers = self.gatherers.values()
        skills = [each.skill() for each in gatherers]
        qualities = [each.skill() if isinstance(each, Regression) else each.score("accuracy") for each in gatherers]
        if not gatherers:
            return Summary(self.scores["loss"], math.nan, math.nan)
        return Summary(self.scores["loss"], float(np.mean(skills)), float(np.mean(qualities)))

    def no_better_than_a_constant(self) -> list[str]:
        """The losses on which always giving the same answer would do as well."""
        return [name for name, each in self.gatherers.items() if not each.beats_a_constant()]

    def far_off(self) -> list[str]:
        """The losses on which the model does far worse than a constant guess."""
        return [name for name, each in self.gatherers.items() if each.is_far_off()]

    def finite_scores(self) -> Scores:
        return Scores.model_validate(
            {name: each if math.isfinite(each) else None for name, each in self.scores.items()}
        )

    def breakdown(self) -> Breakdown:
        found = Breakdown()
        for each in reversed(self.gatherers.values()):  # so that the first of each kind stays
            if isinstance(each, Regression):
                found.predictions = each.predictions()
            else:
                found.per_class = each.per_class()
                found.confusion = None if each.confusion is None else each.confusion.tolist()
        return found


def by_module(module: OnnxModule, examples: Examples) -> Network:
    """Run the torch module on inputs that are arrays."""
    network = BatchedModule(module, examples.binding)

    @torch.no_grad()
    def run(inputs: Mapping[str, Array], rows: int) -> Mapping[str, Tensor]:
        tensors = on_device(list(inputs.values()), module.options.device)
        return network(dict(zip(inputs, tensors, strict=True)), rows)

    return run


def by_reference(judge: ReferenceRunner, examples: Examples) -> Network:
    """Run the file, in onnxruntime, on inputs that are arrays."""

    def run(inputs: Mapping[str, Array], rows: int) -> Mapping[str, Tensor]:
        found = run_reference(judge, examples.binding, inputs, rows)
        return {name: from_numpy(np.asarray(values)) for name, values in found.items()}

    return run


def evaluate_module(plan: Plan, module: OnnxModule, examples: Examples) -> Measurement:
    joined = steps_to_join(plan, module, examples)
    return evaluate(plan.spec, plan.reported, by_module(module, examples), examples, module.options.device, joined)


def evaluate_file(plan: Plan, module: OnnxModule, judge: ReferenceRunner, examples: Examples) -> Measurement:
    """`module` only tells how large a batch may be."""
    joined = steps_to_join(plan, module, examples)
    return evaluate(plan.spec, plan.reported, by_reference(judge, examples), examples, CPU, joined)


def evaluate(
    spec: JobSpec,
    reported: dict[str, ReportedMetric],
    network: Network,
    examples: Examples,
    device: torch.device = CPU,
    joined: int = 1,
) -> Measurement:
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
        self._tally = RunningMeans(len(self._losses))
        self._row_losses: list[Array] = []  # each is [losses, rows]
        self._row_hits: list[Array] = []
        self._gatherers: dict[int, Classification | Regression] = {}
        for at, loss in enumerate(self._losses):
            metrics = {each.metric for each in reported.values() if each.term == at} - {"loss"}
            if isinstance(loss, ClassificationLoss):
                self._gatherers[at] = Classification(loss, metrics)
            elif metrics or loss.term.is_regression:
                self._gatherers[at] = Regression(len(examples.rows))

    @torch.no_grad()
    def add(self, network: Network, examples: Examples, joined: int = 1) -> None:
        """Score these rows as if in batches of the job's size, since a summed loss or the graph's own depends on it.

        `joined` steps make one batch, unless the model's outputs show that its rows affect each other.
        """
        losses, size = self._losses, self._spec.batch_size
        step_rows = size * self._spec.accumulation
        if joined > 1 and not self._may_join(network, examples, joined * step_rows):
            joined = 1
        summed = np.array([loss.spec.reduction == "sum" for loss in losses])
        # A step's loss is summed over all its batches, so it is the steps that a mean of sums is taken over.
        for arrays in _in_steps(examples, step_rows, joined):
            sums, rows = np.zeros((2, len(losses))), len(arrays[0])
            at_once = rows if rows > step_rows else size
            for start in range(0, rows, at_once):
                liveness.tick()
                sums += self._add_batch(network, examples, [array[start : start + at_once] for array in arrays])
            totals = zip(losses, sums.T, strict=True)
            sums[0] = [float(loss.reduced(*torch.from_numpy(pair))) for loss, pair in totals]
            sums[0, summed] /= max(1, rows // step_rows)
            self._tally.add(sums[None])

    def measured(self) -> Measurement:
        means, gatherers = self._tally.means(), self._gatherers
        scores = {"loss": float(CurveLayout(self._terms, []).named(means)["train/loss"])}
        for name, each in self._reported.items():
            scores[name] = float(means[each.term]) if each.metric == "loss" else gatherers[each.term].score(each.metric)
        shares = np.array([term.spec.weight for term in self._terms]) / self._tally.sums[1].clip(1e-30)
        with np.errstate(invalid="ignore"):
            row_losses = shares @ np.hstack(self._row_losses)
        row_hits = np.concatenate(self._row_hits) if any(term.classifies for term in self._terms) else None
        return Measurement(scores, {self._terms[at].name: each for at, each in gatherers.items()}, row_losses, row_hits)

    def _batch(self, examples: Examples, arrays: list[Array]) -> Batch[Any]:
        """The inputs stay arrays, as a network takes them. What the losses take goes to the device."""

        def moved(array: Array | None) -> Any:
            return None if array is None else on_device([array], self._device)[0]

        batch = examples.batch(examples.unpadded(arrays))
        return replace(batch, targets=list(map(moved, batch.targets)), weights=moved(batch.weights))

    def _may_join(self, network: Network, examples: Examples, rows: int) -> bool:
        """Whether so many rows at once give the same outputs as they do in batches of the job's size."""

        def outputs(arrays: list[Array]) -> dict[str, Array]:
            compared = forward(network, self._losses, self._batch(examples, arrays))
            return {term.name: to_numpy(output) for term, (output, _) in zip(self._terms, compared, strict=True)}

        try:
            return rows_are_independent(outputs, next(examples.in_order(rows)), self._spec.batch_size)
        except (ReferenceRunFailed, NodeFailed):
            return False

    def _add_batch(self, network: Network, examples: Examples, arrays: list[Array]) -> Array:
        """Returns each loss's total, above what its mean divides by."""
        batch = self._batch(examples, arrays)
        compared = forward(network, self._losses, batch)
        row_losses, counts, hits = [], [], np.zeros(batch.rows)
        for at, (loss, (output, target)) in enumerate(zip(self._losses, compared, strict=True)):
            gatherer = self._gatherers.get(at)
            row_losses.append(loss.by_row(output, target, batch.weights).double().cpu().numpy())
            counts.append(float(loss.count(target, batch.weights, batch.rows)))
            if isinstance(gatherer, Classification) and target is not None:
                hits += gatherer.add(output, target)
            elif gatherer and target is not None:
                gatherer.add(output, target)
        self._row_losses.append(np.stack(row_losses))
        self._row_hits.append(hits if batch.weights is None else hits * batch.weights.cpu().numpy())
        return np.array([self._row_losses[-1].sum(axis=1), counts])


def _in_steps(examples: Examples, step_rows: int, joined: int) -> Iterator[list[Array]]:
    """The rows of up to `joined` whole steps at a time. A short last step comes alone."""
    end = len(examples.rows) // step_rows * step_rows if joined > 1 else len(examples.rows)
    for rows in np.split(examples.rows, [end]):
        yield from replace(examples, rows=rows).in_order(joined * step_rows)
