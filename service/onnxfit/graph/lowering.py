"""Builds a `Program` from an ONNX model."""

from collections import ChainMap, Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, defs, helper

from onnxfit.errors import InvalidModel
from onnxfit.graph.ir import WEIGHT_ATTRIBUTES, Graph, Node, Program
from onnxfit.graph.limits.declared import check_nesting, check_nodes
from onnxfit.graph.limits.implied import check_implied
from onnxfit.graph.protos import in_order, opsets_of, plain_domain
from onnxfit.graph.stored import StoredFloats, StoredLiteral, StoredTensor, StoredValue, densified

_LITERAL_TYPES = {"value_float": np.float32, "value_int": np.int64, "value_ints": np.int64}


def lower(model: ModelProto, folder: Path | None = None) -> Program:
    """Build the model's `Program`, and check it against the limits.

    `folder` holds the model's external data. Values of the main graph keep their names.
    """
    program = _Lowering(model, folder).program()
    check_implied(program)
    return program


@dataclass(frozen=True)
class _LoweringScope:
    """The context in which one graph, subgraph or inlined function call is lowered."""

    names: ChainMap[str, str]  # from the file's names to the program's
    opsets: dict[str, int]
    arguments: dict[str, AttributeProto]  # of the function call that is being inlined
    prefix: str = ""
    depth: int = 0


