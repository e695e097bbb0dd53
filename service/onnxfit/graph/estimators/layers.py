"""Finds the layers whose scores are linear in their weights: dense layers, SVMs, tree ensembles and naive Bayes."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from onnxfit.graph.estimators.naive_bayes import NaiveBayes, find_naive_bayes
from onnxfit.graph.gradient_flow import downstream
from onnxfit.graph.ir import SVMS, TREES, Node, Program

LayerKind = Literal["dense", "kernel", "trees", "gaussian", "bernoulli"]

_KINDS: dict[str, LayerKind] = {
    **dict.fromkeys(("LinearRegressor", "LinearClassifier"), "dense"),
    **dict.fromkeys(SVMS, "kernel"),
    **dict.fromkeys(TREES, "trees"),
}


@dataclass(frozen=True, eq=False)
class Layer:
    """A layer whose scores are linear in its weights, with the names of its input, result and stored tensors."""

    kind: LayerKind
    node: Node
    features: str  # the value that it takes
    result: str  # the value that it gives
    matrix: str
    bias: str = ""
    others: tuple[str, ...] = ()  # further stored tensors that must change with these
    by_output: bool = False  # whether the matrix has a row for each output, and not for each feature

    @property
    def weights(self) -> list[str]:
        return [name for name in (self.matrix, self.bias, *self.others) if name]


def find_layers(program: Program, trained: Collection[str]) -> list[Layer]:
    """Return the main graph's layers that have a trained weight. A shared weight goes with the first of its layers."""
    layers = [_as_a_layer(bayes) for bayes in find_naive_bayes(program)]
    taken = {name for layer in layers for name in layer.weights}
    for node in program.graph.nodes:
        if (layer := _layer_at(program, node)) and taken.isdisjoint(layer.weights):
            layers.append(layer)
            taken.update(layer.weights)
    changing = set(trained)
    return [layer for layer in layers if not changing.isdisjoint(layer.weights)]


def first_layers(program: Program, layers: list[Layer], trained: Collection[str]) -> list[Layer]:
    """Return the layers whose features training cannot change, and whose weights act only through their result."""
    changing = downstream(program, trained)
    first = []
    for layer in layers:
        if layer.features in changing:
            continue
        rest = program.graph.cut_at([layer.result]).pruned(program.graph.outputs)
        if set(layer.weights).isdisjoint(rest.captured()):
            first.append(layer)
    return first


def last_layers(program: Program, layers: list[Layer], trained: Collection[str]) -> list[Layer]:
    """Return the layers whose result meets no other trained weight."""
    changing = set(trained)
    beside_a_weight = [name for node in program.graph.nodes if changing.intersection(node.reads) for name in node.reads]
    earlier = program.graph.pruned([*beside_a_weight, *(layer.features for layer in layers)])
    made_earlier = {name for node in earlier.nodes for name in node.outputs}
    return [layer for layer in layers if layer.result not in made_earlier]


def _as_a_layer(bayes: NaiveBayes) -> Layer:
    matrix, others = bayes.likelihood[0], bayes.likelihood[1:]
    return Layer(bayes.kind, bayes.last, bayes.features, bayes.last.outputs[0], matrix, bayes.priors, others)


def _layer_at(program: Program, node: Node) -> Layer | None:
    if kind := _KINDS.get(node.op_type):
        features, matrix, *rest = [*node.inputs, ""]
        if not matrix:
            return None
        others = tuple(name for name in rest[1:] if name)
        return Layer(kind, node, features, node.outputs[-1], matrix, rest[0], others, by_output=True)
    if node.kind not in ("MatMul", "Gemm") or program.is_constant(node.inputs[0]):
        return None
    settings = node.attributes
    if settings.get("transA") or (settings.get("alpha", 1), settings.get("beta", 1)) != (1, 1):
        return None
    matrix = program.origin(node.inputs[1])
    by_output = bool(settings.get("transB"))
    transpose = program.producers.get(matrix)
    if transpose and transpose.op_type == "Transpose" and transpose.attributes.get("perm", [1, 0]) == [1, 0]:
        matrix = program.origin(transpose.inputs[0])
        by_output = not by_output
    if matrix not in program.stored or len(shape := program.stored[matrix].shape) not in (1, 2):
        return None
    output_axis = 0 if by_output else 1
    outputs = 1 if len(shape) == 1 else shape[output_axis]
    last, bias = _bias_of(program, node)
    if bias and not _is_bias_vector(program, bias, outputs, len(shape)):
        if last is node:
            return None
        last, bias = node, ""
    return Layer("dense", node, node.inputs[0], last.outputs[0], matrix, bias, by_output=by_output)


def _bias_of(program: Program, product: Node) -> tuple[Node, str]:
    """Return the node that adds a bias to a product, and that bias. Without one, they are the product and ""."""
    if len(product.inputs) > 2 and product.inputs[2]:
        return product, program.origin(product.inputs[2])
    readers = program.consumers.get(product.outputs[0], [])
    if len(readers) == 1 and readers[0][0].op_type == "Add" and product.outputs[0] not in program.graph.outputs:
        adding, position = readers[0]
        return adding, program.origin(adding.inputs[1 - position])
    return product, ""


def _is_bias_vector(program: Program, name: str, length: int, most_axes: int) -> bool:
    """Whether the value is a stored tensor with one number for each output."""
    stored = program.stored.get(name)
    if stored is None or len(stored.shape) > most_axes:
        return False
    return stored.shape in ((length,), (1, length)) or (length == 1 and not stored.shape)
