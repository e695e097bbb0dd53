"""Finds a detector's last layers, and the nodes that decode their results into boxes and scores."""

from collections.abc import Collection
from dataclasses import dataclass

from onnxfit.graph.gradient_flow import downstream
from onnxfit.graph.ir import SHAPE_READERS, Graph, Node, Program
from onnxfit.graph.roles import CARRIERS

_LAYERS = ("Conv", "ConvTranspose", "MatMul", "Gemm")
# After one of these, a value no longer has an entry for each candidate and class.
_SELECTING = ("NonMaxSuppression", "TopK", "NonZero", "Compress", "ArgMax", "ReduceMax")


@dataclass(frozen=True)
class OutputLayer:
    """A layer that no other follows."""

    node: Node
    add: Node | None  # adds a bias right after it

    @property
    def result(self) -> str:
        return (self.add or self.node).outputs[0]

    @property
    def has_cells(self) -> bool:
        """Whether it gives a feature map, with its channels first. Otherwise they are last."""
        return self.node.op_type.startswith("Conv")


@dataclass(frozen=True)
class Decoder:
    """The part of a graph from its last layers up to any selection among the candidates, such as NMS."""

    layers: list[OutputLayer]
    nodes: list[Node]
    picks_without_nms: bool  # the graph goes on to take the best candidates, and lets them overlap

    @classmethod
    def of(cls, program: Program, learned: Collection[str]) -> "Decoder":
        """`learned` names the weights. A product with any other matrix, such as a table of bins, only decodes."""
        layers = [_with_its_bias(program, node) for node in _last_layers(program, learned)]
        results = [layer.result for layer in layers]
        after = downstream(program, results).difference(results)
        tail = [node for node in program.graph.nodes if node.outputs[0] in after]
        selecting = [node for node in tail if node.op_type in _SELECTING or node.subgraphs]
        selected = {name for node in selecting for name in node.outputs}
        inputs = {name for result in results for name in program.inputs_behind(result)}
        nodes = []
        for node in program.graph.nodes:
            if not selected.isdisjoint(node.reads):  # unlike `downstream`, this follows shapes too
                selected.update(filter(None, node.outputs))
            elif node.outputs[0] in after - selected and inputs.issuperset(program.inputs_behind(node.outputs[0])):
                nodes.append(node)
        kinds = {inner.op_type for node in selecting for inner in node.walk()}
        return cls(layers, nodes, "TopK" in kinds and "NonMaxSuppression" not in kinds)

    @property
    def values(self) -> list[str]:
        """The last layers' results and all that is decoded from them, in the graph's order."""
        return [*(layer.result for layer in self.layers), *(name for node in self.nodes for name in node.outputs)]


def has_nms(graph: Graph) -> bool:
    return any(inner.op_type == "NonMaxSuppression" for node in graph.nodes for inner in node.walk())


def own_resizing(program: Program) -> tuple[str, str] | None:
    """If the graph resizes its image, the resized one, and what its first layer gets, which may be padded."""
    layers = (node for node in program.graph.nodes if node.op_type == "Conv")
    first = next((node.inputs[0] for node in layers if not program.is_constant(node.inputs[0])), None)
    if first is None:
        return None
    resized = [node.outputs[0] for node in program.graph.pruned([first]).nodes if node.op_type == "Resize"]
    return (resized[-1], first) if resized else None


def _last_layers(program: Program, learned: Collection[str]) -> list[Node]:
    before_a_layer: set[str] = set()
    last = []
    for node in reversed(program.graph.pruned(program.graph.outputs).nodes):
        is_followed = not before_a_layer.isdisjoint(node.outputs)
        is_layer = node.op_type in _LAYERS and program.origin(node.inputs[1], CARRIERS) in learned
        if is_layer and not is_followed:
            last.append(node)
        if (is_layer or is_followed) and node.op_type not in SHAPE_READERS:
            before_a_layer.update(node.reads)
    return last[::-1]


def _with_its_bias(program: Program, node: Node) -> OutputLayer:
    readers = [reader for reader, _ in program.consumers.get(node.outputs[0], ())]
    has_own_bias = any(node.inputs[2:])
    if has_own_bias or len(readers) != 1 or readers[0].op_type != "Add":
        return OutputLayer(node, None)
    is_a_bias = any(map(program.is_constant, readers[0].inputs))
    return OutputLayer(node, readers[0] if is_a_bias else None)
