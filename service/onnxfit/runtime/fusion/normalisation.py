"""LayerNorm and RMSNorm over the last axes, with the scale and the bias that follow."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from onnxfit.runtime.fusion.patterns import ConstantPattern, OneOf, Op, Pattern, add, mul
from onnxfit.runtime.fusion.rules import Found, FusionRule, require

_X, _SCALE, _BIAS, _EPSILON = Pattern(), Pattern(), Pattern(), ConstantPattern()


def _mean_square(first: Pattern, second: Pattern) -> Op:
    return Op("ReduceMean", OneOf(Op("Pow", first, ConstantPattern(2)), mul(first, second)))


def _over_root(x: Pattern, mean_square: Op) -> Pattern:
    lifted = add(mean_square, _EPSILON)
    root = Op("Sqrt", lifted)
    inverse = OneOf(
        Op("Reciprocal", root), Op("Div", ConstantPattern(1), root), Op("Pow", lifted, ConstantPattern(-0.5))
    )
    return OneOf(Op("Div", x, root), mul(x, inverse))


_MEAN = Op("ReduceMean", _X)
_CENTRED = [Op("Sub", _X, _MEAN) for _ in range(3)]  # one node, or one for each use
_VARIANCE, _MEAN_SQUARE = _mean_square(*_CENTRED[:2]), _mean_square(_X, _X)
_STANDARDISED, _UNIT = _over_root(_CENTRED[2], _VARIANCE), _over_root(_X, _MEAN_SQUARE)
_SCALED = mul(_STANDARDISED, _SCALE)


def _layer_norm(x: Tensor, shape: torch.Size, scale: Tensor | None, bias: Tensor | None, epsilon: float) -> Tensor:
    return F.layer_norm(x, shape, scale, bias, epsilon)


def _rms_norm(x: Tensor, shape: torch.Size, scale: Tensor | None, _: Tensor | None, epsilon: float) -> Tensor:
    return F.rms_norm(x, shape, scale, epsilon)


def _normalised(kernel: Callable[..., Tensor], means: list[Op], found: Found) -> Tensor:
    x, epsilon = found.floats(_X), found.number(_EPSILON)
    shape, *others = (_reduced_shape(found, mean, x) for mean in means)
    require(all(each == shape for each in others) and x.numel() and found.least_rank <= x.ndim)
    scale, bias = (found.tensor(each) if each in found else None for each in (_SCALE, _BIAS))
    if scale is not None:
        x = x.to(torch.promote_types(x.dtype, scale.dtype))  # they differ under autocast
    fits = [each is None or (each.shape == shape and each.dtype == x.dtype) for each in (scale, bias)]
    if all(fits):
        return kernel(x, shape, scale, bias, epsilon)
    y = kernel(x, shape, scale if fits[0] else None, None, epsilon)
    y = y if scale is None or fits[0] else y * scale
    return y if bias is None else y + bias


def _reduced_shape(found: Found, mean: Op, x: Tensor) -> torch.Size:
    axes = found.setting(mean, "axes", 1)
    require(isinstance(axes, list) and axes and found.node(mean).attributes.get("keepdims", 1))
    from_end = sorted(axis - x.ndim if axis >= 0 else axis for axis in axes)
    require(len(axes) <= x.ndim and from_end == list(range(-len(axes), 0)))
    return x.shape[-len(axes) :]


RULES = [
    FusionRule(
        "layer norm",
        OneOf(add(_SCALED, _BIAS), _SCALED, _STANDARDISED),
        partial(_normalised, _layer_norm, [_MEAN, _VARIANCE]),
    ),
    FusionRule("rms norm", OneOf(mul(_UNIT, _SCALE), _UNIT), partial(_normalised, _rms_norm, [_MEAN_SQUARE])),
]
