"""A batch's weighted losses, through the model."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from onnxfit.planning.examples import Batch
from onnxfit.planning.plan import Plan
from onnxfit.runtime.batches import BatchedModule
from onnxfit.runtime.module import OnnxModule
from onnxfit.training.objective.anchor import Anchor
from onnxfit.training.objective.losses import Count, LossFunction

_LOW_PRECISION = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Objective:
    def __init__(self, plan: Plan, module: OnnxModule, anchor: Anchor | None = None) -> None:
        """Where the `anchor` holds the outputs, its pull follows the losses, as one more of them."""
        self.anchor = anchor if anchor and anchor.holds_outputs else None
        self.examples, self.device = plan.train, module.options.device
        self.network = BatchedModule(module, plan.train.binding)
        self.losses = [
            LossFunction(term, self.device, absent) for term, absent in zip(plan.train.terms, plan.absent, strict=True)
        ]
        self.low_precision = _LOW_PRECISION.get(plan.spec.precision)

    def counts(self, flat_batch: Sequence[Any], rows: int | None = None) -> list[Count]:
        """What each loss's mean over these rows divides by. Where all rows weigh the same, `rows` may be any number."""
        batch = self.examples.batch(flat_batch)
        counts = [
            loss.count(target, batch.weights, rows or batch.rows)
            for loss, target in zip(self.losses, batch.targets, strict=True)
        ]
        return [*counts, rows or batch.rows] if self.anchor else counts

    def values(self, flat_batch: Sequence[Any], weights: Mapping[str, Any] | None, counts: list[Count]) -> list[Tensor]:
        """Each loss, unweighted. With the `counts` of a larger batch, it is these rows' share of that batch's loss."""
        batch = self.examples.batch(flat_batch)
        at_start = self._outputs_at_start(batch, weights, self.anchor) if self.anchor else []
        outputs = self._outputs(batch, weights)
        values = [
            loss.value(output, target, batch.weights, count)
            for loss, output, target, count in zip(self.losses, outputs, batch.targets, counts, strict=False)
        ]
        if self.anchor:
            pulls = map(self.anchor.pull_on_output, self.losses, outputs, at_start, batch.targets)
            values.append(total([each.sum() for each in pulls]) / counts[-1])
        return values

    def weighted(self, values: list[Tensor]) -> Tensor:
        factors = [*(loss.spec.weight for loss in self.losses), 1]
        return total([value if factor == 1 else factor * value for value, factor in zip(values, factors, strict=False)])

    def _outputs(self, batch: Batch[Any], weights: Mapping[str, Any] | None) -> list[Tensor]:
        """What each loss reads, by row."""
        low = self.low_precision
        with torch.autocast(self.device.type, low, cache_enabled=False) if low else nullcontext():
            outputs = self.network(batch.inputs, batch.rows, weights)
        return [loss.as_rows(outputs[loss.term.reading.name], batch.rows) for loss in self.losses]

    @torch.no_grad()
    def _outputs_at_start(self, batch: Batch[Any], weights: Mapping[str, Any] | None, anchor: Anchor) -> list[Tensor]:
        was_training = self.network.training
        self.network.eval()
        try:
            return self._outputs(batch, {**(weights or {}), **anchor.weights})
        finally:
            self.network.train(was_training)


def total(parts: list[Tensor]) -> Tensor:
    return sum(parts[1:], parts[0])
