"""Runs the model on a batch, and computes the job's losses."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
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
from onnxfit.training.objective.labelled_tokens import LabelledTokens

_LOW_PRECISION = {"bf16": torch.bfloat16, "fp16": torch.float16}

Compared = tuple[Tensor, Tensor | None]  # the output and the target of one loss


class Objective:
    """Computes a job's losses on a batch.

    If the `anchor` holds the outputs, its penalty comes after the losses in every list, as one more of them.
    """

    def __init__(self, plan: Plan, module: OnnxModule, anchor: Anchor | None = None) -> None:
        self.anchor: Anchor | None = None
        if anchor and anchor.holds_outputs:
            self.anchor = anchor
        self.examples, self.device = plan.train, module.options.device
        self.network = BatchedModule(module, plan.train.binding)
        self.losses = [
            build_loss(term, self.device, absent) for term, absent in zip(plan.train.terms, plan.absent, strict=True)
        ]
        self.low_precision = _LOW_PRECISION.get(plan.spec.precision)
        self._labelled = None if self.anchor else LabelledTokens.of(plan, module)

    def counts(self, flat_batch: Sequence[Any], rows: int | None = None) -> list[Count]:
        """Return the denominator of each loss's mean. If all rows weigh the same, `rows` may give another size."""
        batch = self.examples.batch(flat_batch)
        return self._counts(batch, rows or batch.rows)

    def values(
        self, flat_batch: Sequence[Any], weights: Mapping[str, Any] | None = None, counts: list[Count] | None = None
    ) -> list[Tensor]:
        """Compute each loss, unweighted. With the `counts` of a larger batch, it is these rows' share of that loss."""
        if self._labelled and self._labelled.suits(flat_batch):
            (count,) = counts or self.counts(flat_batch)
            with self._in_precision():
                return [self._labelled.value(self.losses[0], flat_batch, weights, count)]
        return self.values_of(self.examples.batch(flat_batch), weights, counts)

    def values_of(
        self, batch: Batch[Any], weights: Mapping[str, Any] | None = None, counts: list[Count] | None = None
    ) -> list[Tensor]:
        """Do what `values` does, for a batch that is already laid out. `weights` replace the module's own."""
        counts = counts or self._counts(batch, batch.rows)
        at_start = self.outputs_at_start(batch, weights)
        return self.values_from(batch, self.compared(batch, weights), at_start, counts, {})

    def compared(self, batch: Batch[Any], weights: Mapping[str, Any] | None) -> list[Compared]:
        """Run the model on the batch. Returns what each loss compares."""
        return forward(self._with_weights(weights), self.losses, batch)

    def outputs_at_start(self, batch: Batch[Any], weights: Mapping[str, Any] | None) -> list[Tensor]:
        """Run the starting model on the batch, in inference mode. There are no outputs unless the anchor holds them."""
        if not self.anchor:
            return []
        was_training = self.network.training
        self.network.eval()
        try:
            with torch.no_grad():
                return [output for output, _ in self.compared(batch, {**(weights or {}), **self.anchor.weights})]
        finally:
            self.network.train(was_training)

    def values_from(
        self,
        batch: Batch[Any],
        compared: list[Compared],
        at_start: list[Tensor],
        counts: list[Count],
        known: Mapping[int, Tensor],
    ) -> list[Tensor]:
        """Compute each loss from the results of the passes. Those that are `known`, by index, are taken as they are."""
        values = [
            known[index] if index in known else loss.value(*compared[index], batch.weights, counts[index])
            for index, loss in enumerate(self.losses)
        ]
        if self.anchor:
            outputs = [output for output, _ in compared]
            pulls = map(self.anchor.pull_on_output, self.losses, outputs, at_start, batch.targets)
            values.append(total([each.sum() for each in pulls]) / counts[-1])
        return values

    def weighted(self, values: list[Tensor]) -> Tensor:
        """Sum the losses with their weights. That, plus the penalties on the weights, is what training minimises."""
        factors = [*(loss.spec.weight for loss in self.losses), 1]
        terms = []
        for value, factor in zip(values, factors, strict=False):
            if factor != 1:  # a product with 1 would only cost time
                value = factor * value
            terms.append(value)
        return total(terms)

    def _counts(self, batch: Batch[Any], rows: int) -> list[Count]:
        counts = [
            loss.count(target, batch.weights, rows) for loss, target in zip(self.losses, batch.targets, strict=True)
        ]
        if self.anchor:
            counts.append(rows)
        return counts

    def _with_weights(self, weights: Mapping[str, Any] | None) -> Network:
        """Return the model as a function that uses these weights, in the job's precision."""

        def run(inputs: Mapping[str, Any], rows: int) -> Mapping[str, Tensor]:
            with self._in_precision():
                return self.network(inputs, rows, weights)

        return run

    def _in_precision(self) -> AbstractContextManager[Any]:
        if self.low_precision is None:
            return nullcontext()
        return torch.autocast(self.device.type, self.low_precision, cache_enabled=False)


def total(parts: list[Tensor]) -> Tensor:
    """Sum tensors, without the extra addition of 0 that `sum` starts with."""
    return sum(parts[1:], parts[0])


def sum_over_batches(by_batch: list[list[Tensor]]) -> list[Tensor]:
    """Add up each loss over the batches of a step."""
    return [total(list(values)) for values in zip(*by_batch, strict=True)]
