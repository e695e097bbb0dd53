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


class LayerOrder:
    """Tells what lies before and after the nodes that are taken for a model's layers."""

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


class GraphContext:
    """Answers questions about the nodes around a tensor's use."""

    def __init__(self, program: Program) -> None:
        self.program = program

    @cached_property
    def from_inputs(self) -> set[str]:
        """The values that depend on the model's inputs."""
        return downstream(self.program, self.program.graph.inputs)

    @cached_property
    def from_choices(self) -> set[str]:
        """The values that depend on which of several numbers is the largest or the smallest."""
        choices = [node for node in self.program.graph.walk() if node.op_type in ("ArgMax", "ArgMin", "TopK")]
        return downstream(self.program, (node.outputs[-1] for node in choices))

    @cached_property
    def from_trees(self) -> set[str]:
        """The values that depend on the result of a tree ensemble."""
        trees = [node for node in self.program.graph.walk() if node.op_type in TREES]
        return downstream(self.program, (name for node in trees for name in node.outputs if name))

    @cached_property
    def front_end(self) -> set[Node]:
        """The nodes whose results all end in a magnitude or a logarithm, through signal processing alone."""
        nodes = list(self.program.graph.walk())
        returned = {*self.program.returned_by, *self.program.graph.outputs}
        front_end: set[Node] = set()
        for node in reversed(nodes):
            if node.op_type == "Log" or self._is_magnitude(node):
                front_end.add(node)
            elif node.op_type in _SIGNAL_STEPS and returned.isdisjoint(node.outputs):
                consumers = self.consumers(node)
                if consumers and front_end.issuperset(consumers) and not self.has_learned_bias(node):
                    front_end.add(node)
        return front_end

    @cached_property
    def _before_estimators(self) -> set[Node]:
        """The nodes that make the features of a linear model, an SVM or the trees of `ai.onnx.ml`."""
        estimators = [node for node in self.program.graph.nodes if (node.domain, node.op_type) in WEIGHT_ATTRIBUTES]
        return set(self.program.graph.pruned(node.inputs[0] for node in estimators).nodes) - set(estimators)

    def transforms_features(self, use: Use) -> bool:
        """Whether the tensor is a projection or a kernel map before the estimator of a pipeline.

        The members of a stacked ensemble lie there too, but they have a bias and no cosine.
        """
        if use.role is not Role.MATRIX or use.node not in self._before_estimators:
            return False
        return not self.biases(use.node) or self.feeds(use.node, ("Cos",))

    def consumers(self, node: Node) -> list[Node]:
        """Return the nodes that read the numbers of this node's results, and not only their shape.

        It looks past an Identity, and so past a quantised model's rounding, unless that makes an output.
        """
        readers, pending = [], [name for name in node.outputs if name]
        while pending:
            for reader, _ in self.program.consumers.get(pending.pop(), ()):
                result = reader.outputs[0]
                is_returned = result in self.program.graph.outputs or result in self.program.returned_by
                if reader.op_type == "Identity" and not is_returned:
                    pending.append(result)
                elif reader.op_type not in SHAPE_READERS:
                    readers.append(reader)
        return readers

    def feeds(self, node: Node, operators: Collection[str], depth: int = 4) -> bool:
        """Whether its result reaches one of the operators with no layer in between."""
        for consumer in self.consumers(node):
            passes = consumer.op_type in CARRIERS or consumer.op_type in ("Concat", "Add")
            if consumer.op_type in operators or (depth and passes and self.feeds(consumer, operators, depth - 1)):
                return True
        return False

    def data_producers(self, use: Use) -> list[Node]:
        """Return the nodes that compute the data which the tensor meets.

        It looks back through rearranging operators and through fixed factors.
        """
        producers: dict[Node, None] = {}
        pending = use.other_inputs
        while pending:
            name = pending.pop()
            node = self.program.producers.get(name)
            if name not in self.from_inputs or node is None or node in producers:
                continue
            producers[node] = None
            data = [source for source in node.inputs if source in self.from_inputs]
            rescales = node.op_type in ARITHMETIC | {"Pow", "Sqrt"} and len(data) == 1
            if rescales and node.op_type == "Mul" and 0 in map(self.program.number, node.inputs):
                continue  # `x * 0` only lends its shape
            if rescales or node.op_type in CARRIERS | {"Concat"}:
                pending += data
        return list(producers)

    def reads_magnitudes(self, use: Use) -> bool:
        """Whether the data that the tensor meets is a spectrum."""
        producers = self.data_producers(use)
        sums = [node for node in producers if node.op_type in ("Add", "ReduceSum")]
        summed = [self.program.producers.get(name) for node in sums for name in node.inputs]
        return any(self._is_magnitude(node) for node in (*producers, *summed) if node)

    def layer_biased_by(self, use: Use) -> Node | None:
        """If this use adds the tensor to a product with a stored matrix, return the product's node."""
        if use.node.op_type != "Add":
            return None
        product = self.program.producers.get(self.program.origin(use.node.inputs[1 - use.position], CARRIERS))
        if product is None or product.op_type in LOOKUPS or not self.stored_inputs(product, Role.MATRIX):
            return None
        return product

    def biases(self, node: Node) -> list[StoredValue]:
        """Return the stored tensors that are added to a product's result, by the node itself or straight after it."""
        biases = self.stored_inputs(node, Role.BIAS)
        for consumer in self.consumers(node):
            if consumer.op_type == "Add":
                biases += self.stored_inputs(consumer, Role.UNCLEAR)
        return biases

    def has_learned_bias(self, node: Node) -> bool:
        """Whether it is a product whose bias shows that it was trained, or made to be."""
        if not self.stored_inputs(node, Role.MATRIX):
            return False
        return any(patterns.looks_learned(bias.read()) for bias in self.biases(node))

    def stored_inputs(self, node: Node, role: Role) -> list[StoredValue]:
        """Return the stored tensors behind the node's inputs that have this role."""
        inputs = [name for position, name in enumerate(node.inputs) if role_of(node, position) is role]
        names = [stored_behind(self.program, name) for name in inputs]
        return [self.program.stored[name] for name in names if name]

    def _is_magnitude(self, node: Node) -> bool:
        """Whether it is a norm, or a square that is only summed with other squares."""
        if node.op_type in ("ReduceL2", "ReduceSumSquare"):
            return True
        return self._is_square(node) and all(map(self._sums_squares, self.consumers(node) or [node]))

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
