"""A batch's weighted losses, through the model."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from onnxfit.planning.plan import Plan
from onnxfit.runtime.batches import BatchedModule
from onnxfit.runtime.module import OnnxModule
from onnxfit.training.losses import Count, LossFunction

_LOW_PRECISION = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Objective:
    def __init__(self, plan: Plan, module: OnnxModule) -> None:
        self.examples, self.device = plan.train, module.options.device
        self.network = BatchedModule(module, plan.train.binding)
        self.losses = [LossFunction(term, self.device) for term in plan.train.terms]
        self.low_precision = _LOW_PRECISION.get(plan.spec.precision)

    def counts(self, flat_batch: Sequence[Any], rows: int | None = None) -> list[Count]:
        """What each loss's mean over these rows divides by. Where all rows weigh the same, `rows` may be any number."""
        batch = self.examples.batch(flat_batch)
        return [
            loss.count(target, batch.weights, rows or batch.rows)
            for loss, target in zip(self.losses, batch.targets, strict=True)
        ]

    def values(self, flat_batch: Sequence[Any], weights: Mapping[str, Any] | None, counts: list[Count]) -> list[Tensor]:
        """Each loss, unweighted. With the `counts` of a larger batch, it is these rows' share of that batch's loss."""
        batch, low = self.examples.batch(flat_batch), self.low_precision
        with torch.autocast(self.device.type, low, cache_enabled=False) if low else nullcontext():
            outputs = self.network(batch.inputs, batch.rows, weights)
        values = []
        for loss, target, count in zip(self.losses, batch.targets, counts, strict=True):
            output = loss.as_rows(outputs[loss.term.reading.name], batch.rows)
            values.append(loss.value(output, target, batch.weights, count))
        return values

    def weighted(self, values: list[Tensor]) -> Tensor:
        factors = (loss.spec.weight for loss in self.losses)
        return total([value if factor == 1 else factor * value for value, factor in zip(values, factors, strict=True)])


def total(parts: list[Tensor]) -> Tensor:
    return sum(parts[1:], parts[0])
