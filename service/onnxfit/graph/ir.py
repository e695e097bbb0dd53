"""The intermediate representation (IR) that onnxfit reads a model in: a `Program` of `Node`s."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, wraps
from typing import Any, TypeVar

from onnx import AttributeProto, NodeProto, helper

from onnxfit.graph.stored import StoredValue

ML = "ai.onnx.ml"
MICROSOFT = "com.microsoft"
ROUNDING = "onnxfit.rounding"  # of the nodes that round, in the float form of a quantised model
SHAPE_READERS = ("Shape", "Size")  # their results do not depend on the numbers in their input
TREES = ("TreeEnsembleRegressor", "TreeEnsembleClassifier", "TreeEnsemble")
SVMS = ("SVMRegressor", "SVMClassifier")
Found = TypeVar("Found")

# Attributes that hold weights, also with `_as_tensor` after their name. Each becomes a further input, in this order.
WEIGHT_ATTRIBUTES = {
    (ML, "LinearRegressor"): ("coefficients", "intercepts"),
    (ML, "LinearClassifier"): ("coefficients", "intercepts"),
    (ML, "SVMRegressor"): ("coefficients", "rho"),
    (ML, "SVMClassifier"): ("coefficients", "rho", "prob_b"),
    (ML, "TreeEnsembleRegressor"): ("target_weights", "base_values"),
    (ML, "TreeEnsembleClassifier"): ("class_weights", "base_values"),
    (ML, "TreeEnsemble"): ("leaf_weights",),
}


@dataclass(eq=False)
class Node:
    """One operator call, with its attributes as Python values. Nodes compare and hash by identity."""

    op_type: str
    inputs: list[str]  # "" stands for an optional input that is left out
    outputs: list[str]
    opset: int
    domain: str = ""
    name: str = ""
    attributes: dict[str, Any] = field(default_factory=dict)  # numbers, text, lists, arrays and `Graph`s
    attribute_protos: list[AttributeProto] = field(default_factory=list)
    derived: dict[str, Any] = field(default_factory=dict)  # a cache of slow results, which copies share

    @property
    def kind(self) -> str:
        """The operator's name, with its domain unless that is the default one."""
        return f"{self.domain}.{self.op_type}" if self.domain else self.op_type

    @property
    def label(self) -> str:
        """How a message names this node."""
        if self.name:
            return f"node {self.name!r} ({self.kind})"
        return f"the {self.kind} node that makes {next(filter(None, self.outputs), '')!r}"

    @cached_property
    def subgraphs(self) -> dict[str, "Graph"]:
        return {name: value for name, value in self.attributes.items() if isinstance(value, Graph)}

    @cached_property
    def reads(self) -> list[str]:
        """Its inputs, and what its subgraphs take from the graphs around them."""
        names = [*self.inputs, *(name for graph in self.subgraphs.values() for name in graph.captured())]
        return [name for name in dict.fromkeys(names) if name]

    def walk(self) -> Iterator["Node"]:
        """Yield this node, and then the nodes of its subgraphs."""
        yield self
        for graph in self.subgraphs.values():
            yield from graph.walk()

    def to_proto(self) -> NodeProto:
        """Convert the node back to ONNX. Weight attributes, which are extra inputs here, become attributes again."""
        inputs = self.inputs[:1] if (self.domain, self.op_type) in WEIGHT_ATTRIBUTES else self.inputs
        proto = helper.make_node(self.op_type, inputs, self.outputs, self.name, domain=self.domain)
        proto.attribute.extend(self.attribute_protos)
        return proto


@dataclass(eq=False)
class Graph:
    """The main graph or a subgraph, with its nodes in topological order. Initializers are not among its `inputs`."""

    inputs: list[str]
    outputs: list[str]
    nodes: list[Node]

    def walk(self) -> Iterator[Node]:
        """Every node, those of subgraphs included."""
        for node in self.nodes:
            yield from node.walk()

    def captured(self) -> list[str]:
        """The names that it reads but does not define: stored tensors, and values of outer graphs."""
        defined = {*self.inputs, *(name for node in self.nodes for name in node.outputs)}
        read = [*(name for node in self.nodes for name in node.reads), *self.outputs]
        return [name for name in dict.fromkeys(read) if name not in defined]

    def pruned(self, outputs: Iterable[str]) -> "Graph":
        """Return the part of the graph that computes `outputs`, with only the inputs that it needs."""
        outputs = list(outputs)
        needed = set(outputs)
        kept = []
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs):
                needed.update(node.reads)
                kept.append(node)
        return Graph([name for name in self.inputs if name in needed], outputs, kept[::-1])

    def cut_at(self, names: list[str]) -> "Graph":
        """Return the graph with these values as extra inputs.

        The nodes that produced them stay, for any other outputs.
        """
        cut = set(names)
        nodes = []
        for node in self.nodes:
            outputs = ["" if name in cut else name for name in node.outputs]
            nodes.append(node if outputs == node.outputs else replace(node, outputs=outputs))
        return Graph([*self.inputs, *names], self.outputs, nodes)


