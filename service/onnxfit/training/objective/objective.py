"""A batch's weighted losses, through the model."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from onnxfit.losses import build_loss
from onnxfit.losses.base import Count
from onnxfit.planning.examples import Batch
from onnxfit.planning.plan import Plan
from onnxfit.runtime.batches import BatchedModule
from onnxfit.runtime.module import OnnxModule
from onnxfit.training.objective.anchor import Anchor
from onnxfit.training.objective.forward import Network, forward

_LOW_PRECISION = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Objective:
    def __init__(self, plan: Plan, module: OnnxModule, anchor: Anchor | None = None) -> None:
        """Where the `anchor` holds the outputs, its pull follows the losses, as one more of them."""
        self.anchor = anchor if anchor and anchor.holds_outputs else None
        self.examples, self.device = plan.train, module.options.device
        self.network = BatchedModule(module, plan.train.binding)
        self.losses = [
            build_loss(term, self.device, absent) for term, absent in zip(plan.train.terms, plan.absent, strict=True)
        ]
        self.low_precision = _LOW_PRECISION.get(plan.spec.precision)

    def counts(self, flat_batch: Sequence[Any], rows: int | None = None) -> list[Count]:
        """What each loss's mean over these rows divides by. Where all rows weigh the same, `rows` may be any number."""
        batch = self.examples.batch(flat_batch)
        return self._counts(batch, rows or batch.rows)

    def values(
        self, flat_batch: Sequence[Any], weights: Mapping[str, Any] | None = None, counts: list[Count] | None = None
    ) -> list[Tensor]:
        """Each loss, unweighted. With the `counts` of a larger batch, it is these rows' share of that batch's loss."""
        return self.values_of(self.examples.batch(flat_batch), weights, counts)

    def values_of(
        self, batch: Batch[Any], weights: Mapping[str, Any] | None = None, counts: list[Count] | None = None
    ) -> list[Tensor]:
        """As `values`, for a batch that is laid out already. `weights` stand in for the module's own."""
        counts = counts or self._counts(batch, batch.rows)
        at_start = self._outputs_at_start(batch, weights, self.anchor) if self.anchor else []
        compared = forward(self._with_weights(weights), self.losses, batch)
        values = [
            loss.value(output, target, batch.weights, count)
            for loss, (output, target), count in zip(self.losses, compared, counts, strict=False)
        ]
        if self.anchor:
            outputs = [output for output, _ in compared]
            pulls = map(self.anchor.pull_on_output, self.losses, outputs, at_start, batch.targets)
            values.append(total([each.sum() for each in pulls]) / counts[-1])
        return values

    def weighted(self, values: list[Tensor]) -> Tensor:
        """The one number that is minimised, but for the penalties on the weights."""
        factors = [*(loss.spec.weight for loss in self.losses), 1]
        return total([value if factor == 1 else factor * value for value, factor in zip(values, factors, strict=False)])

    def _counts(self, batch: Batch[Any], rows: int) -> list[Count]:
        counts = [
            loss.count(target, batch.weights, rows) for loss, target in zip(self.losses, batch.targets, strict=True)
        ]
        return [*counts, rows] if self.anchor else counts

    def _with_weights(self, weights: Mapping[str, Any] | None) -> Network:
        def run(inputs: Mapping[str, Any], rows: int) -> Mapping[str, Tensor]:
            low = self.low_precision
            with torch.autocast(self.device.type, low, cache_enabled=False) if low else nullcontext():
                return self.network(inputs, rows, weights)

        return run

    @torch.no_grad()
    def _outputs_at_start(self, batch: Batch[Any], weights: Mapping[str, Any] | None, anchor: Anchor) -> list[Tensor]:
        was_training = self.network.training
        self.network.eval()
        try:
            starting_model = self._with_weights({**(weights or {}), **anchor.weights})
            return [output for output, _ in forward(starting_model, self.losses, batch)]
        finally:
            self.network.train(was_training)


def total(parts: list[Tensor]) -> Tensor:
    return sum(parts[1:], parts[0])
