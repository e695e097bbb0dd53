"""Where a quantised node takes its scales and zero points, and what the file stores there."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from onnx import helper

from onnxfit.graph.ir import Node, Program
from onnxfit.graph.quantised.grids import Grid, Limits, UnknownForm
from onnxfit.graph.stored import Array

COPYING = ("Identity", "Cast")


class Slot(NamedTuple):
    """One input of one of the file's nodes."""

    node: Node
    position: int

    @property
    def value(self) -> str:
        """The name of what the node takes there, or "" if it takes nothing."""
        return self.node.inputs[self.position] if self.position < len(self.node.inputs) else ""


@dataclass(eq=False)
class Setting:
    """A scale or a zero point. The file may hold several copies of it, one for each node that needs it."""

    values: Array  # in the file's shape and type
    slots: list[Slot]  # where nodes take it. There are none if it is implied.
    copies: list[str]  # the stored tensors behind those slots
    may_change: bool  # `ownership` has the last word

    def absorb(self, other: "Setting") -> None:
        """Note a further copy."""
        self.slots += [slot for slot in other.slots if slot not in self.slots]
        self.copies += [name for name in other.copies if name not in self.copies]
        self.may_change = self.may_change and other.may_change

    def equals(self, other: "Setting") -> bool:
        ours, theirs = (each.values.astype(np.float32).reshape(-1) for each in (self, other))
        return (ours.size == theirs.size or 1 in (ours.size, theirs.size)) and bool((ours == theirs).all())


@dataclass(frozen=True)
class Quantiser:
    """How a node turns integers into real numbers, or back."""

    scale: Slot
    zero: Slot
    axes: tuple[int, ...] = ()  # as a `Grid` has them, if there are several scales
    block: int = 0

    @classmethod
    def of(cls, node: Node, scale: int, zero: int, *axes: int) -> "Quantiser":
        """`scale` and `zero` are positions among the node's inputs."""
        return cls(Slot(node, scale), Slot(node, zero), axes, node.attributes.get("block_size", 0))

    def is_per_tensor(self, program: Program) -> bool:
        scale = constant(program, self.scale.value)
        if scale is not None:
            return scale.size == 1
        maker = program.producers.get(program.origin(self.scale.value))
        return maker is not None and maker.op_type == "DynamicQuantizeLinear"

    def grid(self, program: Program, shape: tuple[int, ...]) -> Grid:
        if not shape or (self.is_per_tensor(program) and not self.block):
            return Grid(shape)
        if self.block < 0 or (self.block and len(self.axes) != 1):
            raise UnknownForm("blocks that have no size, or no axis")
        return Grid(shape, tuple(axis % len(shape) for axis in self.axes), self.block)

    def dequantising(self, program: Program, integers: str, output: str) -> Node:
        """Make the DequantizeLinear node that reads these integers in this way."""
        attributes = {}
        if self.axes and not self.is_per_tensor(program):
            attributes["axis"] = self.axes[0]
        if self.block:
            attributes["block_size"] = self.block
        protos = [helper.make_attribute(name, value) for name, value in attributes.items()]
        inputs = [integers, self.scale.value, self.zero.value]
        return Node("DequantizeLinear", inputs, [output], 21, attributes=attributes, attribute_protos=protos)


def read_setting(program: Program, slot: Slot, default: Array | None = None) -> Setting:
    """Read a scale or a zero point. `default` stands for one that the node leaves out."""
    if not slot.value and default is not None:
        return Setting(default, [], [], may_change=False)
    values = constant(program, slot.value)
    if values is None or not values.size:
        raise UnknownForm("tensors whose scales or zero points the graph computes")
    if not np.isfinite(values.astype(np.float32)).all():
        raise UnknownForm("through a scale that is not finite, which quantisers give to values behind a mask of -inf")
    as_it_is = program.stored.get(program.origin(slot.value))
    behind = program.origin(slot.value, COPYING)
    return Setting(values, [slot], [behind] if behind in program.stored else [], bool(as_it_is and as_it_is.writable))


def clip_after(program: Program, integers: str) -> tuple[Node, Limits] | None:
    """Find a Clip that all use of these levels goes through, as exporters write fewer bits than a type has."""
    while len(readers := program.consumers.get(integers, [])) == 1 and integers not in program.graph.outputs:
        node, position = readers[0]
        if position or node.op_type not in (*COPYING, "Clip"):
            break
        if node.op_type == "Clip":
            low = constant(program, Slot(node, 1).value) if Slot(node, 1).value else np.array(-(2**31))
            high = constant(program, Slot(node, 2).value) if Slot(node, 2).value else np.array(2**31)
            if low is None or high is None or node.attributes or "f" in (low.dtype.kind, high.dtype.kind):
                break
            return node, (int(low.item()), int(high.item()))
        integers = node.outputs[0]
    return None


def constant(program: Program, name: str) -> Array | None:
    """Read a stored value, which torch's exporter may also fill in or cast. Returns None for any other."""
    types = []
    while (node := program.producers.get(name)) and node.op_type in COPYING:
        if node.op_type == "Cast":
            types.append(helper.tensor_dtype_to_np_dtype(node.attributes["to"]))
        name = node.inputs[0]
    if node and node.op_type == "ConstantOfShape":
        values = np.asarray(node.attributes.get("value", np.float32(0))).reshape(())
    elif name in program.stored:
        values = program.stored[name].read()
    else:
        return None
    return values.astype(types[0]) if types else values
