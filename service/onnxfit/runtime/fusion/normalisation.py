"""Fuses LayerNorm and RMSNorm over the last axes, with the scale and the bias that follow."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from onnxfit.runtime.fusion.patterns import ConstantPattern, OneOf, Op, Pattern, add, mul
from onnxfit.runtime.fusion.rules import FusionRule, MatchedValues, require

_X, _SCALE, _BIAS, _EPSILON = Pattern(), Pattern(), Pattern(), ConstantPattern()


def _mean_square(first: Pattern, second: Pattern) -> Op:
    return Op("ReduceMean", OneOf(Op("Pow", first, ConstantPattern(2)), mul(first, second)))


def _divided_by_root(x: Pattern, mean_square: Op) -> Pattern:
    with_epsilon = add(mean_square, _EPSILON)
    root = Op("Sqrt", with_epsilon)
    inverse = OneOf(
        Op("Reciprocal", root), Op("Div", ConstantPattern(1), root), Op("Pow", with_epsilon, ConstantPattern(-0.5))
    )
    return OneOf(Op("Div", x, root), mul(x, inverse))


_MEAN = Op("ReduceMean", _X)
_CENTRED = [Op("Sub", _X, _MEAN) for _ in range(3)]  # one node, or one for each use
_VARIANCE, _MEAN_SQUARE = _mean_square(*_CENTRED[:2]), _mean_square(_X, _X)
_STANDARDISED, _RMS_NORMALISED = _divided_by_root(_CENTRED[2], _VARIANCE), _divided_by_root(_X, _MEAN_SQUARE)
_SCALED = mul(_STANDARDISED, _SCALE)


def _layer_norm(x: Tensor, shape: torch.Size, scale: Tensor | None, bias: Tensor | None, epsilon: float) -> Tensor:
    return F.layer_norm(x, shape, scale, bias, epsilon)


def _rms_norm(x: Tensor, shape: torch.Size, scale: Tensor | None, _: Tensor | None, epsilon: float) -> Tensor:
    return F.rms_norm(x, shape, scale, epsilon)


def _normalised(kernel: Callable[..., Tensor], means: list[Op], match: MatchedValues) -> Tensor:
    """Run a matched group on `kernel`. A scale or bias that the kernel cannot take is applied after it."""
    x, epsilon = match.floats(_X), match.number(_EPSILON)
    shape, *others = (_reduced_shape(match, mean, x) for mean in means)
    require(all(other == shape for other in others) and x.numel() and match.least_rank <= x.ndim)
    scale = match.tensor(_SCALE) if _SCALE in match else None
    bias = match.tensor(_BIAS) if _BIAS in match else None
    if scale is not None:
        x = x.to(torch.promote_types(x.dtype, scale.dtype))  # they differ under autocast
    scale_fits, bias_fits = _kernel_takes(scale, shape, x), _kernel_takes(bias, shape, x)
    if scale_fits and bias_fits:
        return kernel(x, shape, scale, bias, epsilon)
    if scale is None or scale_fits:
        y = kernel(x, shape, scale, None, epsilon)
    else:
        y = kernel(x, shape, None, None, epsilon) * scale
    return y if bias is None else y + bias


def _kernel_takes(weight: Tensor | None, shape: torch.Size, x: Tensor) -> bool:
    return weight is None or (weight.shape == shape and weight.dtype == x.dtype)


def _reduced_shape(match: MatchedValues, mean: Op, x: Tensor) -> torch.Size:
    """Return the sizes of the axes that a ReduceMean averages over, which must be the last axes of `x`."""
    axes = match.setting(mean, "axes", 1)
    require(isinstance(axes, list) and axes and match.node(mean).attributes.get("keepdims", 1))
    from_end = sorted(axis - x.ndim if axis >= 0 else axis for axis in axes)
    require(len(axes) <= x.ndim and from_end == list(range(-len(axes), 0)))
    return x.shape[-len(axes) :]


RULES = [
    FusionRule(
        "layer norm",
        OneOf(add(_SCALED, _BIAS), _SCALED, _STANDARDISED),
        partial(_normalised, _layer_norm, [_MEAN, _VARIANCE]),
    ),
    FusionRule(
        "rms norm",
        OneOf(mul(_RMS_NORMALISED, _SCALE), _RMS_NORMALISED),
        partial(_normalised, _rms_norm, [_MEAN_SQUARE]),
    ),
]
