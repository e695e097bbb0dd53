"""Helpers that walk and edit ONNX's protobuf messages directly."""

from collections.abc import Iterable, Iterator, Sequence
from graphlib import CycleError, TopologicalSorter

from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    OperatorSetIdProto,
    SparseTensorProto,
    TensorProto,
)

from onnxfit.errors import InvalidModel

# Where a tensor keeps its values if it has no `raw_data`.
TYPED_FIELDS = ("float_data", "double_data", "int32_data", "int64_data", "uint64_data", "string_data")


def plain_domain(name: str) -> str:
    """Normalise a domain's name. The standard domain may be written as "" or as "ai.onnx"."""
    return "" if name == "ai.onnx" else name


def opsets_of(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    """Return the opset version of each imported domain."""
    return {plain_domain(entry.domain): entry.version for entry in imports}


def import_standard_domain(model: ModelProto) -> None:
    """Import the standard domain if the file lacks it, so that standard nodes can be added."""
    if "" not in opsets_of(model.opset_import):
        model.opset_import.add(domain="", version=13)


def roots_of(model: ModelProto) -> list[GraphProto]:
    """The main graph, and those of `training_info`, which nothing here runs."""
    return [model.graph, *(graph for info in model.training_info for graph in (info.initialization, info.algorithm))]


def all_bodies(model: ModelProto) -> Iterator[GraphProto | FunctionProto]:
    """Every graph and function in the file, each before those inside it."""
    defaults = graphs_in(default for function in model.functions for default in function.attribute_proto)
    bodies: list[GraphProto | FunctionProto] = [*roots_of(model), *model.functions, *defaults]
    for body in bodies:
        yield body
        bodies += graphs_in(attribute for node in body.node for attribute in node.attribute)


def all_nodes(model: ModelProto) -> Iterator[NodeProto]:
    """Yield every node in the file, including those of subgraphs and functions."""
    return (node for body in all_bodies(model) for node in body.node)


def all_tensors(model: ModelProto) -> Iterator[TensorProto]:
    """Yield every tensor in the file: initializers, attributes, and the parts of sparse tensors."""
    for body in all_bodies(model):
        if isinstance(body, GraphProto):
            yield from body.initializer
        for attribute in _attributes(body):
            yield from attribute.tensors
            if attribute.HasField("t"):
                yield attribute.t
    for sparse in all_sparse_tensors(model):
        yield from (getattr(sparse, part) for part in ("values", "indices") if sparse.HasField(part))


def external_tensors(model: ModelProto) -> list[TensorProto]:
    """Return the tensors whose bytes are not in the message."""
    return [tensor for tensor in all_tensors(model) if tensor.data_location == TensorProto.EXTERNAL]


def all_sparse_tensors(model: ModelProto) -> Iterator[SparseTensorProto]:
    for body in all_bodies(model):
        if isinstance(body, GraphProto):
            yield from body.sparse_initializer
        for attribute in _attributes(body):
            yield from attribute.sparse_tensors
            if attribute.HasField("sparse_tensor"):
                yield attribute.sparse_tensor


def graphs_in(attributes: Iterable[AttributeProto]) -> list[GraphProto]:
    """Return the subgraphs that the attributes hold, whatever type each attribute declares."""
    graphs: list[GraphProto] = []
    for attribute in attributes:
        if attribute.HasField("g"):
            graphs.append(attribute.g)
        graphs += attribute.graphs
    return graphs


def reads(node: NodeProto) -> set[str]:
    """Return the names that a node reads: its inputs, and what its subgraphs take from outside."""
    names = set(node.input)
    for graph in graphs_in(node.attribute):
        inner = {value.name for value in graph.output}.union(*map(reads, graph.node))
        names |= inner.difference((value.name for value in (*graph.input, *graph.initializer)), _outputs_of(graph.node))
    return names - {""}


def in_order(nodes: Sequence[NodeProto]) -> list[NodeProto]:
    """Sort nodes topologically. The standard requires that order, but onnxruntime's own tools may ignore it."""
    producer = {name: position for position, node in enumerate(nodes) for name in node.output if name}
    needs = {
        position: {producer[name] for name in reads(node) if name in producer} for position, node in enumerate(nodes)
    }
    if all(needed < position for position, earlier in needs.items() for needed in earlier):
        return list(nodes)
    try:
        return [nodes[position] for position in TopologicalSorter(needs).static_order()]
    except CycleError as error:
        node = nodes[error.args[1][0]]
        raise InvalidModel(f"The graph has a cycle through the {node.op_type} node {node.name!r}.") from None


def prune(graph: GraphProto) -> None:
    """Drop the nodes, inputs and initializers that the graph's outputs do not need."""
    needed = {value.name for value in graph.output}
    kept = []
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


def switch_off_training(proto: ModelProto) -> bool:
    """Make a model that was exported in training mode run as for inference. Returns whether that changed a node."""
    changed = False
    used = {name for node in all_nodes(proto) for name in node.input} | {value.name for value in proto.graph.output}
    for node in all_nodes(proto):
        if node.op_type == "Dropout" and node.input[2:]:
            del node.input[2:]
            changed = True
        elif node.op_type == "BatchNormalization" and used.isdisjoint(node.output[1:]):
            modes = [attribute for attribute in node.attribute if attribute.name == "training_mode"]
            changed |= len(node.output) > 1 or any(mode.i for mode in modes)
            del node.output[1:]
            for mode in modes:
                mode.i = 0
    return changed


def _outputs_of(nodes: Iterable[NodeProto]) -> set[str]:
    return {name for node in nodes for name in node.output}


def _attributes(body: GraphProto | FunctionProto) -> Iterator[AttributeProto]:
    if isinstance(body, FunctionProto):
        yield from body.attribute_proto
    for node in body.node:
        yield from node.attribute