@dataclass(eq=False)
class Program:
    """A model's graph, simplified for analysis, together with the tensors that its file stores.

    `lowering.lower` builds it. Local functions are inlined, every value has a unique name, and all stored numbers are
    in `stored`, however the file holds them. For a model that computes `y = Softmax(Gemm(x, w, b))`:

        program.graph.inputs       # ["x"]
        program.producers["y"]     # the Softmax node
        program.consumers["w"]     # [(the Gemm node, 1)]
        program.stored["w"].read() # the weight, as a NumPy array

    A program is never serialised. The user gets their own file back, in which `stored[name].write` has replaced
    numbers. So the graph is treated as read-only, and methods such as `pruned` return a new program.
    """

    graph: Graph
    stored: dict[str, StoredValue]  # initializers, Constant nodes and weight attributes, of every scope
    derived: dict[object, Any] = field(default_factory=dict, init=False, repr=False)  # see `once_per_program`

    def pruned(self, outputs: Iterable[str]) -> "Program":
        """Return the part of the program that computes `outputs`, with only the stored tensors that it reads."""
        graph = self.graph.pruned(outputs)
        return Program(graph, {name: self.stored[name] for name in graph.captured()})

    def extended(self, nodes: list[Node]) -> "Program":
        """Return the program with these nodes appended to its main graph."""
        return Program(replace(self.graph, nodes=[*self.graph.nodes, *nodes]), self.stored)

    def origin(self, name: str, through: Collection[str] = ("Identity",)) -> str:
        """Trace a value back through the first inputs of the operators in `through`, and return where that ends."""
        while (node := self.producers.get(name)) and node.op_type in through:
            name = node.inputs[0]
        return name

    def is_constant(self, name: str) -> bool:
        """Whether the value depends on none of the model's inputs."""
        return not self._input_bits.get(name)

    def inputs_behind(self, name: str) -> list[str]:
        """Return the inputs that are needed to compute a value of the main graph."""
        bits = self._input_bits.get(name, 0)
        return [input_name for place, input_name in enumerate(self.graph.inputs) if bits >> place & 1]

    def number(self, name: str) -> Any:
        """Return the value of a stored tensor that has one element, or None for any other value."""
        stored = self.stored.get(name)
        if not stored or math.prod(stored.shape) != 1:
            return None
        return stored.read().item()

    @cached_property
    def size(self) -> int:
        """How many numbers it stores."""
        return sum(math.prod(stored.shape) for stored in self.stored.values())

    @cached_property
    def producers(self) -> dict[str, Node]:
        """For each value, the node that computes it."""
        return {name: node for node in self.graph.walk() for name in node.outputs if name}

    @cached_property
    def consumers(self) -> dict[str, list[tuple[Node, int]]]:
        """For each value, the nodes that take it, and as which input."""
        consumers: dict[str, list[tuple[Node, int]]] = {}
        for node in self.graph.walk():
            for position, name in enumerate(node.inputs):
                consumers.setdefault(name, []).append((node, position))
        return consumers

    @cached_property
    def owners(self) -> dict[str, Node]:
        """For each input of a subgraph, the node that has that subgraph."""
        return {name: node for node in self.graph.walk() for body in node.subgraphs.values() for name in body.inputs}

    @cached_property
    def returned_by(self) -> dict[str, list[Node]]:
        """For each value that a subgraph returns, the nodes that have such a subgraph."""
        nodes: dict[str, list[Node]] = {}
        for node in self.graph.walk():
            for name in (name for body in node.subgraphs.values() for name in body.outputs):
                nodes.setdefault(name, []).append(node)
        return nodes

    @cached_property
    def _input_bits(self) -> dict[str, int]:
        """For each value of the main graph, a bit for each input that it needs."""
        bits = {name: 1 << place for place, name in enumerate(self.graph.inputs)}
        for node in self.graph.nodes:
            needed = 0
            for name in node.reads:
                needed |= bits.get(name, 0)
            bits.update((name, needed) for name in node.outputs if name)
        return bits


def once_per_program(find: Callable[[Program], Found]) -> Callable[[Program], Found]:
    """Decorate a search of a whole graph, so that asking for each weight or output costs no more than asking once.

    Its callers share the result, and must not change it.
    """

    @wraps(find)
    def remembered(program: Program) -> Found:
        if find not in program.derived:
            program.derived[find] = find(program)
        found: Found = program.derived[find]
        return found

    return remembered
