"""Scores the vocabulary only at the positions that have a label, as a chat's answers do.

A decoder's scores are its largest value by far, and the loss keeps several copies of them.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from onnxfit.graph.ir import Program
from onnxfit.losses.base import Count, LossFunction
from onnxfit.planning.plan import Plan
from onnxfit.runtime.batches import BatchedModule
from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.values import CPU, is_concrete, to_numpy, widened
from onnxfit.targets.labels import IGNORED

_MANY_CLASSES = 2**12
# What may follow the last product: a change of type, a bias, a scale, or a cap.
_SCORE_BY_SCORE = ("Identity", "Cast", "Add", "Sub", "Mul", "Div", "Tanh")


class LabelledTokens:
    """Computes a job's only loss in two parts: the features of all tokens, and the scores of the labelled ones."""

    def __init__(self, plan: Plan, module: OnnxModule, features: str) -> None:
        self._examples, self._module, self._features = plan.train, module, features
        self._graph = module.interpreter.graph

    @classmethod
    def of(cls, plan: Plan, module: OnnxModule) -> Self | None:
        """Returns None for a job of another kind, and on a GPU, where a step's shapes must not depend on its labels."""
        term, *others = plan.train.terms
        if others or term.views or not term.is_per_row or plan.train.binding.fixed_rows or module.options.device != CPU:
            return None
        if term.position_axis != 0 or (term.class_count or 0) < _MANY_CLASSES or plan.train.binding.row_axes:
            return None
        features = _features_behind(plan.program, term.reading.name)
        return cls(plan, module, features) if features else None

    def suits(self, flat_batch: Sequence[Any]) -> bool:
        """Whether the labels can be read, which they cannot while a step is compiled."""
        return all(isinstance(each, Tensor) and is_concrete(each) for each in flat_batch)

    def value(
        self, loss: LossFunction, flat_batch: Sequence[Any], weights: Mapping[str, Any] | None, count: Count
    ) -> Tensor:
        """Compute the batch's loss. `weights` replace the module's own."""
        if padding := self._examples.padding:  # a step is cut to its longest row, which another batch may have
            flat_batch = padding.cut(flat_batch, padding.lengths(list(map(to_numpy, flat_batch))).max())
        batch = self._examples.batch(flat_batch)
        (labels,) = batch.targets
        assert labels is not None
        is_picked = labels != IGNORED
        is_picked[0, 0] |= ~is_picked.any()  # a batch with no label still has a loss of 0, with a gradient
        rows, positions = torch.nonzero(is_picked, as_tuple=True)

        body, last_layer = self._parts
        features = body.train(self._module.training)(batch.inputs, batch.rows, weights)[self._features]
        # Each picked position goes on as a row of one token, with its own row's weight.
        (scores,) = last_layer({self._features: features[rows, positions, None]}, weights).values()
        row_weights = None if batch.weights is None else batch.weights[rows]
        return loss.value(widened(scores), labels[rows, positions, None], row_weights, count)

    @cached_property
    def _parts(self) -> tuple[BatchedModule, OnnxModule]:
        body = self._module.part(self._graph.pruned([self._features]))
        body.token_layers = self._module.token_layers
        last_layer = self._module.part(self._graph.cut_at([self._features]).pruned(self._graph.outputs))
        return BatchedModule(body, self._examples.binding), last_layer


def _features_behind(program: Program, scores: str) -> str | None:
    """Name the input of the last product, if each position's scores follow from that position's features alone."""
    while (node := program.producers.get(scores)) and node.kind in (*_SCORE_BY_SCORE, "MatMul"):
        computed = [name for name in node.inputs if not program.is_constant(name)]
        others = [program.stored.get(name) for name in node.inputs if name not in computed]
        if node.kind == "MatMul":
            is_layer = computed == node.inputs[:1] and _is_a_matrix(program, node.inputs[1])
            return computed[0] if is_layer and computed[0] in program.producers else None
        if len(computed) != 1 or any(stored is None or len(stored.shape) > 1 for stored in others):
            return None
        scores = computed[0]
    return None


def _is_a_matrix(program: Program, name: str) -> bool:
    stored = program.stored.get(program.origin(name, ("Identity", "Cast", "Transpose", "RoundWeight")))
    return stored is not None and len(stored.shape) == 2
