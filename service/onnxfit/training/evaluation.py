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
from onnxfit.records import ClassScores
from onnxfit.runtime.batches import BatchedModule, judge_rows
from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.values import CPU, from_numpy
from onnxfit.training import losses
from onnxfit.training.metrics import Classification
from onnxfit.training.network import on_device
from onnxfit.training.tally import Curves, Tally

Predict = Callable[[list[Array]], Mapping[str, Tensor]]


@dataclass(frozen=True)
class Measured:
    scores: dict[str, float]  # the loss, and each metric
    per_class: list[ClassScores] | None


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


def evaluate(plan: Plan, predict: Predict, examples: Examples, device: torch.device = CPU) -> Measured:
    """In batches of the job's size, since a summed loss, or one inside the graph, depends on it."""
    terms, tally = examples.terms, Tally(len(examples.terms))
    classifier = next((term for term in terms if str(term.spec.kind).endswith("cross_entropy")), None)
    metrics = Classification(classifier) if classifier else None
    for arrays in examples.in_order(plan.spec.batch_size):
        outputs, batch, pairs = predict(arrays), examples.batch(on_device(arrays, device)), []
        for term, target in zip(terms, batch.targets, strict=True):
            output = losses.as_rows(term, outputs[term.reading.name], batch.rows)
            counted = losses.count(term, target, batch.rows)
            pairs.append(
                list(map(float, losses.reduced(term, losses.total(term, output, target), counted, batch.rows)))
            )
            if metrics and term is classifier and target is not None:
                metrics.add(output, target)
        tally.add(np.array(pairs).T[None])
    found = metrics.scores() if metrics else {}
    scores = {"loss": float(Curves(terms, []).named(tally.means())["train/loss"])}
    return Measured(
        scores | {name: found[name] for name in plan.spec.metrics or ()}, metrics.per_class() if metrics else None
    )
