"""The layers that take attention's place in recurrent language models, carrying a state instead of a cache."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from onnxfit.runtime.ops.attention.common import merge_heads, repeat_heads, split_heads
from onnxfit.runtime.registry import operator
from onnxfit.runtime.values import Unsupported, widened

# For each update rule: whether it takes the `decay` input, and whether it takes `rate`.
_RULES = {"linear": (False, False), "gated": (True, False), "delta": (False, True), "gated_delta": (True, True)}


@operator("LinearAttention", since=27)
def linear_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past_state: Tensor | None = None,
    decay: Tensor | None = None,
    rate: Tensor | None = None,
    *,
    used: Sequence[bool],
    kv_num_heads: int,
    q_num_heads: int,
    chunk_size: int = 64,
    scale: float = 0.0,
    update_rule: str = "gated_delta",
    v_num_heads: int = 0,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Run linear attention token by token. Returns the output, the last state, and the state after each token.

    `chunk_size` is only a hint, and is ignored.
    """
    if _RULES.get(update_rule) != (decay is not None, rate is not None):
        raise Unsupported(f"the rule {update_rule!r} with these inputs")
    heads = v_num_heads or kv_num_heads
    state_type = query.dtype if past_state is None else past_state.dtype
    queries = repeat_heads(split_heads(widened(query), q_num_heads), max(heads, q_num_heads))
    queries = (queries * (scale or queries.shape[3] ** -0.5)).unflatten(1, (heads, queries.shape[1] // heads))
    keys = repeat_heads(split_heads(widened(key), kv_num_heads), heads)
    values = split_heads(widened(value), heads)
    batch, _, length, width = values.shape
    if past_state is None:
        past_state = keys.new_zeros(batch, heads, keys.shape[3], width)
    state = past_state.to(keys.dtype)
    # Unbinding once keeps the backward pass linear in the length, which indexing in the loop would not.
    decays = None if decay is None else split_heads(widened(decay), heads).exp().unsqueeze(4).unbind(2)
    rates = None if rate is None else widened(rate)[..., None, None].unbind(1)
    tokens = zip(queries.unbind(3), keys.unsqueeze(3).unbind(2), values.unsqueeze(3).unbind(2), strict=True)
    outputs, states = [], []
    for time, (token_query, token_key, token_value) in enumerate(tokens):
        if decays is not None:
            state = state * decays[time]
        if rates is not None:
            token_value = rates[time] * (token_value - token_key @ state)
        state = state + token_key.mT * token_value
        outputs.append(token_query @ state)
        if any(used[2:]):
            states.append(state)
    y = torch.stack(outputs, 3) if length else state.new_zeros(*queries.shape[:4], width)
    history = None
    if any(used[2:]):
        history = torch.stack(states, 1) if length else state.unsqueeze(1)[:, :0]
        history = history.to(state_type)
    return merge_heads(y.flatten(1, 2)).to(query.dtype), state.to(state_type), history


@operator("CausalConvWithState", since=27)
def causal_conv_with_state(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    past_state: Tensor | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> tuple[Tensor, Tensor]:
    if activation not in ("none", "silu", "swish"):
        raise Unsupported(f"the activation {activation!r}")
    if past_state is None:
        reach = (weight.shape[2] - 1) * dilation
        joined = F.pad(x, (reach, 0))
    else:
        joined = torch.cat([past_state, x], 2)
    y = F.conv1d(joined, weight, bias, dilation=dilation, groups=x.shape[1]) if x.shape[2] else x
    if activation != "none":
        y = F.silu(y)
    return y, joined[:, :, x.shape[2] :]
