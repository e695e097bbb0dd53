"""Where a node lies in a model: in a front end, among the layers, or in the decoding of their result."""

from collections.abc import Collection, Iterable
from functools import cached_property

from onnxfit.graph.gradient_flow import differentiated, downstream
from onnxfit.graph.ir import SHAPE_READERS, TREES, WEIGHT_ATTRIBUTES, Node, Program
from onnxfit.graph.roles import CARRIERS, Role, role_of
from onnxfit.graph.stored import StoredValue
from onnxfit.graph.weights import patterns
from onnxfit.graph.weights.uses import Use, stored_behind

ARITHMETIC = frozenset({"Add", "Sub", "Mul", "Div"})
LOOKUPS = frozenset({"Gather", "GatherND", "GatherElements", "ArrayFeatureExtractor"})
SCATTERS = frozenset({"Scatter", "ScatterElements", "ScatterND"})
# What signal processing is made of. An activation or a normalisation shows that the network has begun.
_SIGNAL_STEPS = (CARRIERS | ARITHMETIC | SCATTERS) | {
    *("Concat", "MatMul", "Gemm", "Einsum", "Conv", "AveragePool", "STFT", "DFT", "Gather"),
    *("Pow", "Sqrt", "Abs", "Clip", "Max", "ReduceSum", "ReduceMean"),
}


class Layers:
    """What lies before and after the nodes that are taken for a model's layers."""

    def __init__(self, program: Program, nodes: Iterable[Node]) -> None:
        self.nodes = set(nodes)
        self._after = downstream(program, (name for node in self.nodes for name in node.outputs if name))
        self._before = differentiated(program, (name for node in self.nodes for name in node.inputs))

    def precede(self, node: Node) -> bool:
        """Whether the node reads anything that a layer has computed."""
        return not self._after.isdisjoint(node.inputs)

    def follow(self, node: Node) -> bool:
        """Whether a layer reads anything that the node has computed."""
        return not self._before.isdisjoint(node.outputs)


