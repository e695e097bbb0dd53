"""Gives each quantised weight that trains a float copy, which the working copy of the graph rounds."""

import zlib
from dataclasses import replace

import numpy as np

from onnxfit.graph.ir import ROUNDING, Graph, Node, Program
from onnxfit.graph.quantised.float_form import renamed
from onnxfit.graph.quantised.tensors import StoredQuantised
from onnxfit.graph.stored import Array, StoredLiteral, StoredValue
from onnxfit.random_streams import Stream, generator
from onnxfit.runtime.quantised.weights import SLACK, WeightRounding


class FloatCopy(StoredValue):
    """The floats that a quantised weight starts from. They round to the file's levels.

    Each lies at a random place within its level's reach, as the lost original did. If all lay in the middle, a change
    of less than half a level would move none of them, and a larger one would move them all at once.
    """

    writable = False

    def __init__(self, stored: StoredQuantised, seed: int) -> None:
        self.stored, self._seed = stored, seed
        self.dtype, self.shape = stored.dtype, stored.shape

    def read(self) -> Array:
        stored, grid = self.stored, self.stored.grid
        levels, scale, zero = stored.parts()
        offsets: Array
        if stored.is_rounded_by_the_graph:  # the original is at hand
            offsets = grid.grouped(stored.source.read().astype(np.float32)) / scale + zero - grid.grouped(levels)
            offsets = offsets.clip(-SLACK, SLACK)
        else:
            random = generator(self._seed, Stream.FLOAT_COPIES, zlib.crc32(stored.name.encode()))
            offsets = random.random(grid.grouped_shape, np.float32)
            offsets *= 2 * SLACK
            offsets -= SLACK
            # Where all levels are zero, the scale is made up, and noise of its size could be huge.
            centred = grid.grouped(levels).astype(np.float32) - zero
            offsets *= centred.any(axis=grid.shared_axes, keepdims=True)
        offsets += grid.grouped(levels).astype(np.float32)
        offsets -= zero
        offsets *= scale
        return np.asarray(grid.ungrouped(offsets))


def with_float_copies(program: Program, trained: list[str], seed: int) -> tuple[Program, dict[str, WeightRounding]]:
    """Train a float copy of each quantised weight, which is rounded in every pass. Returns the rules for that too.

    A bias of 32 bits is not rounded until it is written. Its levels are finer than the rounding of its layer's input.
    """
    stored, rules, nodes = dict(program.stored), {}, {}
    for name in trained:
        tensor = stored[name]
        if not isinstance(tensor, StoredQuantised) or tensor.source.dtype == np.int32:
            continue
        rules[name] = WeightRounding.of(tensor)
        stored[name] = FloatCopy(tensor, seed)
        settings = [f"{name}::scale", f"{name}::zero"]
        stored.update(zip(settings, map(StoredLiteral, tensor.scale_and_zero()), strict=True))
        attributes = {"rules": rules[name]}
        nodes[name] = Node("RoundWeight", [name, *settings], [f"{name}::rounded"], 1, ROUNDING, attributes=attributes)
    if not rules:
        return program, rules
    graph = renamed(program.graph, {name: node.outputs[0] for name, node in nodes.items()})
    return Program(just_before_use(graph, {node.outputs[0]: [node] for node in nodes.values()}), stored), rules


def just_before_use(graph: Graph, making: dict[str, list[Node]]) -> Graph:
    """Insert the nodes that make each of these values before its first use, so that it is held only briefly."""
    nodes: list[Node] = []
    waiting = dict(making)
    for node in graph.nodes:
        for name in node.reads:
            nodes += waiting.pop(name, ())
        nodes.append(node)
    return replace(graph, nodes=nodes)
