"""Runs Relu followed by MaxPool the other way round: the result and gradient are the same, from fewer elements."""

from torch import Tensor

from onnxfit.runtime.fusion.patterns import Op, Pattern
from onnxfit.runtime.fusion.rules import FusionRule, MatchedValues, require
from onnxfit.runtime.ops.spatial.pooling import max_pool

_X = Pattern()
_POOL = Op("MaxPool", Op("Relu", _X))


def _pool_first(match: MatchedValues) -> Tensor:
    x, attributes = match.floats(_X), match.node(_POOL).attributes
    # A window that lay wholly in the padding would give 0 in place of minus infinity.
    require(max(attributes.get("dilations", ()), default=1) == 1)
    require(max(attributes.get("pads", ()), default=0) < min(attributes.get("kernel_shape", ()), default=0))
    require(3 <= x.ndim == len(attributes["kernel_shape"]) + 2 <= 5)
    pooled = max_pool(x, **attributes)
    assert isinstance(pooled, Tensor)
    return pooled.relu()


RULES = [FusionRule("relu max pool", _POOL, _pool_first)]
