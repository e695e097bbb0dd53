"""Guesses which stored tensors were never learned.

Each public function returns the reason, or None for a weight.

In doubt a tensor is frozen: a frozen weight costs little, and a trained constant ruins the model.
"""

import numpy as np

from onnxfit.graph.quantised.tensors import StoredQuantised
from onnxfit.graph.roles import CARRIERS, Role
from onnxfit.graph.stored import Array, StoredValue
from onnxfit.graph.weights import patterns
from onnxfit.graph.weights.places import ARITHMETIC, LOOKUPS, SCATTERS, GraphContext, LayerOrder
from onnxfit.graph.weights.uses import Use, UseFinder

_WAVES = ("Sin", "Cos")
_PRODUCTS = frozenset({"MatMul", "FusedMatMul", "TransposeMatMul", "Gemm", "FusedGemm", "Einsum"})
_CONVOLUTIONS = frozenset({"Conv", "ConvTranspose", "FusedConv"})
_ACTIVATIONS = ("Relu", "LeakyRelu", "PRelu", "Elu", "Selu", "Gelu", "Tanh", "Sigmoid", "Softplus", "Mish", "HardSwish")
_REDUCTIONS = ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceLogSumExp")
_MOST_ROWS = 4096  # of a matrix, to keep the cost of a large one down
_MOST_COLOURS = 4


def by_place(stored: StoredValue, uses: list[Use], context: GraphContext, layers: LayerOrder) -> str | None:
    """Classify a tensor by its place in the graph alone. These reasons hold even if the model has no other weights."""
    if not stored.shape:
        return "it is a single number"
    nodes = [use.node for use in uses]
    if all(node.op_type in LOOKUPS for node in nodes):
        if all(node.inputs[1] in context.from_trees and not layers.follow(node) for node in nodes):
            return "it is a table of results, by the number of a tree's leaf"
        # A table of matrices may be a mixture's experts, and one that a layer reads may be a codebook.
        is_chosen = all(node.inputs[1] in context.from_choices and not layers.follow(node) for node in nodes)
        if is_chosen and len(stored.shape) <= 2:
            return "it is a table that decodes the model's result"
        return None
    if all(context.transforms_features(use) for use in uses):
        return "it transforms the features, before the estimator that ends a pipeline"
    if all(node in context.front_end and layers.follow(node) and not layers.precede(node) for node in nodes):
        return "it is part of a front end, before a magnitude or a logarithm"
    return None


def matrix(stored: StoredValue, uses: list[Use], context: GraphContext, layers: LayerOrder) -> str | None:
    """Classify the matrix of a product or a lookup, or the kernel of a convolution."""
    operators = {use.node.op_type for use in uses}
    if not operators <= _PRODUCTS | _CONVOLUTIONS | LOOKUPS:
        return None  # such as a recurrent layer, which no one uses to apply a constant
    values, level = _read(stored, _MOST_ROWS), _level_of(stored)
    if patterns.is_falling(values) and all(context.feeds(use.node, _WAVES) for use in uses):
        return "it looks like the frequencies of a position encoding"
    if patterns.follows_a_formula(values, level):
        return "its numbers follow a formula, as those of filters, windows and bins do"
    if operators <= LOOKUPS:
        return _table(values, level, uses, context)
    if patterns.is_filter_bank(values):
        return "it looks like a filter bank"

    # The evidence from here on is weaker, and a bias that was learned outweighs most of it.
    is_a_layer = any(context.has_learned_bias(use.node) and use.position == 1 for use in uses)
    if operators <= _CONVOLUTIONS:
        reason = _kernel(values, uses, layers, is_a_layer)
    else:
        reason = _factor(values, uses, context, layers, is_a_layer)
    if reason or is_a_layer or patterns.looks_initialised(values):
        return reason
    if patterns.is_round(values):
        return "it holds round numbers, which training does not leave"
    if patterns.is_never_negative(values) and all(context.reads_magnitudes(use) for use in uses):
        return "it looks like a filter bank"
    if values.squeeze().ndim == 1 and all(_decodes(use, context, layers, ("Softmax",)) for use in uses):
        return "it looks like the bins that decode a softmax"
    return None


