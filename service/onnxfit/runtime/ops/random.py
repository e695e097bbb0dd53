"""Random draws and Dropout, from torch's default generator.

A node's `seed` is not used: draws follow from the job's seed and step, so that a resumed job repeats them. Dropout is
active while onnxfit trains, even in a file that was exported for inference.
"""

import torch
import torch.nn.functional as F
from onnx import TensorProto
from torch import Tensor

from onnxfit.runtime.registry import Number, operator
from onnxfit.runtime.values import torch_dtype, widened


@operator("RandomNormal", random=True)
def random_normal(
    *,
    shape: list[int],
    device: torch.device,
    dtype: int = TensorProto.FLOAT,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    return mean + scale * torch.randn(shape, dtype=torch_dtype(dtype), device=device)


@operator("RandomNormalLike", random=True)
def random_normal_like(
    x: Tensor, *, dtype: int | None = None, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Tensor:
    return mean + scale * torch.randn(x.shape, dtype=_type_for(x, dtype), device=x.device)


@operator("RandomUniform", random=True)
def random_uniform(
    *,
    shape: list[int],
    device: torch.device,
    dtype: int = TensorProto.FLOAT,
    high: float = 1.0,
    low: float = 0.0,
    seed: float | None = None,
) -> Tensor:
    return low + (high - low) * torch.rand(shape, dtype=torch_dtype(dtype), device=device)


@operator("RandomUniformLike", random=True)
def random_uniform_like(
    x: Tensor, *, dtype: int | None = None, high: float = 1.0, low: float = 0.0, seed: float | None = None
) -> Tensor:
    return low + (high - low) * torch.rand(x.shape, dtype=_type_for(x, dtype), device=x.device)


@operator("Bernoulli", since=15, random=True)
def bernoulli(probabilities: Tensor, *, dtype: int | None = None, seed: float | None = None) -> Tensor:
    draws = torch.rand(probabilities.shape, dtype=widened(probabilities).dtype, device=probabilities.device)
    return (draws < probabilities).to(_type_for(probabilities, dtype))


@operator("Multinomial", since=7, random=True)
def multinomial(
    logits: Tensor, *, dtype: int = TensorProto.INT32, sample_size: int = 1, seed: float | None = None
) -> Tensor:
    """Sample classes by inverting the cumulative distribution.

    `torch.multinomial` would check its input on the host.
    """
    cumulative = widened(logits.detach()).softmax(-1).cumsum(-1)
    draws = torch.rand(len(logits), sample_size, dtype=cumulative.dtype, device=logits.device) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, draws, right=True).clamp(max=logits.shape[1] - 1).to(torch_dtype(dtype))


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
    if ratio is None:
        ratio = 0.5
    is_active = ratio and (training or training_mode)
    if n_outputs <= 1:
        return (F.dropout(x, ratio) if is_active else x,)
    if is_active:
        return torch.native_dropout(x, ratio, True)
    return x, torch.ones_like(x, dtype=torch.bool)


@operator("Dropout", since=10, random=True)
def dropout_with_fixed_ratio(
    x: Tensor, *, ratio: float = 0.5, training: bool, n_outputs: int = 1
) -> tuple[Tensor, ...]:
    return dropout(x, ratio, training=training, n_outputs=n_outputs)


@operator("Dropout", since=7, random=True)
def dropout_with_float_mask(x: Tensor, *, ratio: float = 0.5, training: bool, n_outputs: int = 1) -> tuple[Tensor, ...]:
    return tuple(output.to(x.dtype) for output in dropout(x, ratio, training=training, n_outputs=n_outputs))


def _type_for(like: Tensor, dtype: int | None) -> torch.dtype:
    return like.dtype if dtype is None else torch_dtype(dtype)
