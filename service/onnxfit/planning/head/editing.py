"""Small edits to a model's main graph."""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, helper, numpy_helper

from onnxfit.graph.protos import all_nodes, in_order, opsets_of, reads
from onnxfit.graph.quantised.rounding import name_in_file
from onnxfit.graph.stored import Array


class GraphEditor:
    """Adds, changes and removes the nodes and initializers of a model's main graph, in place."""

    def __init__(self, proto: ModelProto) -> None:
        self.proto, self.graph = proto, proto.graph

    @property
    def opset(self) -> int:
        return opsets_of(self.proto.opset_import)[""]

    def maker(self, value: str) -> NodeProto:
        """Find the node that produces a value, which may be one of a quantised model's float form."""
        names = {value, name_in_file(value)}
        return next(node for node in self.graph.node if not names.isdisjoint(node.output))

    def unused(self, wanted: str) -> str:
        """Make a name like `wanted` that no value and no node has."""
        taken = {value.name for value in (*self.graph.input, *self.graph.initializer)}
        taken |= {name for node in all_nodes(self.proto) for name in (node.name, *node.output)}
        name, number = wanted, 1
        while name in taken:
            number += 1
            name = f"{wanted}_{number}"
        return name

    def store(self, wanted: str, values: Array) -> str:
        """Add an initializer with a name like `wanted`, and return its name."""
        tensor = numpy_helper.from_array(values, self.unused(wanted))
        self.graph.initializer.append(tensor)
        if self.proto.ir_version < 4:  # where every initializer must be an input too
            self.graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, values.shape))
        return tensor.name

    def add(self, op_type: str, inputs: list[str], output: str = "", **attributes: Any) -> str:
        """Append a node, and return the name of its output."""
        name = self.unused(f"head/{op_type}")
        output = output or self.unused(f"{name}_output")
        self.graph.node.append(helper.make_node(op_type, inputs, [output], name, **attributes))
        return output

    def turn(self, node: NodeProto, op_type: str, inputs: list[str], **attributes: Any) -> None:
        """Make the node another standard operator, with the same name and outputs."""
        old = list(node.input)
        node.CopyFrom(helper.make_node(op_type, inputs, list(node.output), node.name, **attributes))
        self.drop_if_unread(old)

    def store_as_input(self, node: NodeProto, position: int, wanted: str, values: Array) -> str:
        """Give the node a tensor of its own. The one that it had stays only if something else reads it."""
        return self.store_as_inputs([(node, position)], wanted, values)

    def store_as_inputs(self, places: list[tuple[NodeProto, int]], wanted: str, values: Array) -> str:
        """Do what `store_as_input` does, with one tensor for several nodes."""
        old = [node.input[position] for node, position in places]
        for node, position in places:
            node.input[position] = ""
        self.drop_if_unread(old)
        name = self.store(wanted, values)
        for node, position in places:
            node.input[position] = name
        return name

    def set_size(self, node: NodeProto, position: int, sizes: Array, axis: int, size: int) -> None:
        """Change one of the `sizes` that a Reshape or a Resize is given. The others stay, even if they are computed."""
        name, is_changed = node.input[position], np.arange(len(sizes)) == axis
        is_stored = any(tensor.name == name for tensor in self.graph.initializer)
        if is_stored or any(each.op_type == "Constant" and name in each.output for each in self.graph.node):
            self.store_as_input(node, position, "head.shape", np.where(is_changed, size, sizes))
            return
        others = self.add("Mul", [name, self.store("head.other_axes", (~is_changed).astype(np.int64))])
        node.input[position] = self.add("Add", [others, self.store("head.class_axis", is_changed * np.int64(size))])

    def drop_if_unread(self, values: Iterable[str]) -> None:
        """Remove these values if nothing needs them, and then what only they needed."""
        graph = self.graph
        needed = {value.name for value in graph.output}.union(*map(reads, graph.node))
        unread = set(values) - needed - {""}
        _remove(graph.input, unread.intersection(tensor.name for tensor in graph.initializer))
        _remove(graph.initializer, unread)
        self.forget_shapes(unread)
        sources: set[str] = set()
        for position in reversed(range(len(graph.node))):
            made = graph.node[position].output
            if unread.intersection(made) and needed.isdisjoint(made):
                sources |= reads(graph.node[position])
                del graph.node[position]
        if sources:
            self.drop_if_unread(sources)

    def forget_shapes(self, values: Collection[str]) -> None:
        """Remove the declared shapes of these inner values, which an edit has made stale."""
        _remove(self.graph.value_info, {*values, *map(name_in_file, values)})

    def sort(self) -> None:
        """Put the nodes back in topological order."""
        nodes = in_order(self.graph.node)
        del self.graph.node[:]
        self.graph.node.extend(nodes)


def set_attributes(node: NodeProto, **values: Any) -> None:
    """Set a node's attributes. A value of None removes one."""
    _remove(node.attribute, values)
    node.attribute.extend(helper.make_attribute(name, value) for name, value in values.items() if value is not None)


def _remove(entries: Any, names: Collection[str]) -> None:
    for position in reversed(range(len(entries))):
        if entries[position].name in names:
            del entries[position]
