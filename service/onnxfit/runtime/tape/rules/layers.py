"""Rules for dense layers, normalisation and dropout."""

import math
from collections.abc import Sequence

from onnxfit.runtime.tape.builder import Number, require
from onnxfit.runtime.tape.rules.registry import rule
from onnxfit.runtime.tape.values import Value

Gradients = tuple[Value, Value, Value]  # of the input, the gain and the shift


@rule("mm.default", "bmm.default")
def product(left: Value, right: Value) -> Value:
    return left.of(left.builder.product(left.operand, right.operand))


@rule("addmm.default", "baddbmm.default")
def product_with_bias(bias: Value, left: Value, right: Value, beta: Number = 1, alpha: Number = 1) -> Value:
    require(beta)  # with 0, a bias of NaN must not count
    return product(left, right) * alpha + bias * beta


@rule("native_dropout_backward")
def dropout_backward(gradient: Value, mask: Value, scale: float) -> Value:
    return gradient * mask * scale


def _affine(normal: Value, gain: Value | None, shift: Value | None) -> Value:
    if gain is not None:
        normal = normal * gain
    return normal if shift is None else normal + shift


def _through_statistics(gradient: Value, normal: Value, axes: Sequence[int]) -> Value:
    """The gradient of a normalised value, less the parts that its own mean and variance take back."""
    return gradient - gradient.mean(axes) - normal * (gradient * normal).mean(axes)


@rule("native_layer_norm")
def layer_norm(x: Value, shape: list[int], gain: Value | None, shift: Value | None, eps: float) -> tuple[Value, ...]:
    axes = range(-len(shape), 0)
    mean = x.mean(axes)
    centred = x - mean
    scale = 1 / ((centred * centred).mean(axes) + eps).sqrt()
    return _affine(centred * scale, gain, shift), mean, scale


@rule("native_layer_norm_backward")
def layer_norm_backward(
    gradient: Value, x: Value, shape: list[int], mean: Value, scale: Value, gain: Value | None, *_: object
) -> Gradients:
    rows = range(x.ndim - len(shape))
    require(rows)
    normal = (x - mean) * scale
    of_x = _through_statistics(_affine(gradient, gain, None), normal, range(-len(shape), 0)) * scale
    return of_x, (gradient * normal).sum(rows).reshaped(*shape), gradient.sum(rows).reshaped(*shape)


def _by_channel(x: Value, *vectors: Value | None) -> list[Value | None]:
    return [each and each.reshaped(x.shape[1], *[1] * (x.ndim - 2)) for each in vectors]


@rule("native_batch_norm")
def batch_norm(
    x: Value,
    gain: Value | None,
    shift: Value | None,
    running_mean: Value | None,
    running_variance: Value | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Value, ...]:
    gain, shift, running_mean, running_variance = _by_channel(x, gain, shift, running_mean, running_variance)
    axes, count = [0, *range(2, x.ndim)], math.prod(x.shape) // x.shape[1]
    mean, variance = running_mean, running_variance
    if training or mean is None or variance is None:
        require(count > 1)
        mean = x.mean(axes)
        centred = x - mean
        variance = (centred * centred).mean(axes)
    else:
        centred = x - mean
    scale = 1 / (variance + eps).sqrt()
    y = _affine(centred * scale, gain, shift)
    if training and running_mean and running_variance:
        running_mean.write(running_mean * (1 - momentum) + mean * momentum)
        running_variance.write(running_variance * (1 - momentum) + variance * (momentum * count / (count - 1)))
    return y, mean.reshaped(x.shape[1]), scale.reshaped(x.shape[1])


@rule("native_batch_norm_backward")
def batch_norm_backward(
    gradient: Value,
    x: Value,
    gain: Value | None,
    running_mean: Value | None,
    running_variance: Value | None,
    batch_mean: Value | None,
    batch_scale: Value | None,
    training: bool,
    eps: float,
    wanted: list[bool],
) -> Gradients:
    axes = [0, *range(2, x.ndim)]
    if training:
        gain, mean, scale = _by_channel(x, gain, batch_mean, batch_scale)
    else:
        gain, mean, variance = _by_channel(x, gain, running_mean, running_variance)
        scale = variance and 1 / (variance + eps).sqrt()
    assert mean is not None
    assert scale is not None
    normal = (x - mean) * scale
    of_x = _through_statistics(gradient, normal, axes) if training else gradient
    of_gain, of_shift = (each.sum(axes).reshaped(x.shape[1]) for each in (gradient * normal, gradient))
    return of_x * _affine(scale, gain, None), of_gain, of_shift
