"""Scores a model on examples: the torch module while it trains, and a file through the judge."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from onnxfit.graph.judge import Judge
from onnxfit.graph.stored import Array
from onnxfit.planning.examples import Examples
from onnxfit.planning.plan import Plan
from onnxfit.runtime.batches import BatchedModule, judge_rows
from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.values import CPU, from_numpy
from onnxfit.training.losses import LossFunction
from onnxfit.training.metrics import Classification, Regression
from onnxfit.training.network import on_device
from onnxfit.training.tally import Curves, Tally

Predict = Callable[[list[Array]], Mapping[str, Tensor]]


@dataclass(frozen=True)
class Measured:
    scores: dict[str, float]  # the loss, and each metric
    classifier: Classification | None  # of the first loss that has classes
    far_off: list[str]  # the losses on which the model does far worse than a constant guess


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
    return evaluate(plan, by_module(module, examples), examples, module.options.device)


@torch.no_grad()
def evaluate(plan: Plan, predict: Predict, examples: Examples, device: torch.device = CPU) -> Measured:
    """In batches of the job's size, since a summed loss, or one inside the graph, depends on it."""
    losses = [LossFunction(term, device) for term in examples.terms]
    tally = Tally(len(losses))
    gatherers: dict[int, Classification | Regression] = {}
    for at, loss in enumerate(losses):
        metrics = {each.metric for each in plan.reported.values() if each.term == at} - {"loss"}
        if loss.term.classifies or metrics or loss.spec.kind in ("mse", "mae", "huber"):
            gatherers[at] = Classification(loss, metrics) if loss.term.classifies else Regression()
    # A step's loss is summed over all its batches, so it is the steps that a mean of sums is taken over.
    for arrays in examples.in_order(plan.spec.batch_size * plan.spec.accumulation):
        sums = np.zeros((2, len(losses)))
        for start in range(0, len(arrays[0]), plan.spec.batch_size):
            part = [array[start : start + plan.spec.batch_size] for array in arrays]
            outputs, batch = predict(examples.unpadded(part)), examples.batch(on_device(part, device))
            for at, (loss, target) in enumerate(zip(losses, batch.targets, strict=True)):
                output = loss.as_rows(outputs[loss.term.reading.name], batch.rows)
                sums[0, at] += float(loss.total(output, target, batch.weights))
                sums[1, at] += float(loss.count(target, batch.weights, batch.rows))
                if at in gatherers and target is not None:
                    gatherers[at].add(output, target)
        sums[0] = [float(loss.reduced(*torch.from_numpy(pair))) for loss, pair in zip(losses, sums.T, strict=True)]
        tally.add(sums[None])
    means = tally.means()
    scores = {"loss": float(Curves(examples.terms, []).named(means)["train/loss"])}
    for name, each in plan.reported.items():
        scores[name] = float(means[each.term]) if each.metric == "loss" else gatherers[each.term].score(each.metric)
    classifier = next((each for each in gatherers.values() if isinstance(each, Classification)), None)
    far_off = [losses[at].term.name for at, each in gatherers.items() if each.is_far_off()]
    return Measured(scores, classifier, far_off)
