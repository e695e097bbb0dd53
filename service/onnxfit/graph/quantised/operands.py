"""Finds the real numbers behind a quantised node's integers, and adds the float nodes that compute them."""

from collections import ChainMap
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from onnx import helper

from onnxfit.graph.ir import Node, Program
from onnxfit.graph.quantised.catalogue import Catalogue
from onnxfit.graph.quantised.grids import UnknownForm
from onnxfit.graph.quantised.quantisers import COPYING, Quantiser, Slot, clip_after, constant
from onnxfit.graph.quantised.rounding import Range, real_name, rounding_node, unrounded_name
from onnxfit.graph.roles import is_quantised
from onnxfit.graph.stored import is_float

# These only move or pick their first input's elements, so they work on the real numbers as they do on the levels.
_MOVING = frozenset(
    {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split", "Expand", "Tile"}
    | {"Gather", "GatherND", "GatherElements", "DepthToSpace", "SpaceToDepth", "MaxPool", "ReduceMax", "ReduceMin"}
    | {"Resize", "Pad"}
)
_RESCALED = "values that are dequantised with another scale than they were quantised with"


class _Source(NamedTuple):
    """What made one of the file's integer values. Without a `range`, that is a DynamicQuantizeLinear."""

    quantiser: Quantiser
    range: Range | None


class _Move(NamedTuple):
    """A node that moves integers about, with the one of its results that is of interest."""

    node: Node
    result: str


class Operands:
    """Collects the nodes of a program's float form.

    Whatever it cannot translate keeps reading the file's own integers, which stay available. No gradient passes there,
    and `ownership` then keeps those numbers as they are.
    """

    def __init__(self, program: Program) -> None:
        self.program, self.catalogue = program, Catalogue(program)
        self.nodes: list[Node] = []  # of the graph that is being translated
        self.range_of: dict[str, Range] = {}  # for each float value that is known to lie on one
        self.definitions: dict[str, list[Node]] = {}  # for a value that the file lacks, ONNX nodes that compute it
        self.refusals: dict[str, str] = {}  # why a node still reads integers, by its first result
        self._sources: dict[str, _Source] = {}
        self._rounded_floats: dict[str, str] = {}  # for integers that are made of stored floats, the tensor
        self._reals: ChainMap[str, str] = ChainMap()  # by the integers' name, in this graph and those around it

    @contextmanager
    def within_a_graph(self) -> Iterator[list[Node]]:
        """Collect the nodes of one graph or subgraph."""
        outer, self.nodes = self.nodes, []
        self._reals = self._reals.new_child()
        yield self.nodes
        self.nodes, self._reals = outer, self._reals.parents

    def add(self, like: Node, kind: str, inputs: list[str], outputs: list[str], **attributes: Any) -> Node:
        """Add a float operator in place of the node `like`, whose name it takes. `kind` is as a `Node` has it."""
        domain, _, op_type = kind.rpartition(".")
        protos = [helper.make_attribute(name, value) for name, value in attributes.items()]
        self.nodes.append(Node(op_type, inputs, outputs, 1 if domain else 17, domain, like.name, attributes, protos))
        return self.nodes[-1]

    def real(self, integers: Slot, quantiser: Quantiser) -> str:
        """Return the float value that a node's integer input stands for."""
        origin, moves = self._traced(integers.value)
        if moves and not quantiser.is_per_tensor(self.program):
            return self._from_the_file(integers, quantiser, "levels that are moved before their scales are applied")
        if origin in self.program.stored:
            slot = Slot(moves[0].node, 0) if moves else integers
            return self._moved(self.catalogue.plain(slot, quantiser), moves, quantiser, {})
        if tensor := self._rounded_floats.get(origin):
            if self.catalogue.is_read_by(self.catalogue.tensors[tensor], quantiser):
                return self._moved(tensor, moves, quantiser, {})
            return self._from_the_file(integers, quantiser, _RESCALED)
        if source := self._sources.get(origin):
            if self._reads_as_made(source, quantiser):
                return self._moved(self._reals[origin], moves, quantiser, self._reals)
            return self._from_the_file(integers, quantiser, _RESCALED)
        maker = self.program.producers.get(origin)
        if maker is None or is_quantised(maker):  # an input, or a node that has its own reason
            return self._from_the_file(integers, quantiser, None)
        return self._from_the_file(integers, quantiser, f"layers whose integers pass through a {maker.kind} node")

    def real_as_made(self, integers: str) -> str | None:
        """Return the float value behind an activation's integers, for a node that has no scale, such as ArgMax."""
        origin, moves = self._traced(integers)
        source = self._sources.get(origin)
        if source is None or not source.quantiser.is_per_tensor(self.program):
            return None
        return self._moved(self._reals[origin], moves, source.quantiser, self._reals)

    def quantise(self, node: Node, quantiser: Quantiser, dtype: np.dtype[Any]) -> None:
        """Round the input of a QuantizeLinear. Its levels have the zero point's type, or else `dtype`."""
        clip, limits = clip_after(self.program, node.outputs[0]) or (node, None)
        integers = clip.outputs[0]
        readers = self.program.consumers[node.inputs[0]]
        if node.inputs[0] in self.program.stored and all(each.op_type == node.op_type for each, _ in readers):
            self._rounded_floats[integers] = self.catalogue.plain(Slot(node, 0), quantiser, dtype, limits)
        else:
            self._round(node, node.inputs[0], integers, quantiser, self.catalogue.range(quantiser, dtype, limits))

    def add_quantised(self, like: Node, kind: str, inputs: list[str], result: Quantiser, **attributes: Any) -> Node:
        """Add the float form of an operator that gives integers, and round its result."""
        integers = like.outputs[0]
        unrounded = self.catalogue.unused(unrounded_name(integers))
        node = self.add(like, kind, inputs, [unrounded], **attributes)
        made = self.catalogue.range(result, self._type_of(like.inputs[0]) or np.dtype(np.uint8), None)
        self._round(like, unrounded, integers, result, made)
        # onnxruntime never has the result before rounding, so the nearest thing stands in for it.
        self.definitions[unrounded] = [result.dequantising(self.program, integers, unrounded)]
        again = self.add(like, "QuantizeLinear", [self._reals[integers], result.scale.value], [integers])
        again.inputs.append(result.zero.value)
        again.attributes["output_dtype"] = helper.np_dtype_to_tensor_dtype(made.zero.values.dtype)
        return node

    def quantise_dynamically(self, node: Node) -> str:
        """Round a float value as this DynamicQuantizeLinear does, and return the result."""
        integers = node.outputs[0]
        quantiser = Quantiser.of(Node("DequantizeLinear", node.outputs, [], node.opset), 1, 2)
        self._sources[integers] = _Source(quantiser, None)
        rounded = self._reals[integers] = self.catalogue.unused(real_name(integers))
        self.nodes.append(rounding_node(node, node.inputs[:1], rounded))
        self.definitions[rounded] = [Node("DequantizeLinear", list(node.outputs), [rounded], 13)]
        return rounded

    def rounded_dynamically(self, like: Node) -> str:
        """Round the first input of an operator that has dynamic quantisation built in."""
        parts = [self.catalogue.unused(f"{like.inputs[0]}::{part}") for part in ("levels", "scale", "zero")]
        node = Node("DynamicQuantizeLinear", like.inputs[:1], parts, 11, name=like.name)
        rounded = self.quantise_dynamically(node)
        self.definitions[rounded].insert(0, replace(node, name=""))
        return rounded

    def _round(self, like: Node, value: str, integers: str, quantiser: Quantiser, found: Range) -> None:
        """Round a float value to a range, where the node `like` turns it into `integers`."""
        rounded = self.catalogue.unused(real_name(integers))
        self.nodes.append(_to_range(like, value, rounded, quantiser, found))
        self._sources[integers] = _Source(quantiser, found)
        self._reals[integers] = rounded
        self.range_of[rounded] = found
        self.definitions[rounded] = [quantiser.dequantising(self.program, integers, rounded)]

    def _reads_as_made(self, source: _Source, quantiser: Quantiser) -> bool:
        """Whether a node reads integers with the scale and the zero point that they were made with."""
        if source.range:
            return self.catalogue.is_read_by(source.range, quantiser)
        made, read = ((each.scale.value, each.zero.value) for each in (source.quantiser, quantiser))
        return made == tuple(map(self.program.origin, read))

    def _traced(self, name: str) -> tuple[str, list[_Move]]:
        """Find where integers were made or stored, and the nodes that have moved them since, in their order."""
        moves: list[_Move] = []
        while (node := self.program.producers.get(name)) and not node.domain:
            is_moved = node.op_type in _MOVING and (name == node.outputs[0] or node.op_type == "Split")
            if not (is_moved or self._casts_to_its_own_type(node)):
                break
            if node.op_type not in COPYING:
                moves.insert(0, _Move(node, name))
            name = node.inputs[0]
        return name, moves

    def _moved(self, real: str, moves: list[_Move], quantiser: Quantiser, done: MutableMapping[str, str]) -> str:
        """Repeat on a float value what `moves` do to its integers. `done` has the results that there are already."""
        for node, result in moves:
            if result not in done:
                done.update(self._move(node, real, quantiser))
            real = done[result]
        return real

    def _move(self, node: Node, real: str, quantiser: Quantiser) -> dict[str, str]:
        inputs, found = [real, *node.inputs[1:]], self.range_of.get(real)
        if node.op_type == "Pad" and node.attributes.get("mode", "constant") == "constant":
            self._check_padding(node, found)
            inputs[2:3] = [""] * len(inputs[2:3])
        results = node.outputs if node.op_type == "Split" else node.outputs[:1]
        reals = {name: self.catalogue.unused(real_name(name)) for name in results}
        if found and node.op_type == "Resize" and node.attributes.get("mode", "nearest") != "nearest":
            # Interpolation leaves the levels, and onnxruntime goes back to them.
            between = self.catalogue.unused(unrounded_name(results[0]))
            self.nodes.append(replace(node, inputs=inputs, outputs=[between]))
            self.nodes.append(_to_range(node, between, reals[results[0]], quantiser, found))
            self.definitions[between] = [quantiser.dequantising(self.program, results[0], between)]
        else:
            self.nodes.append(replace(node, inputs=inputs, outputs=list(reals.values())))
        for integers, output in reals.items():
            self.definitions[output] = [quantiser.dequantising(self.program, integers, output)]
            if found:
                self.range_of[output] = found
        return reals

    def _check_padding(self, node: Node, found: Range | None) -> None:
        """Require that a Pad fills in a real 0. The file has that as a level, so the zero point must then stay."""
        level = constant(self.program, Slot(node, 2).value) if Slot(node, 2).value else np.zeros(())
        if level is None or found is None or float(level.item()) != float(found.zero.values.item()):
            raise UnknownForm("integers that are padded with another level than their zero point")
        found.zero.may_change = False

    def _from_the_file(self, integers: Slot, quantiser: Quantiser, refusal: str | None) -> str:
        """Dequantise the file's own integers."""
        output = self.catalogue.unused(real_name(integers.value))
        node = quantiser.dequantising(self.program, integers.value, output)
        self.definitions[output] = [node]
        self.nodes.append(replace(node, name=integers.node.name))
        if refusal:
            self.refusals[output] = refusal
        return output

    def _casts_to_its_own_type(self, node: Node) -> bool:
        if node.op_type != "Cast" or (dtype := self._type_of(node.inputs[0])) is None:
            return False
        return bool(helper.np_dtype_to_tensor_dtype(dtype) == node.attributes.get("to"))

    def _type_of(self, integers: str) -> np.dtype[Any] | None:
        """Return the type of levels that are stored or were quantised, or None for any other value."""
        origin = self.program.origin(integers, _MOVING)
        if (stored := self.program.stored.get(origin)) and not is_float(stored.dtype):
            return stored.dtype
        if tensor := self._rounded_floats.get(origin):
            return self.catalogue.tensors[tensor].zero.values.dtype
        source = self._sources.get(origin)
        return source.range.zero.values.dtype if source and source.range else None


def _to_range(like: Node, value: str, output: str, quantiser: Quantiser, found: Range) -> Node:
    lowest, highest = found.limits
    attributes = {"lowest": lowest, "highest": highest, "rectifies": int(found.rectifies)}
    if found.scale.values.size > 1:
        if not quantiser.axes:
            raise UnknownForm("a result that has several scales")
        attributes |= {"axis": quantiser.axes[0], "block_size": quantiser.block}
    return rounding_node(like, [value, *found.names], output, **attributes)
