"""Walks over ONNX's protobuf messages."""

from collections.abc import Iterable, Iterator, Sequence
from graphlib import CycleError, TopologicalSorter

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto

from onnxfit.errors import InvalidModel


def all_nodes(model: ModelProto) -> Iterator[NodeProto]:
    """Those of subgraphs and functions too."""
    for body in (model.graph, *model.functions):
        yield from _with_inner_nodes(body.node)


def all_tensors(model: ModelProto) -> Iterator[TensorProto]:
    attributes = [attribute for node in all_nodes(model) for attribute in node.attribute]
    attributes += [default for function in model.functions for default in function.attribute_proto]
    graphs = [model.graph, *_graphs(attributes)]
    sparse = [tensor for graph in graphs for tensor in graph.sparse_initializer]
    for graph in graphs:
        yield from graph.initializer
    for attribute in attributes:
        yield from attribute.tensors
        sparse += attribute.sparse_tensors
        if attribute.HasField("t"):
            yield attribute.t
        if attribute.HasField("sparse_tensor"):
            sparse.append(attribute.sparse_tensor)
    for tensor in sparse:
        yield from (tensor.values, tensor.indices)


def reads(node: NodeProto) -> set[str]:
    """Its inputs, and what its subgraphs take from outside."""
    names = set(node.input)
    for graph in _graphs(node.attribute):
        inner = {value.name for value in graph.output}.union(*map(reads, graph.node))
        names |= inner.difference((value.name for value in (*graph.input, *graph.initializer)), _made(graph.node))
    return names - {""}


def in_order(nodes: Sequence[NodeProto]) -> list[NodeProto]:
    """Each node after those it reads from. The standard asks for that, but onnxruntime's own tools may ignore it."""
    maker = {name: position for position, node in enumerate(nodes) for name in node.output if name}
    needs = {position: {maker[name] for name in reads(node) if name in maker} for position, node in enumerate(nodes)}
    if all(needed < position for position, earlier in needs.items() for needed in earlier):
        return list(nodes)
    try:
        return [nodes[position] for position in TopologicalSorter(needs).static_order()]
    except CycleError as error:
        node = nodes[error.args[1][0]]
        raise InvalidModel(f"The graph has a cycle through the {node.op_type} node {node.name!r}.") from None


def prune(graph: GraphProto) -> None:
    """Drop the nodes, inputs and initializers that the graph's outputs do not need."""
    needed, kept = {value.name for value in graph.output}, []
    for node in reversed(in_order(graph.node)):
        if needed.intersection(node.output):
            needed |= reads(node)
            kept.append(node)
    del graph.node[:], graph.value_info[:]
    graph.node.extend(reversed(kept))
    for field in (graph.input, graph.initializer):
        for position in reversed(range(len(field))):
            if field[position].name not in needed:
                del field[position]


def switch_off_training(proto: ModelProto) -> None:
    """Make a model that was exported in training mode run as for inference. The trainer sets the mode itself."""
    used = {name for node in all_nodes(proto) for name in node.input} | {value.name for value in proto.graph.output}
    for node in all_nodes(proto):
        if node.op_type == "Dropout":
            del node.input[2:]
        elif node.op_type == "BatchNormalization" and used.isdisjoint(node.output[1:]):
            del node.output[1:]
            for attribute in node.attribute:
                if attribute.name == "training_mode":
                    attribute.i = 0


def _made(nodes: Iterable[NodeProto]) -> set[str]:
    return {name for node in nodes for name in node.output}


def _graphs(attributes: Iterable[AttributeProto]) -> list[GraphProto]:
    return [graph for each in attributes for graph in ([each.g] if each.HasField("g") else each.graphs)]


def _with_inner_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for graph in _graphs(node.attribute):
            yield from _with_inner_nodes(graph.node)
