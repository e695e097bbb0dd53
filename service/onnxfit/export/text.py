"""Exports models that take text. torch has none, so the nodes that turn text into numbers are copied as they are."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from onnxfit.data.feeds import ColumnFeed, LabelFeed, RowFeed
from onnxfit.errors import first_line
from onnxfit.export.assembly import declared
from onnxfit.export.exporter import IR_VERSION, OPSET
from onnxfit.export.refusal import NotExportable
from onnxfit.graph.ir import ML, Node, Program
from onnxfit.graph.onnxruntime import open_session
from onnxfit.graph.stored import Array


class TextNodes:
    """The nodes of a program that read text, split off from it with the help of an example of each input.

    `rest` is the remaining program, which torch can trace. It takes the `numbers` that these nodes make.
    """

    def __init__(self, program: Program, example: Mapping[str, Array]) -> None:
        self.nodes: list[NodeProto] = []
        self.stored: dict[str, Array] = {}
        self.opsets = {"": OPSET}
        self.numbers: list[str] = []
        self._inputs = [declared(name, each, with_rows=True) for name, each in example.items()]
        text = {name for name, each in example.items() if each.dtype == object}
        others = []
        for node in program.graph.nodes:
            if text.isdisjoint(node.reads):
                others.append(node)
                continue
            self._copy_node(node, program)
            try:
                made = self._run([name for name in node.outputs if name], example)
            except Exception as error:
                raise NotExportable(f"{node.label} takes text, and cannot run alone: {first_line(error)}") from error
            text.update(name for name, each in made.items() if each.dtype == object)
            self.numbers += [name for name in made if name not in text]
        graph = replace(program.graph, inputs=[*program.graph.inputs, *self.numbers], nodes=others)
        self.rest = Program(graph, program.stored).pruned(graph.outputs)

    def numbered(self, feed: RowFeed | None) -> RowFeed | None:
        """Turn a feed of text labels into one of class positions, by adding the nodes that look them up.

        onnxruntime then fails on a label that is not a class. Any other feed is returned as it is.
        """
        if not (isinstance(feed, LabelFeed) and isinstance(feed.classes[0], str)):
            return feed
        prefix = f"{feed.column}::{len(self.numbers)}::"
        axis, classes, places, pads = (prefix + part for part in ("axis", "classes", "places", "pads"))
        each, equal, counted, padded = (prefix + part for part in ("each", "equal", "counted", "padded"))
        first, positions = prefix + "first", prefix + "positions"
        self.stored |= {
            axis: np.array([-1]),
            classes: np.array(feed.classes, object),
            places: np.arange(len(feed.classes)),
            pads: np.array([0, 1]),
            f"{pads}::value": np.array(0.5, np.float32),
        }
        self.nodes += [
            helper.make_node("Unsqueeze", [feed.column, axis], [each]),
            helper.make_node("Equal", [each, classes], [equal]),
            helper.make_node("Cast", [equal], [counted], to=TensorProto.FLOAT),
            helper.make_node("Pad", [counted, pads, f"{pads}::value", axis], [padded]),  # wins where no class does
            helper.make_node("ArgMax", [padded], [first], axis=-1, keepdims=0),
            helper.make_node("Gather", [places, first], [positions], f"{positions} of known labels"),
        ]
        self.numbers.append(positions)
        return ColumnFeed((positions,), feed.dtype, feed.row_shape)

    @property
    def names(self) -> list[str]:
        """The names that these nodes and their constants take up."""
        return [*self.stored, *(name for node in self.nodes for name in node.output if name)]

    def as_numbers(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Run these nodes, and return the inputs as the traced part takes them."""
        made = self._run(self.numbers, inputs) if self.numbers else {}
        return {name: each for name, each in inputs.items() if each.dtype != object} | made

    def put_before(self, model: ModelProto) -> None:
        """Put these nodes at the start of the model."""
        nodes = [*self.nodes, *model.graph.node]
        del model.graph.node[:], model.opset_import[:]
        model.graph.node.extend(nodes)
        model.graph.initializer.extend(numpy_helper.from_array(each, name) for name, each in self.stored.items())
        model.opset_import.extend(helper.make_opsetid(*each) for each in self.opsets.items())

    def _copy_node(self, node: Node, program: Program) -> None:
        if node.domain not in ("", ML):
            raise NotExportable(f"{node.label} takes text, and is not a standard operator")
        self.opsets.setdefault(node.domain, node.opset)
        self.nodes.append(node.to_proto())
        self.stored |= {name: program.stored[name].read() for name in node.reads if name in program.stored}

    def _run(self, outputs: list[str], inputs: Mapping[str, Array]) -> dict[str, Array]:
        graph = helper.make_graph([], "text", self._inputs, [ValueInfoProto(name=name) for name in outputs])
        model = helper.make_model(graph, ir_version=IR_VERSION)
        self.put_before(model)
        return dict(zip(outputs, open_session(model.SerializeToString()).run(outputs, inputs), strict=True))
