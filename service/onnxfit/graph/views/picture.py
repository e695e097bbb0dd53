"""A model as boxes and edges. Stored tensors are lines in the boxes that use them; subgraphs are insets."""

from collections import ChainMap
from collections.abc import MutableMapping

from onnx import AttributeProto, ModelProto, NodeProto, defs, helper

from onnxfit.drawing.picture import Box, Edge, Picture, Tone
from onnxfit.drawing.text import shortened
from onnxfit.graph.protos import in_order, opsets_of, reads
from onnxfit.graph.views.notation import Body, ends_of, qualified, settings_of, stored_in, subgraphs_of, types_in

_MOST_LINES, _LONGEST_NAME = 8, 28


def picture_of(model: ModelProto) -> Picture:
    """Return the picture of the main graph, with an extra box for each function."""
    opset = opsets_of(model.opset_import).get("", 0)
    picture = _GraphDrawer(model.graph, opset, {}, {}).draw(f"{model.graph.name}")
    for function in model.functions:
        name = qualified(function.domain, function.name, function.overload)
        body = _GraphDrawer(function, opset, {}, {}).draw("function")
        picture.boxes.append(Box(f"{function.name}", tone=Tone.VIOLET, tooltip=name, insets=[body]))
    return picture


class _GraphDrawer:
    """Draws one graph or function. It also knows the types and constants of the graphs around it."""

    def __init__(
        self, body: Body, opset: int, outer_types: MutableMapping[str, str], outer_constants: MutableMapping[str, str]
    ) -> None:
        self.body, self.opset = body, opset
        self.types = ChainMap(types_in(body), outer_types)
        self.constants = ChainMap(stored_in(body), outer_constants)
        self.producers: dict[str, Box] = {}
        self.boxes: list[Box] = []
        self.edges: list[Edge] = []

    def draw(self, title: str) -> Picture:
        inputs, outputs = ends_of(self.body)
        for name in inputs:
            self.producers[name] = self._add_terminal(name, Tone.GREEN)
        for node in in_order(self.body.node):
            if node.op_type == "Constant" and not node.domain and len(node.output) == len(node.attribute) == 1:
                self.constants[node.output[0]] = "".join(text for _, text in settings_of(node.attribute))
            else:
                self._add_node(node)
        for name in outputs:
            box = self._add_terminal(name, Tone.AMBER)
            if self._is_constant(name):
                box.lines = [self.constants[name]]
            else:
                self.edges.append(Edge(self._producer(name), box))
        return Picture(title, self.boxes, self.edges)

    def _add_node(self, node: NodeProto) -> None:
        names = [name for name in node.input if name]
        folded = [name for name in names if self._is_constant(name)]
        lines = [self._constant_line(name) for name in folded]
        lines += [f"{name}={text}" for name, text in settings_of(_non_default_attributes(node, self.opset))]
        if len(lines) > _MOST_LINES:
            lines[_MOST_LINES - 1 :] = [f"and {len(lines) - _MOST_LINES + 1} more"]
        insets = [
            _GraphDrawer(graph, self.opset, self.types, self.constants).draw(f"{name}")
            for name, graph in subgraphs_of(node)
        ]
        has_weights = any("float" in self.constants[name] and "=" not in self.constants[name] for name in folded)
        if insets:
            tone = Tone.VIOLET
        elif has_weights:
            tone = Tone.BLUE
        else:
            tone = Tone.GREY
        tooltip = f"{qualified(node.domain, node.op_type, node.overload)} {node.name}".rstrip()
        box = Box(node.op_type, lines, tone, tooltip=tooltip, insets=insets)
        for name in [*names, *sorted(reads(node).difference(names), key=str)]:
            if not self._is_constant(name):
                producer = self._producer(name)
                self.edges.append(Edge(producer, box, "" if producer.terminal else self._shape(name)))
        self.boxes.append(box)
        self.producers |= dict.fromkeys(node.output, box)

    def _is_constant(self, name: str) -> bool:
        return name in self.constants and name not in self.producers

    def _constant_line(self, name: str) -> str:
        """Describe a constant input. Values that are shown replace its name, which an exporter usually made up."""
        described = self.constants[name]
        return described.partition(" = ")[2] or f"{shortened(f'{name}', _LONGEST_NAME)}: {described}"

    def _shape(self, name: str) -> str:
        """Return the label of a value's edge. Nearly everything is float32, so only other types are named."""
        shape = self.types.get(name, "").removeprefix("float32")
        return "scalar" if shape == "[]" else shape

    def _producer(self, name: str) -> Box:
        if name not in self.producers:  # it comes from a graph around this one
            self.producers[name] = self._add_terminal(name, Tone.VIOLET)
        return self.producers[name]

    def _add_terminal(self, name: str, tone: Tone) -> Box:
        lines = [self.types[name]] if name in self.types else []
        self.boxes.append(Box(shortened(f"{name}", _LONGEST_NAME), lines, tone, terminal=True, tooltip=f"{name}"))
        return self.boxes[-1]


def _non_default_attributes(node: NodeProto, opset: int) -> list[AttributeProto]:
    """Return a node's attributes, without those that only repeat a default, as exporters often write."""
    if node.domain or not defs.has(node.op_type, opset):
        return list(node.attribute)
    known = defs.get_schema(node.op_type, opset).attributes
    defaults = {name: helper.get_attribute_value(attribute.default_value) for name, attribute in known.items()}
    return [
        attribute
        for attribute in node.attribute
        if attribute.ref_attr_name or helper.get_attribute_value(attribute) != defaults.get(attribute.name)
    ]
