"""Random draws, from torch's default generator.

A node's `seed` is not used: draws follow from the job's seed and step, so that a resumed job repeats them.
"""

import torch
from onnx import TensorProto
from torch import Tensor

from onnxfit.runtime.registry import operator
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
def bernoulli(chances: Tensor, *, dtype: int | None = None, seed: float | None = None) -> Tensor:
    draws = torch.rand(chances.shape, dtype=widened(chances).dtype, device=chances.device)
    return (draws < chances).to(_type_for(chances, dtype))


@operator("Multinomial", since=7, random=True)
def multinomial(
    logits: Tensor, *, dtype: int = TensorProto.INT32, sample_size: int = 1, seed: float | None = None
) -> Tensor:
    """By inverting the distribution, since `torch.multinomial` checks its input on the host."""
    reached = widened(logits.detach()).softmax(-1).cumsum(-1)
    draws = torch.rand(len(logits), sample_size, dtype=reached.dtype, device=logits.device) * reached[:, -1:]
    return torch.searchsorted(reached, draws, right=True).clamp(max=logits.shape[1] - 1).to(torch_dtype(dtype))


def _type_for(like: Tensor, dtype: int | None) -> torch.dtype:
    return like.dtype if dtype is None else torch_dtype(dtype)
