"""Runs the trunk, and checks on real rows that each one's results are its own."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from onnxfit.data.columns import ColumnDataset
from onnxfit.graph.ir import Graph, Program
from onnxfit.graph.stored import Array
from onnxfit.planning.examples import Examples
from onnxfit.planning.inputs.padding import Padding, lengths_of
from onnxfit.planning.plan import Plan
from onnxfit.random_streams import Stream, generator
from onnxfit.runtime.batches import BatchedModule
from onnxfit.runtime.interpreter import NodeFailed
from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.values import on_device, to_numpy
from onnxfit.system import liveness
from onnxfit.training.row_independence import rows_are_independent, same_but_for_rounding
from onnxfit.training.trunk.cut import Cut

_NUMBERS_IN_A_BLOCK, _MOST_ROWS_IN_A_BLOCK = 2**20, 256  # in its widest value; a block is never smaller than a batch
_FEWEST_ROWS_TRIED = 8
_MASKS_AT_ONCE = 2**12


class NotRowWise(Exception):
    """A row's results, or their shapes, depend on more than that row."""


def part_of(module: OnnxModule, graph: Graph) -> OnnxModule:
    """A part of the module's graph, computing with the module's own tensors."""
    part, read = OnnxModule(Program(graph, {}), options=module.options), set(graph.captured())
    part.constants = {name: each for name, each in module.constants.items() if name in read}
    part.weights = {name: each for name, each in module.weights.items() if name in read}
    return part.fused()


class Trunk:
    def __init__(self, plan: Plan, module: OnnxModule, cut: Cut) -> None:
        self.cut, self.train, self.module = cut, plan.train, part_of(module, cut.trunk)
        size, rows = plan.spec.batch_size, plan.train.rows
        self._block = max(size, min(int(_NUMBERS_IN_A_BLOCK / cut.widest), _MOST_ROWS_IN_A_BLOCK))
        self._tried = generator(plan.spec.seed, Stream.TRUNK_CHECK).permutation(rows)[: max(size, _FEWEST_ROWS_TRIED)]
        self.share_of_tokens, self.skips_padding = 1.0, False  # of a typical batch that is cut to its longest row
        if padding := plan.train.padding:
            lengths = _lengths(plan.train, padding)
            full = padding.mask.feed.row_shape[0]
            self.share_of_tokens = float(np.maximum.reduceat(lengths, np.arange(0, len(rows), size)).mean() / full)
            self.skips_padding = lengths.min() < full and self._ignores_padding(rows[np.argsort(lengths)[:1]])

    def check_rows_stay_apart(self) -> None:
        _require(rows_are_independent(partial(self._run, self.train), self.train.take(self._tried)))

    def check_filled(self, cache: ColumnDataset) -> None:
        """The cache was filled in other batches than any step takes, which must have made no difference."""
        for name, values in self._run(self.train, self.train.take(self._tried)).items():
            _require(same_but_for_rounding(cache.columns[name][self._tried], values))

    def fill(self, cache: ColumnDataset, examples: Examples, should_stop: Callable[[], bool]) -> bool:
        """In blocks that follow from the plan alone, so every attempt rounds alike. False if told to stop."""
        rows, padding = examples.rows, examples.padding if self.skips_padding else None
        if padding:
            rows = rows[np.argsort(_lengths(examples, padding), kind="stable")]
        for start in range(0, len(rows), self._block):
            if should_stop():
                return False
            liveness.tick()
            block = rows[start : start + self._block]
            flat = examples.take(block)
            examples.expect(rows[start + self._block : start + 2 * self._block])
            for name, values in self._run(examples, examples.unpadded(flat) if padding else flat).items():
                column = cache.columns[name]
                assert isinstance(column, np.ndarray)
                column[block] = values
        return True

    def _ignores_padding(self, rows: Array) -> bool:
        """As it does once the tokens have been pooled."""
        flat = self.train.take(rows)
        whole = self._run(self.train, flat)
        try:
            cut = self._run(self.train, self.train.unpadded(flat))
        except (NotRowWise, NodeFailed):
            return False
        return all(same_but_for_rounding(cut[name], values) for name, values in whole.items())

    @torch.no_grad()
    def _run(self, examples: Examples, flat: list[Array]) -> dict[str, Array]:
        """The cut's values, with their rows first."""
        batch, binding = examples.batch(on_device(flat, self.module.options.device)), examples.binding
        network = BatchedModule(self.module, binding)
        try:
            results = {name: to_numpy(each) for name, each in network(batch.inputs, batch.rows).items()}
        except RuntimeError:
            _require(not network.one_by_one)  # results of different shapes cannot be stacked
            raise
        for name, feed in self.cut.shapes.items():
            expected = np.stack([feed.for_rows(1)] * batch.rows) if binding.fixed_rows else feed.for_rows(batch.rows)
            _require(np.array_equal(results[name], expected))
        found = {}
        for name, layout in self.cut.values.items():
            axis, shape = layout.axis or 0, layout.row_shape
            _require(results[name].shape == (*shape[:axis], batch.rows, *shape[axis:]))
            found[name] = np.moveaxis(results[name], axis, 0)
        return found


def _lengths(examples: Examples, padding: Padding) -> Array:
    rows = examples.rows
    blocks = np.split(rows, range(_MASKS_AT_ONCE, len(rows), _MASKS_AT_ONCE))
    return np.concatenate([lengths_of(padding.mask.real_tokens(examples.dataset, block)) for block in blocks])


def _require(condition: bool) -> None:
    if not condition:
        raise NotRowWise
