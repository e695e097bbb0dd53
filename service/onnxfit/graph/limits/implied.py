"""Checks the tensor sizes and loop trips that a program's constants imply against the limits.

Only small constants are computed. What depends on the data is left to the checks at run time.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from itertools import zip_longest
from typing import Any

import numpy as np
from onnx import helper

from onnxfit.graph.ir import Graph, Node, Program
from onnxfit.graph.limits.declared import check_tensor, too_many_trips
from onnxfit.graph.stored import Array
from onnxfit.system.model_limits import granted_limits

_MOST_COMPUTED = 128  # numbers in a constant: enough for the pads of any tensor
_MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)  # running the node will say how
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Identity": np.asarray,
    "Abs": np.abs,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": lambda a, b: (a / b).astype(a.dtype),
    "Pow": lambda a, b: np.power(a, b).astype(a.dtype),
    "And": np.logical_and,
    "Or": np.logical_or,
    "Equal": np.equal,
    "Less": np.less,
    "Greater": np.greater,
    "Where": np.where,
}


def check_implied(program: Program) -> None:
    """Raise `LimitExceeded` if the constants alone show that a tensor is too large or a loop too long."""
    with np.errstate(all="ignore"):
        _ConstantFolder(program).visit(program.graph)


class _ConstantFolder:
    """Propagates shapes and small constant values through a graph, checking each result's size."""

    def __init__(self, program: Program) -> None:
        self.stored = program.stored
        self.values: dict[str, Array] = {}
        self.shapes = {name: list(each.shape) for name, each in self.stored.items()}
        self.item_bytes = {name: each.dtype.itemsize for name, each in self.stored.items()}

    def visit(self, graph: Graph) -> int:
        """Check a graph, and return the most trips that any nest of loops in it is sure to make, or 1."""
        most = 1
        for node in graph.nodes:
            if node.kind == "Loop" and "body" in node.subgraphs:
                most = max(most, self._sure_trips(node, node.subgraphs["body"]))
            elif node.subgraphs:
                for body in node.subgraphs.values():
                    self.visit(body)
            elif not node.domain and node.outputs and node.outputs[0]:
                with suppress(*_MALFORMED):
                    self._follow(node)
        return most

    def _sure_trips(self, node: Node, body: Graph) -> int:
        """Return how many trips a loop and those inside it are sure to make, or 0 if it may stop early.

        A `while` loop is exported with the largest possible count, so the count alone says nothing.
        """
        count, condition, *_ = (*node.inputs, "", "")
        if len(body.inputs) > 1:
            # The condition is true on entry, or the body would not run.
            self.values[body.inputs[1]] = np.array(True)
            self.shapes[body.inputs[1]] = []
        inner = self.visit(body)
        trips = self._number(count) if count else math.inf
        if not (trips and trips > 0 and all(self._number(name) for name in (condition, *body.outputs[:1]) if name)):
            return 0
        if trips * inner > granted_limits().max_loop_trips:
            raise too_many_trips(f"The loop at {node.label}")
        return int(trips) * inner

    def _number(self, name: str) -> Any:
        try:
            return self._value(name).item()
        except _MALFORMED:
            return None

    def _value(self, name: str) -> Array:
        if name not in self.values:
            stored = self.stored[name]
            if math.prod(stored.shape) > _MOST_COMPUTED or stored.dtype.kind not in "biuf":
                raise KeyError(name)
            self.values[name] = stored.read()
        return self.values[name]

    def _whole_numbers(self, name: str) -> list[int]:
        return [int(each) for each in self._value(name).reshape(-1)]

    def _follow(self, node: Node) -> None:
        """Infer and check a node's shape, and compute its value if that is small.

        Raises KeyError if an input is unknown.
        """
        output = node.outputs[0]
        shape = self._shape(node)
        if shape is None:
            return
        self.item_bytes[output] = self._item_bytes(node)
        check_tensor(f"The result of {node.label}", shape, 8 * self.item_bytes[output])
        if min(shape, default=0) >= 0 and all(name in self.shapes for name in node.inputs if name):
            self.shapes[output] = shape
            if math.prod(shape) <= _MOST_COMPUTED and (values := self._computed(node, shape)) is not None:
                self.values[output] = np.reshape(values, shape)

    def _item_bytes(self, node: Node) -> int:
        """Return the size of one element of the node's result, or 1 if its type is unknown."""
        match node.op_type:
            case "ConstantOfShape":
                return node.attributes["value"].itemsize if "value" in node.attributes else 4
            case "Cast":
                return helper.tensor_dtype_to_np_dtype(node.attributes["to"]).itemsize
            case "Equal" | "Less" | "Greater" | "RandomNormal" | "RandomUniform":
                return 1
        typed_input = -1 if node.op_type in ("Where", "OneHot") else 0
        return self.item_bytes.get(node.inputs[typed_input], 1)

    def _shape(self, node: Node) -> list[int] | None:
        """Infer the result's shape. It is exact if all the inputs' shapes are known, and a lower bound otherwise."""
        inputs, attributes = node.inputs, node.attributes
        first = self.shapes.get(inputs[0], []) if inputs else []
        match node.op_type:
            case "ConstantOfShape":
                return self._whole_numbers(inputs[0])
            case "RandomNormal" | "RandomUniform":
                return [int(size) for size in attributes["shape"]]
            case "Range":
                start, limit, step = (self._value(name).item() for name in inputs)
                return [max(math.ceil((limit - start) / step), 0)]
            case "Expand":
                return _broadcast(first, self._whole_numbers(inputs[1]))
            case "Tile":
                return [a * b for a, b in zip_longest(first, self._whole_numbers(inputs[1]), fillvalue=1)]
            case "OneHot":
                axis = attributes.get("axis", -1) % (len(first) + 1)
                return [*first[:axis], *self._whole_numbers(inputs[1]), *first[axis:]]
            case "Pad" if not any(inputs[3:]):
                pads = attributes.get("pads") or self._whole_numbers(inputs[1])
                rank = len(pads) // 2
                return [int(sum(each)) for each in zip_longest(first, pads[:rank], pads[rank:], fillvalue=0)]
            case "Resize" if any(inputs[3:]) and not attributes.keys() & {"axes", "keep_aspect_ratio_policy"}:
                return self._whole_numbers(inputs[3])
            case "Resize" | "Upsample" if not any(inputs[3:]) and not attributes.keys() & {"axes", "scales"}:
                scales = self._value(next(filter(None, reversed(inputs)), "")).tolist()
                return [int(a * b) for a, b in zip_longest(first, scales, fillvalue=1)]
        if all(name in self.shapes for name in inputs):
            return self._shape_from_shapes(node)
        return None

    def _shape_from_shapes(self, node: Node) -> list[int] | None:
        shapes = [self.shapes[name] for name in node.inputs]
        attributes = node.attributes
        first = list(shapes[0])
        match node.op_type:
            case kind if kind in _ELEMENTWISE or kind == "Cast":
                return _broadcast(*shapes)
            case "Shape":
                return [len(first[attributes.get("start") : attributes.get("end")])]
            case "Concat":
                first[attributes["axis"]] = sum(shape[attributes["axis"]] for shape in shapes)
                return first
            case "Gather":
                axis = attributes.get("axis", 0) % len(first)
                return [*first[:axis], *shapes[1], *first[axis + 1 :]]
            case "MatMul" if min(map(len, shapes)) > 1:
                return [*_broadcast(first[:-2], shapes[1][:-2]), first[-2], shapes[1][-1]]
            case "Unsqueeze":
                axes = attributes.get("axes") or self._whole_numbers(node.inputs[1])
                return list(np.expand_dims(np.broadcast_to(False, first), tuple(axes)).shape)
            case "Squeeze" if len(shapes) == 1 and not attributes:
                return [size for size in first if size != 1]
            case "Reshape" if 0 not in (wanted := self._whole_numbers(node.inputs[1])):
                return [math.prod(first) // -math.prod(wanted) if size == -1 else size for size in wanted]
        return None

    def _computed(self, node: Node, shape: list[int]) -> Any:
        inputs, attributes = node.inputs, node.attributes
        match node.op_type:
            case kind if kind in _ELEMENTWISE:
                return _ELEMENTWISE[kind](*(self._value(name).copy() for name in inputs))
            case "Shape":
                return np.array(self.shapes[inputs[0]][attributes.get("start") : attributes.get("end")], np.int64)
            case "Cast" if (dtype := helper.tensor_dtype_to_np_dtype(attributes["to"])).kind in "biuf":
                return self._value(inputs[0]).astype(dtype)
            case "Reshape" | "Unsqueeze" | "Squeeze":
                return self._value(inputs[0])
            case "Concat":
                return np.concatenate([self._value(name) for name in inputs], attributes["axis"])
            case "Gather":
                return np.take(self._value(inputs[0]), self._value(inputs[1]), attributes.get("axis", 0))
            case "ConstantOfShape" if (fill := attributes.get("value", np.float32(0))).dtype.kind in "biuf":
                return np.full(shape, fill.item(), fill.dtype)
        return None


def _broadcast(*shapes: list[int]) -> list[int]:
    axes = zip_longest(*map(reversed, shapes), fillvalue=1)
    return [next((size for size in sizes if size != 1), 1) for sizes in axes][::-1]
