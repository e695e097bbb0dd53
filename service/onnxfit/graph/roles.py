"""The role that a stored tensor has for the operator that takes it, such as weight matrix, bias or setting."""

import re
from enum import Enum, auto
from functools import lru_cache

from onnxfit.graph.ir import MICROSOFT, SVMS, TREES, Node


class Role(Enum):
    """What an operator uses one of its inputs for."""

    MATRIX = auto()  # of a product, a convolution or a lookup
    BIAS = auto()
    SCALE = auto()  # of a normalisation or an activation
    STATISTIC = auto()  # a running mean or variance
    SETTING = auto()  # never a weight
    UNCLEAR = auto()  # arithmetic, where weights and constants look alike


M, B, S, X, U = Role.MATRIX, Role.BIAS, Role.SCALE, Role.SETTING, Role.UNCLEAR

# By input position; positions past the end are settings. Operators that are not listed are `UNCLEAR` throughout.
_ROLES: dict[str, tuple[Role, ...]] = {
    **dict.fromkeys(("MatMul", "FusedMatMul", "TransposeMatMul"), (M, M)),
    **dict.fromkeys(("Gemm", "FusedGemm"), (M, M, B)),
    **dict.fromkeys(("Conv", "ConvTranspose", "FusedConv", "NhwcConv"), (U, M, B, U)),
    **dict.fromkeys(("LinearRegressor", "LinearClassifier"), (U, M, B)),
    **dict.fromkeys(SVMS, (U, M, B, B)),
    **dict.fromkeys(TREES, (X, M, B)),
    **dict.fromkeys(("Gather", "GatherND", "GatherElements"), (M,)),
    **dict.fromkeys(("RNN", "GRU"), (U, M, M, B, X, U)),
    **dict.fromkeys(("InstanceNormalization", "LayerNormalization", "GroupNormalization"), (U, S, B)),
    **dict.fromkeys(("RMSNormalization", "SimplifiedLayerNormalization", "PRelu"), (U, S)),
    **dict.fromkeys(("BiasGelu", "FastGelu", "BiasSplitGelu"), (U, B)),
    **dict.fromkeys(("Clip", "Pow", "Pad", "Dropout", "Resize", "Upsample", "RotaryEmbedding", "RoiAlign"), (U,)),
    **dict.fromkeys(("CastLike", "NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"), (U,)),
    **dict.fromkeys(("STFT", "QuantizeLinear"), (U,)),
    **dict.fromkeys(("Range", "OneHot", "NonMaxSuppression"), ()),
    **dict.fromkeys(("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "If"), ()),
    "Einsum": (M,) * 8,
    "DeformConv": (U, M, U, B, U),
    "LSTM": (U, M, M, B, X, U, U, S),
    "BatchNormalization": (U, S, B, Role.STATISTIC, Role.STATISTIC),
    "Attention": (U, U, U, U),
    "com.microsoft.Attention": (U, M, B, X, X, U),
    "MultiHeadAttention": (U, U, U, B, X, U),
    "GroupQueryAttention": (U, U, U, X, X, X, X, X, X, X, U, B),
    "CausalConvWithState": (U, M, B, U),
    "GroupNorm": (U, S, B),
    "SkipLayerNormalization": (U, U, S, B, B),
    "SkipSimplifiedLayerNormalization": (U, U, S, B),
    "EmbedLayerNormalization": (X, X, M, M, M, S, B),
}

# The first input of these comes out rearranged or retyped, and is still the same weight.
CARRIERS = frozenset(
    {"Identity", "Cast", "CastLike", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile"}
    | {"Slice", "Split", "Pad", "Neg"}
)
# The names that ONNX and onnxruntime give to operators on quantised tensors
_QUANTISED = re.compile(r"^Q[A-Z]|[Qq]uantize|Integer|NBits|Bnb4|FpQ4")


def is_quantised(node: Node) -> bool:
    """Whether the node makes or reads quantised tensors. A float form keeps only those that it cannot translate."""
    return node.domain in ("", MICROSOFT) and _has_a_quantised_name(node.op_type)


@lru_cache(maxsize=1024)
def _has_a_quantised_name(op_type: str) -> bool:
    return bool(_QUANTISED.search(op_type))


def role_of(node: Node, position: int) -> Role:
    """Return the role of the node's input at this position."""
    roles = _ROLES.get(node.kind, _ROLES.get(node.op_type))
    if roles is None:
        return Role.SETTING if is_quantised(node) else Role.UNCLEAR
    return roles[position] if position < len(roles) else Role.SETTING


def carries(node: Node, position: int) -> bool:
    """Whether the node only rearranges or retypes this input, so that a weight stays the same weight."""
    return position == 0 and node.op_type in CARRIERS
