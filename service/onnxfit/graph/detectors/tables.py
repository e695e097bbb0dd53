"""Reads a detector's values as tables, with a row for each candidate, and joins those into one value for a loss."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from onnx import TensorProto

from onnxfit.graph.added_nodes import AddedNodes
from onnxfit.graph.gradient_flow import downstream
from onnxfit.graph.stored import Array

ACTIVATIONS = ("Sigmoid", "Softmax")


@dataclass(frozen=True)
class Table:
    """Some columns of a value. One image's numbers lie in the order of `[outer, width, inner]`.

    So a value of `[1, 4420, 4]` has an `outer` of 4420, and one of `[1, 84, 8400]` an `inner` of 8400.
    """

    value: str
    outer: int
    width: int
    inner: int
    columns: tuple[int, int]  # the first one, and the one after the last
    skipped: tuple[str, ...] = ()  # the results of activations on the way to the value, which are left out

    @classmethod
    def ways_to_read(cls, value: str, shape: Sequence[int]) -> Iterator["Table"]:
        """Yield the tables that one image's value of this shape could be."""
        sizes = [size for size in shape if size != 1]
        total = int(np.prod(sizes))
        if len(sizes) > 1 and total:
            yield cls(value, total // sizes[-1], sizes[-1], 1, (0, sizes[-1]))
            yield cls(value, 1, sizes[0], total // sizes[0], (0, sizes[0]))
        if total:
            yield cls(value, total, 1, 1, (0, 1))

    @property
    def candidates(self) -> int:
        return self.outer * self.inner

    @property
    def count(self) -> int:
        return self.columns[1] - self.columns[0]

    def only(self, first: int, end: int) -> "Table":
        return replace(self, columns=(first, end))

    def take(self, values: Array) -> Array:
        """Read the table from one image's value, as `[candidates, columns]`."""
        blocks = values.reshape(self.outer, self.width, self.inner)[:, slice(*self.columns)]
        return blocks.transpose(0, 2, 1).reshape(self.candidates, self.count)


def joined(added: AddedNodes, groups: Sequence[Sequence[Table]]) -> str:
    """Add nodes that give `[images, candidates, columns]`. The groups lie side by side, and a group's tables follow
    each other.
    """
    sides = [added.add("Concat", *(_read(added, table) for table in group), axis=1) for group in groups]
    return added.add("Concat", *sides, axis=2)


def _read(added: AddedNodes, table: Table) -> str:
    value = added.add("Cast", _without_activations(added, table), to=TensorProto.FLOAT)
    value = added.add("Reshape", value, added.constant(np.array([-1, table.outer, table.width, table.inner])))
    if table.count < table.width:  # Slice changed its form between opsets
        value = added.add("Gather", value, added.constant(np.arange(*table.columns)), axis=2)
    value = added.add("Transpose", value, perm=[0, 1, 3, 2])
    return added.add("Reshape", value, added.constant(np.array([-1, table.candidates, table.count])))


def _without_activations(added: AddedNodes, table: Table) -> str:
    """Repeat the nodes from the skipped activations to the value. Probabilities that round to 0 have no gradient."""
    after = downstream(added.program, table.skipped)
    copies: dict[str, str] = {}
    for node in added.program.graph.pruned([table.value]).nodes:
        inputs = [copies.get(name, name) for name in node.inputs]
        if node.outputs[0] in table.skipped:
            copies[node.outputs[0]] = inputs[0]
        elif node.outputs[0] in after:
            added.repeat(node, inputs)
            copies.update(zip(node.outputs, added.nodes[-1].outputs, strict=True))
    return copies.get(table.value, table.value)
