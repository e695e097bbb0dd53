"""Dropout. It is active while onnxfit trains, even in a file that was exported for inference."""

import torch
import torch.nn.functional as F
from torch import Tensor

from onnxfit.runtime.registry import Number, operator


@operator("Dropout", since=12, random=True)
def dropout(
    x: Tensor,
    ratio: Number = None,
    training_mode: Number = None,
    *,
    seed: int | None = None,
    training: bool,
    n_outputs: int = 1,
) -> tuple[Tensor, ...]:
    """The node's `seed` is not used: draws follow from the job's seed and step, so that a resumed job repeats them."""
    ratio = 0.5 if ratio is None else ratio
    if ratio and (training or training_mode):
        return torch.native_dropout(x, ratio, True) if n_outputs > 1 else (F.dropout(x, ratio),)
    return (x, torch.ones_like(x, dtype=torch.bool)) if n_outputs > 1 else (x,)


@operator("Dropout", since=10, random=True)
def dropout_with_fixed_ratio(
    x: Tensor, *, ratio: float = 0.5, training: bool, n_outputs: int = 1
) -> tuple[Tensor, ...]:
    return dropout(x, ratio, training=training, n_outputs=n_outputs)


@operator("Dropout", since=7, random=True)
def dropout_with_float_mask(x: Tensor, *, ratio: float = 0.5, training: bool, n_outputs: int = 1) -> tuple[Tensor, ...]:
    return tuple(each.to(x.dtype) for each in dropout(x, ratio, training=training, n_outputs=n_outputs))
