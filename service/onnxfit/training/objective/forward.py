"""The forward pass up to the losses, which training, scoring and the exported graphs all share."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from onnxfit.losses.base import LossFunction
from onnxfit.planning.examples import Batch
from onnxfit.runtime.values import widened
from onnxfit.targets.terms import LossTerm

# From a batch's inputs and its number of rows to the model's outputs: the torch module, or the file in onnxruntime.
Network = Callable[[Mapping[str, Any], int], Mapping[str, Tensor]]


def forward(network: Network, losses: Sequence[LossFunction], batch: Batch[Any]) -> list[tuple[Tensor, Tensor | None]]:
    """Run the model on a batch. Returns the output and the target of each loss, with the rows first."""
    outputs = network(batch.inputs, batch.rows)
    compared: list[tuple[Tensor, Tensor | None]] = []
    for loss, target, views in zip(losses, batch.targets, batch.views, strict=True):
        name = loss.term.reading.name
        if views:
            passes = [outputs, *(network(view, batch.rows) for view in views)]
            compared.append((torch.stack([loss.as_rows(each[name], batch.rows) for each in passes], dim=1), target))
        elif _is_cut(loss.term, target):
            compared.append((widened(outputs[name]), target))
        else:
            compared.append((loss.as_rows(outputs[name], batch.rows), target))
    return compared


def _is_cut(term: LossTerm, target: Tensor | None) -> bool:
    """Whether a loss has a label for each token, in a batch that was cut. Its output needs no reshaping."""
    axis = term.position_axis
    if axis is None or term.row_shape is None or target is None or target.ndim != 2:
        return False
    return target.shape[1] < term.row_shape[axis]
