"""Finds the layer that makes an output's scores, and follows its classes to the end of the graph."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from onnxfit.errors import InvalidSpec
from onnxfit.graph.gradient_flow import downstream
from onnxfit.graph.ir import Node, Program

Shapes = Mapping[str, tuple[int, ...]]

RESHAPING = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze"})
_POOLING = frozenset({"GlobalAveragePool", "GlobalMaxPool", "AveragePool", "MaxPool", "ReduceMean", "ReduceMax"})
_ENDINGS = frozenset({"Softmax", "LogSoftmax", "Sigmoid", "Log", "Normalizer", "ZipMap"})
_PASSING = RESHAPING | _POOLING | _ENDINGS | {"Identity", "Cast", "Dropout", "Transpose", "Resize", "Upsample"}
_LAYERS = ("Gemm", "MatMul", "Conv", "ConvTranspose", "ai.onnx.ml.LinearClassifier")


@dataclass(frozen=True)
class LastLayer:
    """The linear layer or convolution that makes an output's scores."""

    node: Node
    add: Node | None  # adds a bias right after it
    rectified: bool  # and then pooled, which is how both SqueezeNet's scores and many networks' features end

    @property
    def scores(self) -> str:
        return (self.add or self.node).outputs[-1]

    def products(self, program: Program) -> list[str]:
        """List the values from the layer's own result up to the Add of its bias. There are none without that."""
        names = _fed(program, self.add) if self.add else []
        while names and names[-1] != self.node.outputs[0]:
            names.append(program.producers[names[-1]].inputs[0])
        return names

    @property
    def axis(self) -> int:
        """The axis of `scores` that holds the classes."""
        return 1 if self.node.op_type in ("Conv", "ConvTranspose") else -1


@dataclass(frozen=True)
class HeadTail:
    """All that is computed from the last layer's scores."""

    nodes: list[Node]
    axes: dict[str, int]  # the values that have a number for each class, with the axis of the classes
    labels: set[str]  # the values that hold the winning class's label


def find_last_layer(program: Program, output: str) -> LastLayer | None:
    """Walk back from an output to its last layer. None if it has none that can be replaced."""
    name, pooled, rectified = output, False, False
    while node := program.producers.get(name):
        fed = _fed(program, node)
        layer: Node | None = node
        add = None
        if node.kind == "Add" and len(fed) == 1:  # a bias
            add = node
            layer = program.producers.get(program.origin(fed[0]))  # a quantised model rounds in between
        if layer and layer.kind in _LAYERS and _fed(program, layer) == layer.inputs[:1]:
            plain = layer.attributes.get("group", 1) == 1 and name == (add or layer).outputs[-1]
            matrix = program.stored.get(layer.inputs[1])
            is_no_matrix = layer.op_type == "MatMul" and matrix is not None and len(matrix.shape) != 2
            makes_features = rectified and (matrix is None or set(matrix.shape[2:]) != {1})
            if not plain or is_no_matrix or makes_features:
                return None
            return LastLayer(layer, add, rectified)
        pooled = pooled or node.op_type in _POOLING
        rectified = rectified or node.op_type == "Relu" or _hides_a_relu(program, node)
        if not (source := _source(program, node)) or (rectified and not pooled):
            break
        name = source
    return None


def find_summed_layers(program: Program, output: str) -> list[LastLayer]:
    """Walk back from an output to its last layer, or to several whose scores are added up, as LR-ASPP's are."""
    if layer := find_last_layer(program, output):
        return [layer]
    node = program.producers.get(output)
    while node and node.op_type in _PASSING:
        node = program.producers.get(node.inputs[0])
    if node is None or node.kind != "Add" or len(set(_fed(program, node))) != 2:
        return []
    first, second = (find_summed_layers(program, name) for name in node.inputs)
    if not (first and second):
        return []
    return list(dict.fromkeys([*first, *second]))


def follow(program: Program, layers: list[LastLayer], shapes: Shapes) -> HeadTail:
    """Follow the classes from a last layer, or from several that are added up, to the graph's outputs.

    Raises `InvalidSpec` at a node that may depend on the number of classes in a way that is not known here.
    """
    axes = {layer.scores: layer.axis % len(shapes[layer.scores]) for layer in layers}
    labels = {name for layer in layers for name in layer.node.outputs[:-1]}
    positions: set[str] = set()  # the values that hold the winning class's index
    after = {node for layer in layers for node in nodes_after(program, layer)}
    nodes = [node for node in program.graph.nodes if node in after]
    for node in nodes:
        first, made = node.inputs[0], node.outputs[0]
        source = _source(program, node)
        keeps = node.op_type in (*RESHAPING, "Identity", "Cast")
        if source in axes and (axis := _axis_after(node, source, axes[source], shapes)) is not None:
            axes[made] = axis
        elif len(layers) > 1 and node.kind == "Add" and first in axes and axes[first] == axes.get(node.inputs[1]):
            axes[made] = axes[first]
        elif (node.op_type == "ArgMax" and first in axes) or (keeps and first in positions):
            positions.add(made)
        elif (keeps and first in labels) or (is_lookup(program, node) and node.inputs[1] in positions):
            labels.add(made)
        elif not _only_completes_a_pair(program, node):
            raise cannot_follow(node)
    for layer in layers:
        products = layer.products(program)
        for name in products:
            for consumer, _ in program.consumers.get(name, []):
                if consumer is not layer.add and consumer.outputs[0] not in products:
                    raise cannot_follow(consumer)
    return HeadTail(nodes, axes, labels)


