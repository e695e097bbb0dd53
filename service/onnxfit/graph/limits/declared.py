"""Checks what a file declares against the limits, without inlining a function or allocating a tensor."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TypeProto

from onnxfit.errors import InvalidModel
from onnxfit.graph.protos import all_bodies, all_sparse_tensors, all_tensors, graphs_in, plain_domain, roots_of
from onnxfit.graph.stored import bits_of
from onnxfit.system.model_limits import granted_limits

_MOST_AXES = 64  # NumPy's limit
_DEEPEST = 100  # whatever the setting: Python's stack must hold several frames for each level
_FunctionKey = tuple[str, str, str]


class LimitExceeded(InvalidModel):
    """The model may be valid, but asks for more than the settings allow."""


def check_declared(model: ModelProto) -> None:
    """Raise `LimitExceeded` if the model declares too many nodes, too deep a nesting or too large a tensor."""
    written = 0
    for body in all_bodies(model):
        written += len(body.node)
        check_nodes(written)
        values = list(body.value_info)
        if isinstance(body, GraphProto):
            values += [*body.input, *body.output]
        for value in values:
            _check_type(value.name, value.type)
    _Expansion(model).check()
    for tensor in all_tensors(model):
        check_tensor(f"The tensor {tensor.name!r}", tensor.dims, bits_of(tensor.data_type))
    for sparse in all_sparse_tensors(model):
        check_tensor(f"The sparse tensor {sparse.values.name!r}", sparse.dims, bits_of(sparse.values.data_type))


def check_nodes(count: int) -> None:
    if count > (most := granted_limits().max_nodes):
        raise LimitExceeded(
            f"The model has more than {most:,} nodes, the limit that ONNXFIT_MAX_NODES sets. Those of subgraphs "
            "count, and those of a function count for each call.",
            "too_many_nodes",
        )


def check_nesting(depth: int) -> None:
    if depth > (most := min(granted_limits().max_nesting, _DEEPEST)):
        raise LimitExceeded(
            f"The model's subgraphs and functions nest more than {most} deep, the limit that ONNXFIT_MAX_NESTING sets.",
            "nested_too_deep",
        )


def check_tensor(what: str, shape: Sequence[int], bits: int) -> None:
    """Refuse a shape that is too large at `bits` for each element.

    A dynamic or zero size counts as 1, since code that loops over the other axes is no faster for it.
    """
    if len(shape) > _MOST_AXES:
        raise InvalidModel(f"{what} has {len(shape):,} axes, and no tensor can have more than {_MOST_AXES}.")
    for size in shape:
        bits *= max(size, 1)
    if bits > 8 * (most := granted_limits().max_tensor_size):
        raise LimitExceeded(
            f"{what} has the shape {list(shape)}, which takes more than {most:,} bytes, the limit that "
            "ONNXFIT_MAX_TENSOR_SIZE sets.",
            "tensor_too_large",
        )


def too_many_trips(what: str) -> LimitExceeded:
    """Build the error for a loop that passes the limit. `what` is the subject of its sentence."""
    return LimitExceeded(
        f"{what} makes more than {granted_limits().max_loop_trips:,} trips, the limit that ONNXFIT_MAX_LOOP_TRIPS "
        "sets. The trips of nested loops multiply.",
        "too_many_trips",
    )


def _check_type(name: str, kind: TypeProto) -> None:
    match kind.WhichOneof("value"):
        case "tensor_type" | "sparse_tensor_type" as which:
            tensor = getattr(kind, which)
            check_tensor(f"The value {name!r}", [dim.dim_value for dim in tensor.shape.dim], bits_of(tensor.elem_type))
        case "sequence_type" | "optional_type" as which:
            _check_type(name, getattr(kind, which).elem_type)
        case "map_type":
            _check_type(name, kind.map_type.value_type)


@dataclass
class _InlinedSize:
    """How many nodes there would be, and how deeply nested, if all functions were inlined."""

    nodes: int = 0
    depth: int = 0
    # A caller may hand graphs to a function. For each attribute's name: how often it is used, and how deep.
    uses: dict[str, tuple[int, int]] = field(default_factory=dict)

    def add(self, other: "_InlinedSize", times: int = 1, deeper: int = 0) -> None:
        self.nodes += times * other.nodes
        self.depth = max(self.depth, deeper + other.depth)
        for name, (count, depth) in other.uses.items():
            known_count, known_depth = self.uses.get(name, (0, 0))
            self.uses[name] = known_count + times * count, max(known_depth, deeper + depth)
        check_nodes(self.nodes)
        check_nesting(self.depth)


class _Expansion:
    """Checks the size that a model would have once inlined.

    It measures each function once, however often it is called.
    """

    def __init__(self, model: ModelProto) -> None:
        self.model = model
        self.functions = {_key(each): each for each in model.functions}
        if len(self.functions) < len(model.functions):  # readers differ in which one they take
            raise InvalidModel("The model defines a function twice.")
        self.measured: dict[_FunctionKey, tuple[_InlinedSize, Mapping[str, _InlinedSize]] | None] = {}

    def check(self) -> None:
        for graph in roots_of(self.model):
            self._nodes(graph.node, 0)
        for key in self.functions:
            self._function(key, 0)

    def _nodes(self, nodes: Iterable[NodeProto], level: int) -> _InlinedSize:
        check_nesting(level)
        extent = _InlinedSize()
        for node in nodes:
            extent.nodes += 1
            given = {each.name: self._attribute(each, level) for each in node.attribute if _may_hold_nodes(each)}
            if len(given) < sum(map(_may_hold_nodes, node.attribute)):
                raise InvalidModel(f"The {node.op_type!r} node {node.name!r} has an attribute twice.")
            if (key := (plain_domain(node.domain), node.op_type, node.overload)) in self.functions:
                body, defaults = self._function(key, level)
                extent.add(_InlinedSize(body.nodes, body.depth), deeper=1)
                for name, (times, depth) in body.uses.items():
                    for argument in filter(None, (given.get(name), defaults.get(name))):
                        extent.add(argument, times, 1 + depth)
            else:
                for argument in given.values():
                    extent.add(argument)
        check_nodes(extent.nodes)
        return extent

    def _attribute(self, attribute: AttributeProto, level: int) -> _InlinedSize:
        extent = _InlinedSize()
        if attribute.ref_attr_name:
            extent.uses[attribute.ref_attr_name] = (1, 0)
        for graph in graphs_in([attribute]):
            extent.add(self._nodes(graph.node, level + 1), deeper=1)
        return extent

    def _function(self, key: _FunctionKey, level: int) -> tuple[_InlinedSize, Mapping[str, _InlinedSize]]:
        """Measure a function's body, and the defaults of its attributes."""
        function = self.functions[key]
        if key not in self.measured:
            self.measured[key] = None  # in progress, which is how recursion is detected
            defaults = {each.name: self._attribute(each, level) for each in function.attribute_proto}
            self.measured[key] = self._nodes(function.node, level + 1), defaults
        if extents := self.measured[key]:
            return extents
        raise LimitExceeded(
            f"The function {function.name!r} calls itself, so it nests deeper than any ONNXFIT_MAX_NESTING allows.",
            "nested_too_deep",
        )


def _key(function: FunctionProto) -> _FunctionKey:
    return plain_domain(function.domain), function.name, function.overload


def _may_hold_nodes(attribute: AttributeProto) -> bool:
    return bool(attribute.ref_attr_name or attribute.HasField("g") or attribute.graphs)
