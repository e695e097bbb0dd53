"""Follows a detector's classes from its last layers through its decoder, and fits each node to another number."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from onnxfit.errors import InvalidSpec
from onnxfit.graph.ir import SHAPE_READERS, Node
from onnxfit.graph.stored import Array
from onnxfit.planning.head.editing import GraphEditor, set_attributes
from onnxfit.planning.head.last_layer import RESHAPING, Shapes

_ELEMENTWISE = ("Identity", "Cast", "Sigmoid", "Softmax", "LogSoftmax", "Exp", "Log", "Sqrt", "Clip", "Greater")
_BROADCASTING = ("Add", "Sub", "Mul", "Div", "Pow", "Where")
_REDUCING = ("ReduceMax", "ReduceSum", "ArgMax")
_LOOKING_UP = ("GatherND", "Compress", "NonZero")


@dataclass(frozen=True)
class ClassAxis:
    """Where a value has its classes. The axis has one or more periods, such as one for each anchor of a cell."""

    axis: int
    start: int  # of the classes within a period
    period: int


class ClassFollower:
    """Edits the shapes, splits and slices that depend on the number of classes. All other constants stay."""

    def __init__(self, editor: GraphEditor, shapes: Shapes, constants: Mapping[str, Array], old: int, new: int) -> None:
        """`shapes` and `constants` are those of a call of the unchanged model, which has `old` classes."""
        self._editor, self._shapes, self._constants = editor, shapes, constants
        self._old, self._growth = old, new - old
        self.axes: dict[str, ClassAxis] = {}

    def follow(self, node: Node) -> None:
        """Take the next node of the graph. Raises `InvalidSpec` if it cannot be fitted."""
        sources = [name for name in node.reads if name in self.axes]
        if not sources or node.op_type in (*SHAPE_READERS, "NonMaxSuppression"):
            return
        if node.subgraphs or node.outputs[0] not in self._shapes:
            raise cannot_follow(node)
        source = sources[0]
        made, place = node.outputs[0], self.axes[source]
        rank = len(self._shapes[source])
        if node.op_type in (*_ELEMENTWISE, *_BROADCASTING):
            self.axes[made] = replace(place, axis=place.axis + len(self._shapes[made]) - rank)
        elif node.op_type == "Transpose":
            order = list(node.attributes.get("perm", reversed(range(rank))))
            self.axes[made] = replace(place, axis=order.index(place.axis))
        elif node.op_type in RESHAPING:
            self._reshape(node, place)
        elif node.op_type == "Concat":
            self._concat(node, sources)
        elif node.op_type == "Split":
            self._split(node, place)
        elif node.op_type == "Slice":
            self._slice(node, place)
        elif node.op_type == "Gather":
            self._gather(node, place)
        elif node.op_type in (*_REDUCING, *_LOOKING_UP) and place.period == self._shapes[source][place.axis]:
            self._selection(node, place)
        else:
            raise cannot_follow(node)

    def new_size(self, value: str) -> int:
        """The size that a value's axis of classes will have."""
        place = self.axes[value]
        return self._shapes[value][place.axis] // place.period * (place.period + self._growth)

    def _reshape(self, node: Node, place: ClassAxis) -> None:
        before, after = self._shapes[node.inputs[0]], self._shapes[node.outputs[0]]
        step = math.prod(before[place.axis + 1 :])  # from one class to the next, in memory
        axes = [axis for axis in range(len(after)) if math.prod(after[axis + 1 :]) == step]
        axes = [axis for axis in axes if after[axis] % place.period == 0]
        if not axes:
            raise cannot_follow(node)
        # A single class fits any axis, but an exporter gives it one of its own.
        axis = max(axes, key=lambda axis: (after[axis] == place.period, axis))
        self.axes[node.outputs[0]] = replace(place, axis=axis)
        if node.op_type == "Reshape" and self._constants[node.inputs[1]][axis] > 0:
            sizes = self._constants[node.inputs[1]]
            self._editor.set_size(self._editor.maker(node.outputs[0]), 1, sizes, axis, self.new_size(node.outputs[0]))

    def _concat(self, node: Node, sources: list[str]) -> None:
        place, shape = self.axes[sources[0]], self._shapes[node.outputs[0]]
        if node.attributes["axis"] % len(shape) != place.axis:
            self.axes[node.outputs[0]] = place
            for name in dict.fromkeys(node.inputs):
                if name not in sources:
                    self._fit_filler(node, name)
        elif len(sources) == 1 and place.period == self._shapes[sources[0]][place.axis]:
            offset = sum(self._shapes[name][place.axis] for name in node.inputs[: node.inputs.index(sources[0])])
            self.axes[node.outputs[0]] = ClassAxis(place.axis, offset + place.start, shape[place.axis])
        elif len(sources) == len(node.inputs) and all(self.axes[name] == place for name in sources):
            self.axes[node.outputs[0]] = place
        else:
            raise cannot_follow(node)

    def _fit_filler(self, concat: Node, filler: str) -> None:
        """Fit the constant that a batch is filled up with."""
        maker = next((node for node in self._editor.graph.node if filler in node.output), None)
        made = concat.outputs[0]
        if maker is None or maker.op_type != "ConstantOfShape" or maker.input[0] not in self._constants:
            raise cannot_follow(concat)
        self._editor.set_size(maker, 0, self._constants[maker.input[0]], self.axes[made].axis, self.new_size(made))

    def _split(self, node: Node, place: ClassAxis) -> None:
        if node.attributes.get("axis", 0) % len(self._shapes[node.inputs[0]]) != place.axis:
            self.axes.update(dict.fromkeys(node.outputs, place))
            return
        sizes = [self._shapes[name][place.axis] for name in node.outputs]
        edges = np.cumsum([0, *sizes]).tolist()
        for name, first, end in zip(node.outputs, edges, edges[1:], strict=False):
            self._take(node, name, place, first, end)
        sizes = np.diff([self._moved(node, place, edge) for edge in edges]).tolist()
        proto = self._editor.maker(node.outputs[0])
        if node.opset < 13:
            set_attributes(proto, split=sizes)
            return
        set_attributes(proto, num_outputs=None)
        proto.input.extend([""] * (2 - len(proto.input)))
        self._editor.store_as_input(proto, 1, "head.split", np.array(sizes))

    def _slice(self, node: Node, place: ClassAxis) -> None:
        shape, proto = self._shapes[node.inputs[0]], self._editor.maker(node.outputs[0])
        names = ("starts", "ends", "axes", "steps")
        given = {name: list(node.attributes[name]) for name in names if name in node.attributes}
        given |= {name: self._constants[value].tolist() for name, value in zip(names, node.inputs[1:]) if value}  # noqa: B905
        axes = [axis % len(shape) for axis in given.get("axes", range(len(given["starts"])))]
        if place.axis not in axes:
            self.axes[node.outputs[0]] = place
            return
        at = axes.index(place.axis)
        if given.get("steps", [1] * len(axes))[at] != 1:
            raise cannot_follow(node)
        first, end, _ = slice(given["starts"][at], given["ends"][at]).indices(shape[place.axis])
        self._take(node, node.outputs[0], place, first, end)
        for position, (name, edge) in enumerate((("starts", first), ("ends", end)), start=1):
            if (moved := self._moved(node, place, edge)) == given[name][at]:
                continue
            edges = [moved if index == at else each for index, each in enumerate(given[name])]
            if name in node.attributes:
                set_attributes(proto, **{name: edges})
            else:
                dtype = self._constants[node.inputs[position]].dtype
                self._editor.store_as_input(proto, position, f"head.{name}", np.array(edges, dtype))

    def _gather(self, node: Node, place: ClassAxis) -> None:
        rank = len(self._shapes[node.inputs[0]])
        axis = node.attributes.get("axis", 0) % rank
        if axis != place.axis:
            shift = len(self._shapes[node.outputs[0]]) - rank if axis < place.axis else 0
            self.axes[node.outputs[0]] = replace(place, axis=place.axis + shift)
            return
        indices = self._constants.get(node.inputs[1])
        is_plain = place.period == self._shapes[node.inputs[0]][axis]
        if not is_plain or (indices is not None and not ((indices >= 0) & (indices < place.start)).all()):
            raise cannot_follow(node)

    def _selection(self, node: Node, place: ClassAxis) -> None:
        """Follow a node that picks candidates, and so keeps a last axis of classes, or one that picks among them."""
        before, after = self._shapes[node.inputs[0]], self._shapes[node.outputs[0]]
        is_last = place.axis == len(before) - 1
        if node.op_type in ("GatherND", "Compress") and is_last and len(after) > 1 and after[-1] == before[-1]:
            self.axes[node.outputs[0]] = replace(place, axis=len(after) - 1)

    def _take(self, node: Node, made: str, place: ClassAxis, first: int, end: int) -> None:
        """Note a part of the axis, if it has the classes."""
        if place.period != self._shapes[node.inputs[0]][place.axis]:
            raise cannot_follow(node)
        if first <= place.start < end:
            self.axes[made] = ClassAxis(place.axis, place.start - first, end - first)

    def _moved(self, node: Node, place: ClassAxis, edge: int) -> int:
        """Where the edge of a part of the axis will lie."""
        if place.start < edge < place.start + self._old:
            raise cannot_follow(node)
        return edge if edge <= place.start else edge + self._growth


def cannot_follow(node: Node) -> InvalidSpec:
    return InvalidSpec(
        f"The detector cannot get more classes, since {node.label} is made for the number that it has. "
        "Export the model without its post-processing.",
        "head_unsupported",
    )