def nodes_after(program: Program, layer: LastLayer) -> list[Node]:
    """List the nodes that depend on a layer's results, in the graph's order."""
    after = downstream(program, (layer.add or layer.node).outputs)
    return [node for node in program.graph.nodes if node.outputs[0] in after and node not in (layer.node, layer.add)]


def is_lookup(program: Program, node: Node) -> bool:
    """Tell whether a node picks entries from a stored table, such as the list of labels."""
    return node.op_type in ("ArrayFeatureExtractor", "Gather") and node.inputs[0] in program.stored


def cannot_follow(node: Node) -> InvalidSpec:
    return InvalidSpec(
        f"The last layer cannot be replaced, since {node.label} uses its scores in a way that cannot be carried over "
        'to other classes. Export the model without that step, or give "head": {"kind": "add"}.',
        "head_unsupported",
    )


def _hides_a_relu(program: Program, node: Node) -> bool:
    """Whether a node rounds a layer's result to a range with no negative numbers."""
    source = program.producers.get(node.inputs[0]) if node.attributes.get("rectifies") else None
    return source is not None and source.op_type in ("Add", *_LAYERS)


def _fed(program: Program, node: Node) -> list[str]:
    """List a node's inputs that depend on the data."""
    return [name for name in node.inputs if name and not program.is_constant(name)]


def _source(program: Program, node: Node) -> str | None:
    """Find the input whose classes a node passes on, without mixing them."""
    if node.op_type in _PASSING or node.op_type == "Relu":
        return node.inputs[0]
    if node.op_type in ("Mul", "Div") and program.number(node.inputs[1]) is not None:
        return node.inputs[0]
    if _is_pair(program, node):
        return node.inputs[1]
    return None


def _is_pair(program: Program, node: Node) -> bool:
    """Tell whether a node joins `1 - p` and a sigmoid's `p`, as scikit-learn does for two classes."""
    if node.op_type != "Concat" or len(node.inputs) != 2:
        return False
    rest, chance = (program.producers.get(name) for name in node.inputs)
    if rest is None or chance is None or (rest.op_type, chance.op_type) != ("Sub", "Sigmoid"):
        return False
    return rest.inputs[1] == node.inputs[1] and program.number(rest.inputs[0]) == 1


def _only_completes_a_pair(program: Program, node: Node) -> bool:
    consumers = program.consumers.get(node.outputs[0], [])
    is_inner = node.op_type == "Sub" and node.outputs[0] not in program.graph.outputs
    return is_inner and all(_is_pair(program, consumer) for consumer, _ in consumers)


def _axis_after(node: Node, source: str, axis: int, shapes: Shapes) -> int | None:
    """Find the class axis of a node's result, given that of its input. None if the classes do not pass through."""
    if source not in shapes or node.outputs[0] not in shapes:  # a ZipMap's dictionaries
        return axis
    before, after = shapes[source], shapes[node.outputs[0]]
    if node.op_type == "Concat":
        return 1 if before[1:] == (1,) and after[1:] == (2,) else None
    if node.op_type in RESHAPING and before[1:] in ((), (1,)) and before[axis:] in ((), (1,)):
        return 1  # a row's single score, whose axis may come and go
    if node.op_type in RESHAPING and len(before) == 4 and axis == 1 == before[1]:  # a picture of a single channel
        rows, _, height, width = before
        if after == (rows, height, width):
            return 1
        if after[0] == rows and after[-1] == 1 and after[1:-1] == (height, width):
            return 3
    if node.op_type == "Transpose":
        return list(node.attributes.get("perm", reversed(range(len(before))))).index(axis)
    fitting = [place for place, size in enumerate(after) if size == before[axis]]
    if node.op_type in RESHAPING:
        fitting = [place for place in fitting if math.prod(after[place:]) == math.prod(before[axis:])]
        # Axis 0 is usually the batch, which may have that size by chance.
        return min(fitting, key=lambda place: (place == 0, place), default=None)
    if len(after) != len(before) and axis != 1:  # counted from the end, since axes before it have gone
        axis += len(after) - len(before)
    return axis if axis in fitting else None
