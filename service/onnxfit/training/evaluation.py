"""Scores a model on examples: the torch module while it trains, and a file through the judge."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from onnxfit import pulse
from onnxfit.graph.judge import Judge, JudgeFailed
from onnxfit.graph.stored import Array
from onnxfit.planning.examples import Examples
from onnxfit.planning.metrics import Reported
from onnxfit.planning.plan import Plan
from onnxfit.records import Breakdown, Scores
from onnxfit.runtime.batches import BatchedModule, judge_rows
from onnxfit.runtime.interpreter import NodeFailed
from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.values import CPU, from_numpy
from onnxfit.spec import JobSpec
from onnxfit.training.joining import steps_to_join
from onnxfit.training.losses import LossFunction
from onnxfit.training.metrics import Classification, Regression
from onnxfit.training.network import on_device
from onnxfit.training.tally import Curves, Tally

Predict = Callable[[list[Array]], Mapping[str, Tensor]]

_ROUNDING = 1e-5  # of an output's scale


@dataclass(frozen=True)
class Measured:
    scores: dict[str, float]  # the loss, and each metric
    gatherers: dict[str, Classification | Regression]  # by the name of their loss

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


def by_module(module: OnnxModule, examples: Examples) -> Predict:
    network = BatchedModule(module, examples.binding)

    @torch.no_grad()
    def predict(arrays: list[Array]) -> Mapping[str, Tensor]:
        batch = examples.batch(on_device(arrays, module.options.device))
        return network(batch.inputs, batch.rows)

    return predict


def by_judge(judge: Judge, examples: Examples) -> Predict:
    def predict(arrays: list[Array]) -> Mapping[str, Tensor]:
        batch = examples.batch(arrays)
        found = judge_rows(judge, examples.binding, batch.inputs, batch.rows)
        return {name: from_numpy(np.asarray(values)) for name, values in found.items()}

    return predict


def evaluate_module(plan: Plan, module: OnnxModule, examples: Examples) -> Measured:
    joined = steps_to_join(plan, module, examples)
    return evaluate(plan.spec, plan.reported, by_module(module, examples), examples, module.options.device, joined)


def evaluate_file(plan: Plan, module: OnnxModule, judge: Judge, examples: Examples) -> Measured:
    """`module` only tells how large a batch may be."""
    joined = steps_to_join(plan, module, examples)
    return evaluate(plan.spec, plan.reported, by_judge(judge, examples), examples, CPU, joined)


@torch.no_grad()
def evaluate(
    spec: JobSpec,
    reported: dict[str, Reported],
    predict: Predict,
    examples: Examples,
    device: torch.device = CPU,
    joined: int = 1,
) -> Measured:
    """As if in batches of the job's size, since a summed loss, or one inside the graph, depends on it.

    `joined` steps make one batch, unless the model's outputs show that its rows affect each other.
    """
    losses = [LossFunction(term, device) for term in examples.terms]
    tally = Tally(len(losses))
    gatherers: dict[int, Classification | Regression] = {}
    for at, loss in enumerate(losses):
        metrics = {each.metric for each in reported.values() if each.term == at} - {"loss"}
        if loss.term.classifies or metrics or loss.spec.kind in ("mse", "mae", "huber"):
            gatherers[at] = Classification(loss, metrics) if loss.term.classifies else Regression(len(examples.rows))
    size, step_rows = spec.batch_size, spec.batch_size * spec.accumulation
    if joined > 1 and not _rows_stay_apart(predict, losses, next(examples.in_order(joined * step_rows)), size):
        joined = 1
    summed = np.array([loss.spec.reduction == "sum" for loss in losses])
    # A step's loss is summed over all its batches, so it is the steps that a mean of sums is taken over.
    for arrays in _in_steps(examples, step_rows, joined):
        sums, rows = np.zeros((2, len(losses))), len(arrays[0])
        at_once = rows if rows > step_rows else size
        for start in range(0, rows, at_once):
            pulse.tick()
            part = [array[start : start + at_once] for array in arrays]
            outputs, batch = predict(examples.unpadded(part)), examples.batch(on_device(part, device))
            for at, (loss, target) in enumerate(zip(losses, batch.targets, strict=True)):
                output = loss.as_rows(outputs[loss.term.reading.name], batch.rows)
                sums[0, at] += float(loss.total(output, target, batch.weights))
                sums[1, at] += float(loss.count(target, batch.weights, batch.rows))
                if at in gatherers and target is not None:
                    gatherers[at].add(output, target)
        sums[0] = [float(loss.reduced(*torch.from_numpy(pair))) for loss, pair in zip(losses, sums.T, strict=True)]
        sums[0, summed] /= max(1, rows // step_rows)
        tally.add(sums[None])
    means = tally.means()
    scores = {"loss": float(Curves(examples.terms, []).named(means)["train/loss"])}
    for name, each in reported.items():
        scores[name] = float(means[each.term]) if each.metric == "loss" else gatherers[each.term].score(each.metric)
    return Measured(scores, {losses[at].term.name: each for at, each in gatherers.items()})


def _in_steps(examples: Examples, step_rows: int, joined: int) -> Iterator[list[Array]]:
    """The rows of up to `joined` whole steps at a time. A short last step comes alone."""
    end = len(examples.rows) // step_rows * step_rows if joined > 1 else len(examples.rows)
    for rows in np.split(examples.rows, [end]):
        yield from replace(examples, rows=rows).in_order(joined * step_rows)


def _rows_stay_apart(predict: Predict, losses: list[LossFunction], arrays: list[Array], size: int) -> bool:
    """Whether the first and the last batch in `arrays` give the same outputs alone as they do with the rest."""
    rows = len(arrays[0])
    try:
        together = predict(arrays)
    except (JudgeFailed, NodeFailed):
        return False
    for start in (0, rows - size):
        alone = predict([array[start : start + size] for array in arrays])
        for loss in losses:
            name = loss.term.reading.name
            part, expected = loss.as_rows(together[name], rows)[start : start + size], loss.as_rows(alone[name], size)
            if part.shape != expected.shape or not (part - expected).abs().max() <= _ROUNDING * expected.abs().max():
                return False
    return True
