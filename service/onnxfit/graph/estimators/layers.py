"""Finds the layers whose scores are linear in their weights: dense layers, SVMs, tree ensembles and naive Bayes."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from onnxfit.graph.estimators.naive_bayes import NaiveBayes, find_naive_bayes
from onnxfit.graph.gradient_flow import downstream
from onnxfit.graph.ir import SVMS, TREES, Node, Program

Kind = Literal["dense", "kernel", "trees", "gaussian", "bernoulli"]

_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("LinearRegressor", "LinearClassifier"), "dense"),
    **dict.fromkeys(SVMS, "kernel"),
    **dict.fromkeys(TREES, "trees"),
}


@dataclass(frozen=True, eq=False)
class Layer:
    kind: Kind
    node: Node
    features: str  # the value that it takes
    result: str  # the value that it gives
    matrix: str
    bias: str = ""
    others: tuple[str, ...] = ()  # further stored tensors that must change with these
    by_output: bool = False  # whether the matrix has a line for each output, and not for each feature

    @property
    def weights(self) -> list[str]:
        return [name for name in (self.matrix, self.bias, *self.others) if name]


def find_layers(program: Program, trained: Collection[str]) -> list[Layer]:
    """Those of the main graph that have a trained weight. A weight that several share goes with the first."""
    found = [_as_a_layer(each) for each in find_naive_bayes(program)]
    taken = {name for layer in found for name in layer.weights}
    for node in program.graph.nodes:
        if (layer := _layer_at(program, node)) and taken.isdisjoint(layer.weights):
            found.append(layer)
            taken.update(layer.weights)
    return [layer for layer in found if any(name in trained for name in layer.weights)]


def first_layers(program: Program, layers: list[Layer], trained: Collection[str]) -> list[Layer]:
    """Those whose features training cannot change, and whose weights reach the outputs through their result alone."""
    changing = downstream(program, trained)
    found = []
    for layer in (each for each in layers if each.features not in changing):
        rest = program.graph.cut_at([layer.result]).pruned(program.graph.outputs)
        if set(layer.weights).isdisjoint(rest.captured()):
            found.append(layer)
    return found


def last_layers(program: Program, layers: list[Layer], trained: Collection[str]) -> list[Layer]:
    """Those whose result meets no other trained weight."""
    beside_a_weight = [name for node in program.graph.nodes if set(node.reads) & set(trained) for name in node.reads]
    earlier = program.graph.pruned([*beside_a_weight, *(layer.features for layer in layers)])
    made_earlier = {name for node in earlier.nodes for name in node.outputs}
    return [layer for layer in layers if layer.result not in made_earlier]


def _as_a_layer(bayes: NaiveBayes) -> Layer:
    matrix, others = bayes.likelihood[0], bayes.likelihood[1:]
    return Layer(bayes.kind, bayes.last, bayes.features, bayes.last.outputs[0], matrix, bayes.priors, others)


def _layer_at(program: Program, node: Node) -> Layer | None:
    if kind := _KINDS.get(node.op_type):
        features, matrix, *rest = [*node.inputs, ""]
        others = tuple(name for name in rest[1:] if name)
        return Layer(kind, node, features, node.outputs[-1], matrix, rest[0], others, True) if matrix else None
    if node.kind not in ("MatMul", "Gemm") or program.is_constant(node.inputs[0]):
        return None
    settings = node.attributes
    if settings.get("transA") or (settings.get("alpha", 1), settings.get("beta", 1)) != (1, 1):
        return None
    matrix, by_output = program.origin(node.inputs[1]), bool(settings.get("transB"))
    turning = program.producers.get(matrix)
    if turning and turning.op_type == "Transpose" and turning.attributes.get("perm", [1, 0]) == [1, 0]:
        matrix, by_output = program.origin(turning.inputs[0]), not by_output
    if matrix not in program.stored or len(shape := program.stored[matrix].shape) not in (1, 2):
        return None
    outputs = 1 if len(shape) == 1 else shape[0 if by_output else 1]
    last, bias = _bias_of(program, node)
    if bias and not _is_a_line(program, bias, outputs, len(shape)):
        if last is node:
            return None
        last, bias = node, ""
    return Layer("dense", node, node.inputs[0], last.outputs[0], matrix, bias, by_output=by_output)


def _bias_of(program: Program, product: Node) -> tuple[Node, str]:
    """The node that adds something to a product, and what it adds."""
    if len(product.inputs) > 2 and product.inputs[2]:
        return product, program.origin(product.inputs[2])
    readers = program.consumers.get(product.outputs[0], [])
    if len(readers) == 1 and readers[0][0].op_type == "Add" and product.outputs[0] not in program.graph.outputs:
        adding, position = readers[0]
        return adding, program.origin(adding.inputs[1 - position])
    return product, ""


def _is_a_line(program: Program, name: str, length: int, most_axes: int) -> bool:
    """Whether it is stored, with one number for each output."""
    stored = program.stored.get(name)
    if stored is None or len(stored.shape) > most_axes:
        return False
    return stored.shape in ((length,), (1, length)) or (length == 1 and not stored.shape)
