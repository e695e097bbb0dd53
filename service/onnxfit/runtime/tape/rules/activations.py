"""Rules for activation functions and their derivatives, with torch's choices at the kinks."""

import math

from onnxfit.runtime.tape.builder import require
from onnxfit.runtime.tape.rules.registry import rule
from onnxfit.runtime.tape.values import Value

_GELU_SLOPE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715  # of the approximation by tanh

rule("tanh")(Value.tanh)
rule("sigmoid")(Value.sigmoid)


@rule("tanh_backward")
def tanh_backward(gradient: Value, y: Value) -> Value:
    return gradient * (1 - y * y)


@rule("sigmoid_backward")
def sigmoid_backward(gradient: Value, y: Value) -> Value:
    return gradient * (1 - y) * y


@rule("relu")
def relu(x: Value) -> Value:
    return x.at_least(0)


@rule("threshold_backward")
def relu_backward(gradient: Value, x: Value, threshold: float) -> Value:
    return (x <= threshold).choose(0, gradient)


@rule("leaky_relu")
def leaky_relu(x: Value, slope: float = 0.01) -> Value:
    return (x > 0).choose(x, x * slope)


@rule("leaky_relu_backward")
def leaky_relu_backward(gradient: Value, x: Value, slope: float, is_result: bool) -> Value:
    return (x > 0).choose(gradient, gradient * slope)


@rule("hardtanh")
def hardtanh(x: Value, low: float = -1, high: float = 1) -> Value:
    return x.at_least(low).at_most(high)


@rule("hardtanh_backward")
def hardtanh_backward(gradient: Value, x: Value, low: float, high: float) -> Value:
    return ((x > low) * (x < high)).choose(gradient, 0)


@rule("hardsigmoid")
def hardsigmoid(x: Value) -> Value:
    return hardtanh(x + 3, 0, 6) / 6


@rule("hardsigmoid_backward")
def hardsigmoid_backward(gradient: Value, x: Value) -> Value:
    return hardtanh_backward(gradient / 6, x, -3, 3)


@rule("hardswish")
def hardswish(x: Value) -> Value:
    return x * hardsigmoid(x)


@rule("hardswish_backward")
def hardswish_backward(gradient: Value, x: Value) -> Value:
    return (x <= -3).choose(0, (x < 3).choose(gradient * (x / 3 + 0.5), gradient))


@rule("elu")
def elu(x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    return (x > 0).choose(x * scale, (x * input_scale).expm1() * (alpha * scale))


@rule("elu_backward")
def elu_backward(gradient: Value, alpha: float, scale: float, input_scale: float, is_result: bool, x: Value) -> Value:
    require(not is_result)
    slope = (x * input_scale).exp() * (alpha * scale * input_scale)
    return gradient * (x <= 0).choose(slope, scale)


@rule("softplus")
def softplus(x: Value, beta: float = 1, threshold: float = 20) -> Value:
    scaled = x * beta
    return (scaled > threshold).choose(x, scaled.exp().log1p() * (1 / beta))


@rule("softplus_backward")
def softplus_backward(gradient: Value, x: Value, beta: float, threshold: float) -> Value:
    scaled = x * beta
    return (scaled > threshold).choose(gradient, gradient * scaled.sigmoid())


@rule("silu")
def silu(x: Value) -> Value:
    return x * x.sigmoid()


@rule("silu_backward")
def silu_backward(gradient: Value, x: Value) -> Value:
    share = x.sigmoid()
    return gradient * share * (1 + x * (1 - share))


def _gelu_curve(x: Value, approximate: str) -> Value:
    """The function that rises from -1 to 1 within GELU."""
    if approximate == "tanh":
        return ((x + x * x * x * _GELU_CUBIC) * _GELU_SLOPE).tanh()
    return (x * math.sqrt(0.5)).erf()


@rule("gelu")
def gelu(x: Value, approximate: str = "none") -> Value:
    return x * 0.5 * (1 + _gelu_curve(x, approximate))


@rule("gelu_backward")
def gelu_backward(gradient: Value, x: Value, approximate: str = "none") -> Value:
    curve = _gelu_curve(x, approximate)
    slope = (x * x * -0.5).exp()
    if approximate == "tanh":
        slope = (1 - curve * curve) * (1 + x * x * (3 * _GELU_CUBIC))
    return gradient * 0.5 * (1 + curve + x * slope * _GELU_SLOPE)


@rule("logit")
def logit(x: Value, eps: float | None = None) -> Value:
    if eps is not None:
        x = hardtanh(x, eps, 1 - eps)
    return (x / (1 - x)).log()


@rule("logit_backward")
def logit_backward(gradient: Value, x: Value, eps: float | None = None) -> Value:
    low, outside = (0, math.nan) if eps is None else (eps, 0)
    return ((x >= low) * (x <= 1 - low)).choose(gradient / abs(x * (1 - x)), outside)


@rule("_softmax")
def softmax(x: Value, axis: int, widens: bool) -> Value:
    grown = (x - x.largest([axis])).exp()
    return grown / grown.sum([axis])


@rule("_softmax_backward_data")
def softmax_backward(gradient: Value, y: Value, axis: int, input_type: object) -> Value:
    return y * (gradient - (gradient * y).sum([axis]))


@rule("_log_softmax")
def log_softmax(x: Value, axis: int, widens: bool) -> Value:
    shifted = x - x.largest([axis])
    return shifted - shifted.exp().sum([axis]).log()


@rule("_log_softmax_backward_data")
def log_softmax_backward(gradient: Value, y: Value, axis: int, input_type: object) -> Value:
    return gradient - y.exp() * gradient.sum([axis])
