"""Operators that onnxruntime had in its own domain before the standard took them up."""

from torch import Tensor

from onnxfit.graph.ir import MICROSOFT
from onnxfit.runtime.ops.attention.linear_attention import causal_conv_with_state, linear_attention
from onnxfit.runtime.ops.indexing import gather_nd
from onnxfit.runtime.ops.layout import triangle
from onnxfit.runtime.ops.spatial.sampling import grid_sample
from onnxfit.runtime.registry import operator
from onnxfit.runtime.values import Unsupported

operator("GatherND", domain=MICROSOFT)(gather_nd)
operator("GridSample", domain=MICROSOFT)(grid_sample)
operator("LinearAttention", domain=MICROSOFT)(linear_attention)
operator("Trilu", domain=MICROSOFT)(triangle)


@operator("CausalConvWithState", domain=MICROSOFT)
def causal_conv_of_any_rank(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    past_state: Tensor | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
    ndim: int = 1,
) -> tuple[Tensor, Tensor]:
    if ndim != 1:
        raise Unsupported(f"{ndim} spatial axes")
    return causal_conv_with_state(x, weight, bias, past_state, activation=activation, dilation=dilation)
