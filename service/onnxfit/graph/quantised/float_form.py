"""Rewrites a quantised program as a float one, with the same results but for float rounding."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

from onnx import GraphProto

from onnxfit.graph.added_nodes import AddedNodes
from onnxfit.graph.ir import Graph, Node, Program
from onnxfit.graph.quantised.grids import UnknownForm
from onnxfit.graph.quantised.operands import Operands
from onnxfit.graph.quantised.operators import translate
from onnxfit.graph.quantised.ownership import TiedBias, settle
from onnxfit.graph.quantised.rounding import Range, real_name
from onnxfit.graph.quantised.tensors import StoredQuantised
from onnxfit.graph.roles import is_quantised
from onnxfit.graph.stored import StoredValue


@dataclass(frozen=True)
class FloatForm:
    """A model as float layers that round where the file does. For a float model, it is the model's own program.

    A quantised weight is a `StoredQuantised` under the name of its levels, and feeds its layer directly. The file's
    float values keep their names. In place of its integer values there are float ones, which `definitions` explains
    to onnxruntime.
    """

    program: Program
    ranges: list[Range] = field(default_factory=list)
    biases: list[TiedBias] = field(default_factory=list)
    definitions: Mapping[str, list[Node]] = field(default_factory=dict)
    refusals: Mapping[str, str] = field(default_factory=dict)  # why a node still reads integers, by its first result

    def ties_to(self, weights: Collection[str], ranges: Collection[Range]) -> list[TiedBias]:
        """Return the biases that have to be rounded again when these weights and ranges change."""
        return [
            tie for tie in self.biases if tie.bias.name in weights or tie.matrix.name in weights or tie.input in ranges
        ]

    def for_the_file(self, nodes: list[Node], wanted: Collection[str] = ()) -> list[Node]:
        """Complete nodes that read this form's values, so that they can be added to the file's graph.

        It also defines the values in `wanted`.
        """
        read = dict.fromkeys([*wanted, *(name for node in nodes for name in node.inputs)])
        defining = [node for name in read for node in self.definitions.get(name, ())]
        constants, floats = AddedNodes(self.program, "::dequantised"), {}
        for name in (name for name in read if name not in wanted):
            if isinstance(stored := self.program.stored.get(name), StoredQuantised):
                floats[name] = constants.constant(stored.read())
        return [*defining, *constants.nodes, *renamed(Graph([], [], nodes), floats).nodes]


def float_form_of(program: Program, main: GraphProto) -> FloatForm:
    """Translate every quantised node that has a float form. The others stay, with the integers that they read.

    `main` is the file's main graph. Only its values can be shown to onnxruntime, and not those inside functions.
    """
    if not any(map(is_quantised, program.graph.walk())):
        return FloatForm(program)
    operands = Operands(program)
    catalogue = operands.catalogue
    graph = _translated(program.graph, operands)

    # A DequantizeLinear of a stored tensor has left a mere copy, which layers need not read through.
    copies = [node for node in graph.walk() if node.kind == "Identity" and node.inputs[0] in catalogue.tensors]
    graph = renamed(graph, {node.outputs[0]: node.inputs[0] for node in copies})
    graph = _without_dead_nodes(graph, [*graph.outputs, *map(real_name, map(program.origin, graph.outputs))])
    stored = {**program.stored, **catalogue.tensors, **catalogue.settings_of_ranges()}
    draft = _with_what_it_reads(graph, stored)

    ranges = [each for each in catalogue.ranges if each.names[0] in draft.stored]
    biases = settle(draft, ranges, operands.range_of)
    tensors = {name: each for name, each in draft.stored.items() if isinstance(each, StoredQuantised)}
    names = {name: each.name for name, each in tensors.items() if each.writable}
    stored |= {names[name]: tensors[name] for name in names}
    final = _with_what_it_reads(renamed(graph, names), stored)

    in_main = {"", *(each.name for each in (*main.input, *main.initializer))}
    in_main.update(name for node in main.node for name in node.output)
    made = {name for node in graph.nodes for name in node.outputs}
    definitions = {
        name: nodes
        for name, nodes in operands.definitions.items()
        if name in made and in_main.issuperset(nodes[0].inputs)
    }
    return FloatForm(final, ranges, biases, definitions, operands.refusals)


def _translated(graph: Graph, operands: Operands) -> Graph:
    with operands.within_a_graph() as nodes:
        for node in graph.nodes:
            if node.subgraphs:
                bodies = {name: _translated(body, operands) for name, body in node.subgraphs.items()}
                nodes.append(replace(node, attributes=node.attributes | bodies))
                continue
            try:
                translate(operands, node)
            except UnknownForm as reason:
                operands.refusals[node.outputs[0]] = str(reason)
                nodes.append(node)
        for name in graph.outputs:  # a loss reads the real numbers behind an output of integers
            with suppress(UnknownForm):
                operands.real_as_made(name)
    return replace(graph, nodes=nodes)


def renamed(graph: Graph, names: Mapping[str, str]) -> Graph:
    """Return the graph with its nodes reading other names."""
    nodes = []
    for node in graph.nodes:
        bodies = {name: renamed(body, names) for name, body in node.subgraphs.items()}
        inputs = [names.get(name, name) for name in node.inputs]
        nodes.append(replace(node, inputs=inputs, attributes=node.attributes | bodies))
    return replace(graph, nodes=nodes)


def _without_dead_nodes(graph: Graph, wanted: list[str]) -> Graph:
    """Drop the nodes that nothing `wanted` needs, such as those that made integers for a node that was translated."""
    nodes = []
    for node in graph.nodes:
        bodies = {name: _without_dead_nodes(body, body.outputs) for name, body in node.subgraphs.items()}
        nodes.append(replace(node, attributes=node.attributes | bodies) if bodies else node)
    return replace(graph, nodes=replace(graph, nodes=nodes).pruned(wanted).nodes)


def _with_what_it_reads(graph: Graph, stored: Mapping[str, StoredValue]) -> Program:
    read = set(graph.captured())
    return Program(graph, {name: each for name, each in stored.items() if name in read})