class Places:
    """Answers questions on the nodes around a tensor's use."""

    def __init__(self, program: Program) -> None:
        self.program = program

    @cached_property
    def from_inputs(self) -> set[str]:
        return downstream(self.program, self.program.graph.inputs)

    @cached_property
    def from_choices(self) -> set[str]:
        """The values that depend on which of several numbers is the largest or the smallest."""
        choices = [node for node in self.program.graph.walk() if node.op_type in ("ArgMax", "ArgMin", "TopK")]
        return downstream(self.program, (node.outputs[-1] for node in choices))

    @cached_property
    def from_trees(self) -> set[str]:
        trees = [node for node in self.program.graph.walk() if node.op_type in TREES]
        return downstream(self.program, (name for node in trees for name in node.outputs if name))

    @cached_property
    def front_end(self) -> set[Node]:
        """The nodes whose results all end in a magnitude or a logarithm, through signal processing alone."""
        nodes = list(self.program.graph.walk())
        returned = {name for node in nodes for body in node.subgraphs.values() for name in body.outputs}
        returned.update(self.program.graph.outputs)
        found: set[Node] = set()
        for node in reversed(nodes):
            if node.op_type == "Log" or self._is_magnitude(node):
                found.add(node)
            elif node.op_type in _SIGNAL_STEPS and returned.isdisjoint(node.outputs):
                takers = self.takers(node)
                if takers and found.issuperset(takers) and not self.has_learned_bias(node):
                    found.add(node)
        return found

    @cached_property
    def _before_estimators(self) -> set[Node]:
        """The nodes that make the features of a linear model, an SVM or the trees of `ai.onnx.ml`."""
        estimators = [node for node in self.program.graph.nodes if (node.domain, node.op_type) in WEIGHT_ATTRIBUTES]
        return set(self.program.graph.pruned(node.inputs[0] for node in estimators).nodes) - set(estimators)

    def transforms_features(self, use: Use) -> bool:
        """Whether it is a projection or a kernel map in a pipeline. A stack's members have a bias, and no cosine."""
        if use.role is not Role.MATRIX or use.node not in self._before_estimators:
            return False
        return not self.biases(use.node) or self.feeds(use.node, ("Cos",))

    def takers(self, node: Node) -> list[Node]:
        """The nodes that read the numbers of its results."""
        found = [taker for name in node.outputs if name for taker, _ in self.program.consumers.get(name, ())]
        return [taker for taker in found if taker.op_type not in SHAPE_READERS]

    def feeds(self, node: Node, operators: Collection[str], depth: int = 4) -> bool:
        """Whether its result reaches one of the operators with no layer in between."""
        for taker in self.takers(node):
            passes = taker.op_type in CARRIERS or taker.op_type in ("Concat", "Add")
            if taker.op_type in operators or (depth and passes and self.feeds(taker, operators, depth - 1)):
                return True
        return False

    def makers(self, use: Use) -> list[Node]:
        """The nodes that make the data which the tensor meets, back through rearranging and through fixed factors."""
        found: dict[Node, None] = {}
        pending = use.other_inputs
        while pending:
            name = pending.pop()
            node = self.program.producers.get(name)
            if name not in self.from_inputs or node is None or node in found:
                continue
            found[node] = None
            data = [each for each in node.inputs if each in self.from_inputs]
            rescales = node.op_type in ARITHMETIC | {"Pow", "Sqrt"} and len(data) == 1
            if rescales and node.op_type == "Mul" and 0 in map(self.program.number, node.inputs):
                continue  # `x * 0` only lends its shape
            if rescales or node.op_type in CARRIERS | {"Concat"}:
                pending += data
        return list(found)

    def reads_magnitudes(self, use: Use) -> bool:
        """Whether the data that the tensor meets is a spectrum."""
        makers = self.makers(use)
        sums = [node for node in makers if node.op_type in ("Add", "ReduceSum")]
        summed = [self.program.producers.get(name) for node in sums for name in node.inputs]
        return any(self._is_magnitude(node) for node in (*makers, *summed) if node)

    def layer_biased_by(self, use: Use) -> Node | None:
        """The product with a stored matrix to whose result an Add joins the tensor."""
        if use.node.op_type != "Add":
            return None
        maker = self.program.producers.get(self.program.origin(use.node.inputs[1 - use.position], CARRIERS))
        if maker is None or maker.op_type in LOOKUPS or not self.stored_inputs(maker, Role.MATRIX):
            return None
        return maker

    def biases(self, node: Node) -> list[StoredValue]:
        """What is added to a product's result, by the node itself or straight after it."""
        found = self.stored_inputs(node, Role.BIAS)
        for taker in self.takers(node):
            if taker.op_type == "Add":
                found += self.stored_inputs(taker, Role.UNCLEAR)
        return found

    def has_learned_bias(self, node: Node) -> bool:
        """Whether it is a product whose bias shows that it was trained, or made to be."""
        if not self.stored_inputs(node, Role.MATRIX):
            return False
        return any(patterns.looks_learned(bias.read()) for bias in self.biases(node))

    def stored_inputs(self, node: Node, role: Role) -> list[StoredValue]:
        inputs = [name for position, name in enumerate(node.inputs) if role_of(node, position) is role]
        names = [stored_behind(self.program, name) for name in inputs]
        return [self.program.stored[name] for name in names if name]

    def _is_magnitude(self, node: Node) -> bool:
        """Whether it is a norm, or a square that is only summed with other squares."""
        if node.op_type in ("ReduceL2", "ReduceSumSquare"):
            return True
        return self._is_square(node) and all(map(self._sums_squares, self.takers(node) or [node]))

    def _is_square(self, node: Node | None) -> bool:
        if node is None or len(node.inputs) != 2:
            return False
        if node.op_type == "Pow":
            return self.program.number(node.inputs[1]) == 2
        return node.op_type == "Mul" and node.inputs[0] == node.inputs[1]

    def _sums_squares(self, node: Node) -> bool:
        if node.op_type == "Add":
            return all(self._is_square(self.program.producers.get(name)) for name in node.inputs)
        return node.op_type == "ReduceSum"