class _Lowering:
    """Converts one model. It keeps the names in use and the stored tensors across all scopes."""

    def __init__(self, model: ModelProto, folder: Path | None) -> None:
        self.model, self.folder = model, folder
        self.functions = {(plain_domain(f.domain), f.name, f.overload): f for f in model.functions}
        self.stored: dict[str, StoredValue] = {}
        # A function's body is inlined once for each call, but the file stores its tensors once.
        self.names_by_place: dict[int, tuple[object, str]] = {}
        graph = model.graph
        self.taken = {value.name for value in (*graph.input, *graph.initializer)}
        self.taken |= {sparse.values.name for sparse in graph.sparse_initializer}
        self.taken |= {name for node in graph.node for name in node.output}
        self.repeats: Counter[str] = Counter()
        self.node_count = 0

    def program(self) -> Program:
        scope = _LoweringScope(ChainMap({"": ""}), opsets_of(self.model.opset_import), {})
        return Program(self._graph(self.model.graph, scope), self.stored)

    def _graph(self, proto: GraphProto, scope: _LoweringScope) -> Graph:
        for tensor in proto.initializer:
            self._store(tensor.name, tensor, StoredTensor(tensor, self.folder), scope)
        for sparse in proto.sparse_initializer:
            self._store(sparse.values.name, sparse, densified(sparse, self.folder), scope)
        defined = scope.names.maps[0]
        inputs = [self._define(value.name, scope) for value in proto.input if value.name not in defined]
        nodes = self._nodes(proto.node, scope)
        return Graph(inputs, [self._find(value.name, scope) for value in proto.output], nodes)

    def _nodes(self, protos: Sequence[NodeProto], scope: _LoweringScope) -> list[Node]:
        check_nesting(scope.depth)
        nodes: list[Node] = []
        for proto in in_order(protos):
            self.node_count += 1
            check_nodes(self.node_count)
            domain = plain_domain(proto.domain)
            attributes = self._attributes(proto, scope)
            if function := self.functions.get((domain, proto.op_type, proto.overload)):
                nodes += self._inline(proto, function, attributes, scope)
            elif (domain, proto.op_type) == ("", "Constant"):
                self._constant(proto, attributes, scope)
            else:
                nodes.append(self._node(proto, attributes, scope))
        return nodes

    def _node(self, proto: NodeProto, attributes: dict[str, AttributeProto], scope: _LoweringScope) -> Node:
        domain = plain_domain(proto.domain)
        name = proto.name and scope.prefix + proto.name
        inputs = [self._find(each, scope) for each in proto.input]
        opset = scope.opsets.get(domain, 1)
        if "" in inputs and "" in _variadic(inputs, proto.op_type, opset, domain):  # onnxruntime would crash
            raise InvalidModel(f"The {proto.op_type} node {name!r} leaves out an input that it needs.")
        protos = [_renamed(attribute, key) for key, attribute in attributes.items()]
        for key in WEIGHT_ATTRIBUTES.get((domain, proto.op_type), ()):
            as_list = attributes.pop(key, None)
            as_tensor = attributes.pop(f"{key}_as_tensor", None)
            if weights := as_tensor or as_list:
                inputs.append(self._store_once(f"{name or proto.op_type}.{key}", weights, self._numbers(weights)))
            else:
                inputs.append("")
        values = {key: self._value(attribute, scope) for key, attribute in attributes.items()}
        outputs = [self._define(each, scope) for each in proto.output]
        return Node(proto.op_type, inputs, outputs, opset, domain, name, values, protos)

    def _numbers(self, attribute: AttributeProto) -> StoredValue:
        if attribute.type == AttributeProto.TENSOR:
            return StoredTensor(attribute.t, self.folder)
        return StoredFloats(attribute)

    def _inline(
        self, call: NodeProto, function: FunctionProto, attributes: dict[str, AttributeProto], scope: _LoweringScope
    ) -> list[Node]:
        """Return the nodes of one call to a local function."""
        names = dict.fromkeys(["", *function.input], "")
        names.update(zip(function.input, (self._find(each, scope) for each in call.input), strict=False))
        inner = _LoweringScope(
            ChainMap(names),
            scope.opsets | opsets_of(function.opset_import),
            {default.name: default for default in function.attribute_proto} | attributes,
            f"{scope.prefix}{call.name or function.name}/",
            scope.depth + 1,
        )
        nodes = self._nodes(function.node, inner)
        for result, output in zip(function.output, call.output, strict=False):
            if output:
                nodes.append(Node("Identity", [self._find(result, inner)], [self._define(output, scope)], opset=16))
        return nodes

    def _constant(self, proto: NodeProto, attributes: dict[str, AttributeProto], scope: _LoweringScope) -> None:
        if len(attributes) != 1 or len(proto.output) != 1:
            raise InvalidModel(f"The Constant node {proto.name!r} must have exactly one value and one output.")
        ((form, attribute),) = attributes.items()
        stored: StoredValue
        if form == "value":
            stored = StoredTensor(attribute.t, self.folder)
        elif form == "value_floats":
            stored = StoredFloats(attribute)
        elif form == "sparse_value":
            stored = densified(attribute.sparse_tensor, self.folder)
        else:
            stored = StoredLiteral(np.array(self._value(attribute, scope), _LITERAL_TYPES.get(form, object)))
        self._store(proto.output[0], attribute, stored, scope)

    def _attributes(self, proto: NodeProto, scope: _LoweringScope) -> dict[str, AttributeProto]:
        """Return a node's attributes by name, with references to a function's arguments resolved."""
        if not scope.prefix and any(each.ref_attr_name for each in proto.attribute):  # onnxruntime would read its value
            raise InvalidModel(f"The {proto.op_type} node {proto.name!r} refers to a function's attribute outside one.")
        resolved = {a.name: scope.arguments.get(a.ref_attr_name) if a.ref_attr_name else a for a in proto.attribute}
        return {name: attribute for name, attribute in resolved.items() if attribute is not None}

    def _value(self, attribute: AttributeProto, scope: _LoweringScope) -> Any:
        match attribute.type:
            case AttributeProto.GRAPH:
                return self._graph(attribute.g, replace(scope, names=scope.names.new_child(), depth=scope.depth + 1))
            case AttributeProto.TENSOR:
                return StoredTensor(attribute.t, self.folder).read()
            case AttributeProto.STRING:
                return attribute.s.decode(errors="replace")
            case AttributeProto.STRINGS:
                texts = list(attribute.strings)
                decoded = {text: text.decode(errors="replace") for text in set(texts)}  # trees repeat a few, very often
                return list(map(decoded.__getitem__, texts))
        return helper.get_attribute_value(attribute)

    def _store(self, name: str, place: object, stored: StoredValue, scope: _LoweringScope) -> None:
        if scope.depth:
            scope.names[name] = self._store_once(scope.prefix + name, place, stored)
        else:
            self.stored[self._define(name, scope)] = stored

    def _store_once(self, wanted: str, place: object, stored: StoredValue) -> str:
        """Store the numbers of the protobuf message `place`, unless an earlier call did, and return their name."""
        if id(place) not in self.names_by_place:
            name = self._unique(wanted)
            self.stored[name] = stored
            self.names_by_place[id(place)] = (place, name)  # the reference stops its id from being reused
        return self.names_by_place[id(place)][1]

    def _define(self, name: str, scope: _LoweringScope) -> str:
        if name:
            scope.names[name] = self._unique(scope.prefix + name) if scope.depth else name
        return scope.names[name]

    def _unique(self, wanted: str) -> str:
        """Return an unused name like `wanted`.

        Each name counts its own repeats, so that dropping other values, as `open_model` does, renames nothing.
        """
        name = wanted
        while name in self.taken:
            self.repeats[wanted] += 1
            name = f"{wanted}#{self.repeats[wanted] + 1}"
        self.taken.add(name)
        return name

    def _find(self, name: str, scope: _LoweringScope) -> str:
        if name not in scope.names:
            raise InvalidModel(f"The value {name!r} is read before any node makes it.")
        return scope.names[name]


def _variadic(inputs: list[str], op_type: str, opset: int, domain: str) -> list[str]:
    """The inputs of which the operator takes any number."""
    opset = min(max(opset, 0), defs.onnx_opset_version())
    if not defs.has(op_type, opset, domain):
        return []
    formal = defs.get_schema(op_type, opset, domain).inputs
    is_variadic = formal and formal[-1].option == defs.OpSchema.FormalParameterOption.Variadic
    return inputs[len(formal) - 1 :] if is_variadic else []


def _renamed(attribute: AttributeProto, name: str) -> AttributeProto:
    if attribute.name == name:
        return attribute
    copy = AttributeProto()
    copy.CopyFrom(attribute)
    copy.name = name
    return copy
