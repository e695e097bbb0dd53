"""Nodes that pool an encoder's output into one vector for each text."""

from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from onnxfit.graph.added_nodes import AddedNodes

_FAR_BELOW = 1e9


class Pool(NamedTuple):
    """How the vectors of a row's tokens become one."""

    kind: str  # mean, first, last or max
    mask: str | None  # the input that is 1 for a real token. Without one, the padding counts too.


def pooled(added: AddedNodes, tokens: str, pool: Pool) -> str:
    """Pool [rows, tokens, features] to [rows, features].

    The sums are matrix products, since the reducing operators take their axes in another way in each opset.
    """
    tokens = added.add("Cast", tokens, to=TensorProto.FLOAT)
    if pool.kind == "first" or (pool.kind == "last" and not pool.mask):
        return added.add("Gather", tokens, added.constant(np.array(0 if pool.kind == "first" else -1)), axis=1)
    if not pool.mask:
        return _over_tokens(added, "GlobalMaxPool" if pool.kind == "max" else "GlobalAveragePool", tokens)

    mask = added.add("Cast", pool.mask, to=TensorProto.FLOAT)
    across = added.add("Reshape", mask, added.constant(np.array([0, 1, -1])))
    down = added.add("Reshape", mask, added.constant(np.array([0, -1, 1])))
    if pool.kind == "max":
        penalty = added.add("Mul", added.add("Sub", down, _number(added, 1)), _number(added, _FAR_BELOW))
        return _over_tokens(added, "GlobalMaxPool", added.add("Add", tokens, penalty))
    count = added.add("MatMul", across, down)
    if pool.kind == "last":
        is_at_the_end = added.add("Equal", added.add("CumSum", across, added.constant(np.array(2))), count)
        shares = added.add("Mul", across, added.add("Cast", is_at_the_end, to=TensorProto.FLOAT))
    else:
        shares = added.add("Div", across, added.add("Max", count, _number(added, 1)))
    return added.add("Flatten", added.add("MatMul", shares, tokens), axis=1)


def _over_tokens(added: AddedNodes, op_type: str, tokens: str) -> str:
    return added.add("Flatten", added.add(op_type, added.add("Transpose", tokens, perm=[0, 2, 1])), axis=1)


def _number(added: AddedNodes, value: float) -> str:
    return added.constant(np.array(value, np.float32))