def operand(stored: StoredValue, uses: list[Use], context: GraphContext, layers: LayerOrder) -> str | None:
    """Classify a tensor that is not a matrix. `layers` has only the layers that were learned."""
    values, level = _read(stored), _level_of(stored)
    # The intercept of a model of prices may be as far below 0 as a mask is.
    is_an_intercept = (
        values.all() and np.isfinite(values).all() and all(_is_a_bias(use, context, layers) for use in uses)
    )
    if patterns.is_mask(values) and not is_an_intercept:
        return "it looks like a mask"
    if all(_is_group_norm_filler(use, context) for use in uses) and patterns.has_only_0_and_1(values, level):
        return "it is the fixed part of a group normalisation"
    if patterns.is_sinusoid(values, level):
        return "it looks like a table of sines and cosines"
    if any(use.role in (Role.BIAS, Role.SCALE) for use in uses):
        return None
    if any(_is_the_bias_of_a_layer(use, context, layers) for use in uses):
        is_table = values.squeeze().ndim > 1
        is_regular = (
            patterns.is_round(values) or patterns.is_grid(values, level) or patterns.follows_a_formula(values, level)
        )
        return "it looks like a mask or a grid" if is_table and is_regular else None
    return _by_values(values, level, uses, context) or _by_arithmetic(values, uses, context, layers)


def _table(values: Array, level: float, uses: list[Use], context: GraphContext) -> str | None:
    if patterns.is_uniform(values):
        return None
    if patterns.is_mask(values) or patterns.is_sinusoid(values, level) or patterns.is_round(values):
        return "it looks like a fixed table"
    if patterns.is_sorted(values):
        return "it looks like a table of bins"
    if all(_looks_up_statistics(use, context) for use in uses):
        return "it looks like a mean or a deviation"
    return None


def _kernel(values: Array, uses: list[Use], layers: LayerOrder, is_a_layer: bool) -> str | None:
    at_an_end = all(not layers.precede(use.node) or not layers.follow(use.node) for use in uses)
    if at_an_end and len(values) <= _MOST_COLOURS and patterns.scales_each_channel(values):
        return "it scales the pixels"
    if patterns.is_average(values):
        return "it is the kernel of an average"
    if patterns.looks_initialised(values):
        return None
    # A network may learn kernels that are symmetric by design, but those mix channels and have a bias.
    is_depthwise = values.ndim < 3 or values.shape[1] == 1
    if (is_depthwise or not is_a_layer or patterns.is_round(values)) and patterns.is_symmetric_kernel(values):
        return "it looks like a fixed filter, such as a blur or an edge detector"
    if is_depthwise and not is_a_layer and patterns.repeats_its_filters(values):
        return "it applies the same fixed filters to each channel"
    return None


def _factor(values: Array, uses: list[Use], context: GraphContext, layers: LayerOrder, is_a_layer: bool) -> str | None:
    on_the_left = all(use.position == 0 for use in uses)
    if patterns.is_symmetric(values) or patterns.is_adjacency(values, on_the_left):
        return "it looks like an adjacency matrix"
    source = context.program.producers.get(uses[0].node.inputs[0])
    is_centred = source is not None and source.op_type == "Sub" and not layers.precede(source)
    # An orthogonal initialisation looks the same, but has a bias or an activation after it.
    is_a_layer = is_a_layer or context.feeds(uses[0].node, _ACTIVATIONS) or patterns.looks_initialised(values)
    if is_centred and not is_a_layer and patterns.is_projection(values):
        return "it looks like principal components"
    return None


def _by_values(values: Array, level: float, uses: list[Use], context: GraphContext) -> str | None:
    # A learned bias on attention is a few numbers, repeated along the diagonals.
    biases_attention = values.squeeze().ndim > 1 and all(context.feeds(use.node, ("Softmax",)) for use in uses)
    is_grid = not values.any() if biases_attention else patterns.is_grid(values, level)
    if patterns.is_round(values) or is_grid:
        return "it looks like a mask or a grid"
    if not biases_attention and patterns.follows_a_formula(values, level):
        return "its numbers follow a formula, as those of filters, windows and bins do"
    if patterns.is_adjacency(values, on_the_left=False):
        return "it looks like an adjacency matrix"
    if all(use.node.op_type in SCATTERS for use in uses) and values.min() >= 0:
        return "it looks like a filter bank"  # a sparse layer's weights have both signs
    return None


