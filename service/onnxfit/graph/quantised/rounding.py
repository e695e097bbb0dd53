"""The nodes that round in a model's float form, and the ranges that they round to."""

from dataclasses import dataclass, field

import numpy as np

from onnxfit.graph.ir import ROUNDING, Node, Program, once_per_program
from onnxfit.graph.quantised.quantisers import Setting
from onnxfit.graph.quantised.tensors import StoredQuantised
from onnxfit.graph.roles import is_quantised
from onnxfit.graph.stored import Array

# The endings of the names of values that only the float form has
_REAL, _UNROUNDED, WITHOUT_BIAS = "::real", "::unrounded", "::without_bias"


@dataclass(eq=False)
class Range:
    """The scale and zero point of one or more activations.

    The float form stores both as float32, under `names`, so that a job can change them as it does any other tensor.
    """

    names: tuple[str, str]
    scale: Setting
    zero: Setting
    limits: tuple[int, int]  # the lowest and the highest level
    sharing: list["Range"] = field(repr=False)  # all with the same stored scale, itself too. They widen together.

    @property
    def ends(self) -> tuple[float, float]:
        """The least and the most that it holds in the file, if it has a single scale."""
        scale, zero = float(self.scale.values.item()), float(self.zero.values.item())
        return (self.limits[0] - zero) * scale, (self.limits[1] - zero) * scale

    @property
    def rectifies(self) -> bool:
        """Whether it holds no negative number. Quantisers drop a ReLU before such a range, which does its work."""
        return bool((self.zero.values.astype(np.float32) == self.limits[0]).all())

    def encoded(self, scale: Array, zero: Array) -> dict[str, Array]:
        """Return the file's tensors for a new scale and zero point, by name."""
        tensors = dict.fromkeys(self.scale.copies, scale)
        if self.zero.may_change:
            tensors |= dict.fromkeys(self.zero.copies, zero)
        return tensors


def rounding_node(like: Node, inputs: list[str], output: str, **attributes: int) -> Node:
    """Make a node that rounds `inputs[0]`: to a range whose `names` follow, or else to the range of its own values.

    Its operator is an Identity of another domain. So whatever looks through the graph for layers, activations or
    labels sees past it, as it should, and only the runtime tells it from the standard one.
    """
    return Node("Identity", inputs, [output], 1, ROUNDING, like.name, dict(attributes))


def real_name(integers: str) -> str:
    """Name the floats that one of the file's integer values stands for."""
    return integers + _REAL


def unrounded_name(integers: str) -> str:
    """Name the result of an integer operator, before it is rounded."""
    return integers + _UNROUNDED


def name_in_file(name: str) -> str:
    """Name the file's value that a value of the float form stands for, or leads to."""
    return name.removesuffix(_REAL).removesuffix(_UNROUNDED).removesuffix(WITHOUT_BIAS)


def dequantised_output(program: Program, output: str) -> str:
    """Return the float value that an output of quantised integers stands for. Any other output stays."""
    real = real_name(program.origin(output))
    return real if real in program.producers else output


@once_per_program
def rounds_activations(program: Program) -> bool:
    """Whether a tiny change to a value may change a later one by a whole level."""
    return any(node.domain == ROUNDING or is_quantised(node) for node in program.graph.walk())


@once_per_program
def rounds_by_batch(as_written: Program) -> bool:
    """Whether a file takes a scale from all rows of a batch together, as dynamic quantisation does."""
    return any(node.op_type.startswith("DynamicQuantize") for node in as_written.graph.walk())


def has_quantised_parts(program: Program) -> bool:
    return rounds_activations(program) or any(isinstance(each, StoredQuantised) for each in program.stored.values())
