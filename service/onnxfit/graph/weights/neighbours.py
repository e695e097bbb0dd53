"""Finds the training rows that a model stores to compare new ones with, as nearest neighbours do."""

from onnxfit.graph.gradient_flow import downstream
from onnxfit.graph.ir import Node, Program
from onnxfit.graph.weights.places import LOOKUPS

STORED_ROWS = "it holds the rows that the model was fitted on, or their labels"


def stored_rows(program: Program) -> set[str]:
    """Return the stored tensors that distances are measured to, and the tables that those distances pick from."""
    measured_to = (program.origin(node.inputs[1], ("Identity", "Div")) for node in _distance_nodes(program))
    return {*measured_to, *(node.inputs[0] for node in neighbour_lookups(program))} & program.stored.keys()


def neighbour_lookups(program: Program) -> list[Node]:
    """Return the nodes that fetch the labels of the nearest stored rows."""
    distances = downstream(program, (name for node in _distance_nodes(program) for name in node.outputs))
    lookups = (node for node in program.graph.nodes if node.op_type in LOOKUPS)
    return [node for node in lookups if node.inputs[0] in program.stored and node.inputs[-1] in distances]


def _distance_nodes(program: Program) -> list[Node]:
    return [node for node in program.graph.nodes if len(node.inputs) == 2 and _measures_distances(node)]


def _measures_distances(node: Node) -> bool:
    """Whether the node computes distances to stored rows.

    Exporters write either CDist, or a Scan that subtracts each stored row from the batch and passes the batch on
    unchanged.
    """
    if node.op_type != "Scan" or (body := node.subgraphs.get("body")) is None or not body.outputs:
        return node.op_type == "CDist"
    keeps_batch = Program(body, {}).origin(body.outputs[0]) in body.inputs
    return keeps_batch and any(inner.op_type == "Sub" and set(inner.inputs) == set(body.inputs) for inner in body.nodes)