def _by_arithmetic(values: Array, uses: list[Use], context: GraphContext, layers: LayerOrder) -> str | None:
    operators = {use.node.op_type for use in uses}
    if operators <= {"Mul", "Div"} and all(context.feeds(use.node, _WAVES) for use in uses):
        return "it looks like the frequencies of a position encoding"
    if layers.nodes and operators <= ARITHMETIC:
        meets_data = any(name in context.from_inputs for use in uses for name in use.other_inputs)
        if meets_data and not any(layers.precede(use.node) for use in uses):
            return "it scales the model's input"
        if all(_rescales_the_result(values, use, context, layers) for use in uses):
            return "it decodes or rescales the result of the last layer"
    if all(_subtracts_or_divides(use) or _is_variance(use, context) for use in uses):
        return "it looks like a mean or a deviation"
    if values.size == 1:
        return "it is a single number"
    if patterns.is_uniform(values) and not operators & {"Add", "Mul", "Sum", "Concat"}:
        return "it is a constant fill"
    return None


def _read(stored: StoredValue, most_rows: int | None = None) -> Array:
    values = stored.view()[:most_rows]
    return values if values.dtype == np.float64 else values.astype(np.float32, copy=False)


def _level_of(stored: StoredValue) -> float:
    """Return the widest distance between two levels of a quantised tensor, and 0 for any other."""
    return float(np.abs(stored.scale.values.astype(np.float32)).max()) if isinstance(stored, StoredQuantised) else 0.0


def _decodes(use: Use, context: GraphContext, layers: LayerOrder, operators: tuple[str, ...]) -> bool:
    """Whether the tensor meets the result of one of these operators, after the last layer."""
    return not layers.follow(use.node) and any(node.op_type in operators for node in context.data_producers(use))


def _rescales_the_result(values: Array, use: Use, context: GraphContext, layers: LayerOrder) -> bool:
    """Whether the tensor only rescales or decodes what the last layer gives."""
    if layers.follow(use.node) or not layers.precede(use.node):
        return False
    if patterns.is_uniform(values):
        return values.flat[0] not in (0, 1)  # the initial values of a bias and a gain
    if _decodes(use, context, layers, ("Softmax",)):
        return True
    if context.feeds(use.node, _REDUCTIONS):
        return False  # a layer that is spelt out as a product and a sum
    # A layer with a bias can learn whatever scaling follows it, so nothing is lost by freezing that.
    follows_a_layer = any(node in layers.nodes and context.biases(node) for node in context.data_producers(use))
    return follows_a_layer or _decodes(use, context, layers, ("Exp", "Sigmoid"))


def _is_a_bias(use: Use, context: GraphContext, layers: LayerOrder) -> bool:
    return use.role is Role.BIAS or _is_the_bias_of_a_layer(use, context, layers)


def _is_the_bias_of_a_layer(use: Use, context: GraphContext, layers: LayerOrder) -> bool:
    """Whether it is added to a product that has no bias of its own, and that is or follows a learned layer."""
    product = context.layer_biased_by(use)
    return product is not None and layers.precede(use.node) and not context.stored_inputs(product, Role.BIAS)


def _looks_up_statistics(use: Use, context: GraphContext) -> bool:
    """Whether the rows that are looked up serve only to standardise an input, such as one series of many."""
    finder = UseFinder(context.program)
    onward = [later for name in use.node.outputs for later in finder.follow(name)[0]]
    if not onward or not all(map(_subtracts_or_divides, onward)):
        return False
    for later in onward:
        data = context.program.origin(later.node.inputs[0], CARRIERS | {"Sub"})
        if data not in context.program.graph.inputs:
            return False
    return True


def _subtracts_or_divides(use: Use) -> bool:
    return use.node.op_type in ("Sub", "Div") and use.position == 1


def _is_variance(use: Use, context: GraphContext) -> bool:
    """Whether the tensor goes into a square root, directly or after an Add."""
    roots = context.consumers(use.node) if use.node.op_type == "Add" else [use.node]
    return bool(roots) and all(node.op_type == "Sqrt" for node in roots)


def _is_group_norm_filler(use: Use, context: GraphContext) -> bool:
    if use.node.op_type != "InstanceNormalization":
        return False
    producer = context.program.producers.get(context.program.origin(use.node.inputs[0]))
    return producer is not None and producer.op_type == "Reshape"
