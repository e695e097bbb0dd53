"""Runs the trunk to fill its cache, and checks on real rows that they do not affect each other."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from onnxfit.data.columns import ColumnDataset
from onnxfit.graph.ir import Program
from onnxfit.graph.quantised.rounding import has_quantised_parts, rounds_activations
from onnxfit.graph.reference_runner import ReferenceRunner
from onnxfit.graph.stored import Array
from onnxfit.planning.examples import Examples
from onnxfit.planning.plan import Plan
from onnxfit.random_streams import Stream, generator
from onnxfit.runtime.batches import BatchedModule, run_reference
from onnxfit.runtime.interpreter import NodeFailed
from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.ops.rounding import unrounded
from onnxfit.runtime.reference import reference_runner_for
from onnxfit.runtime.values import on_device, to_numpy
from onnxfit.system import liveness
from onnxfit.training.row_independence import rows_are_independent
from onnxfit.training.trunk.cut import TrunkCut

_NUMBERS_IN_A_BLOCK, _MOST_ROWS_IN_A_BLOCK = 2**20, 256  # in its widest value; a block is never smaller than a batch
_FEWEST_ROWS_TRIED = 8
_ROUNDING = 1e-4  # of a value's scale
_MASKED = 1e8  # numbers beyond this stand for infinity, and say nothing of the scale


class NotRowWise(Exception):
    """A row's results, or their shapes, depend on more than that row."""


class TrunkRunner:
    """Runs the trunk of a cut. Its methods raise `NotRowWise` if the results turn out not to be cacheable."""

    def __init__(self, plan: Plan, module: OnnxModule, cut: TrunkCut) -> None:
        self._plan, self.cut, self.train = plan, cut, plan.train
        self.module = module.part(cut.trunk)
        size, rows = plan.spec.batch_size, plan.train.rows
        self._block = max(size, min(int(_NUMBERS_IN_A_BLOCK / cut.widest), _MOST_ROWS_IN_A_BLOCK))
        self._tried = generator(plan.spec.seed, Stream.TRUNK_CHECK).permutation(rows)[: max(size, _FEWEST_ROWS_TRIED)]
        self.share_of_tokens = 1.0  # what is left of a typical batch, once it is cut to its longest row
        self.skips_padding = False  # whether the results are the same without the padding
        if padding := plan.train.padding:
            lengths = plan.train.lengths()
            full = padding.mask.feed.row_shape[0]
            self.share_of_tokens = float(np.maximum.reduceat(lengths, np.arange(0, len(rows), size)).mean() / full)
            if module.token_layers:  # then a batch costs no more than its rows' own tokens
                self.share_of_tokens = float(lengths.mean() / full)
            self.skips_padding = lengths.min() < full and self._ignores_padding(rows[np.argsort(lengths)[:1]])

    @unrounded()
    def check_rows_independent(self) -> None:
        _require(
            rows_are_independent(partial(self._run, self.train), self.train.take(self._tried), _same_but_for_rounding)
        )

    def check_filled(self, cache: ColumnDataset) -> None:
        """Check a few cached rows against a fresh run, since the cache was filled in other batches than a step's."""
        if rounds_activations(Program(self.cut.trunk, {})):  # then no two runs need agree
            return
        for name, values in self._run(self.train, self.train.take(self._tried)).items():
            _require(_same_but_for_rounding(cache.columns[name][self._tried], values))

    def fill(self, cache: ColumnDataset, examples: Examples, should_stop: Callable[[], bool]) -> bool:
        """Run the trunk on all of `examples`, and store its results. Returns False if it was asked to stop.

        The blocks follow from the plan alone, so every attempt rounds the same way.
        """
        rows, runner = examples.rows, self._runner_for(examples)
        padding = examples.padding if self.skips_padding else None
        if padding:  # rows of similar lengths need little padding
            rows = rows[np.argsort(examples.lengths(), kind="stable")]
        size = 1 if runner and runner.rounds_by_batch else self._block  # as the file is scored
        for start in range(0, len(rows), size):
            if should_stop():
                return False
            liveness.tick()
            liveness.count_rows(start, len(rows))
            block = rows[start : start + size]
            flat = examples.take(block)
            examples.expect(rows[start + size : start + 2 * size])
            if padding:
                flat = examples.unpadded(flat)
            for name, values in self._run(examples, flat, runner).items():
                column = cache.columns[name]
                assert isinstance(column, np.ndarray)
                column[block] = values
        return True

    def _runner_for(self, examples: Examples) -> ReferenceRunner | None:
        """Have onnxruntime run a quantised trunk on the validation rows, so that their scores are those of the file."""
        plan, names = self._plan, self.cut.trunk.outputs
        in_file = {name for node in plan.model.proto.graph.node for name in node.output}
        in_file |= {*plan.model.float_form.definitions, *plan.model.program.graph.inputs}
        if examples is plan.validation and has_quantised_parts(plan.program) and in_file.issuperset(names):
            return reference_runner_for(plan.model.for_inference(), names)
        return None

    @unrounded()
    def _ignores_padding(self, rows: Array) -> bool:
        """Whether these rows give the same results without their padding, as they do once tokens are pooled."""
        flat = self.train.take(rows)
        padded = self._run(self.train, flat)
        try:
            unpadded = self._run(self.train, self.train.unpadded(flat))
        except (NotRowWise, NodeFailed):
            return False
        return all(_same_but_for_rounding(unpadded[name], values) for name, values in padded.items())

    def _run(self, examples: Examples, flat: list[Array], runner: ReferenceRunner | None = None) -> dict[str, Array]:
        """Run the trunk on a flat batch, in torch or by the `runner`. Returns the cut's values, rows first."""
        batch, binding = examples.batch(flat), examples.binding
        results = run_reference(runner, binding, batch.inputs, batch.rows) if runner else self._in_torch(examples, flat)
        for name, feed in self.cut.shapes.items():
            expected = feed.for_rows(1 if binding.fixed_rows else batch.rows)
            if binding.fixed_rows:  # each row was a call of its own
                expected = np.stack([expected] * batch.rows)
            _require(np.array_equal(results[name], expected))
        by_row = {}
        for name, layout in self.cut.values.items():
            axis, shape = layout.axis or 0, layout.row_shape
            _require(results[name].shape == (*shape[:axis], batch.rows, *shape[axis:]))
            by_row[name] = np.moveaxis(results[name], axis, 0)
        return by_row

    @torch.no_grad()
    def _in_torch(self, examples: Examples, flat: list[Array]) -> dict[str, Array]:
        batch = examples.batch(on_device(flat, self.module.options.device))
        network = BatchedModule(self.module, examples.binding)
        try:
            return {name: to_numpy(each) for name, each in network(batch.inputs, batch.rows).items()}
        except RuntimeError:
            _require(not network.one_by_one)  # results of different shapes cannot be stacked
            raise


def _require(condition: bool) -> None:
    if not condition:
        raise NotRowWise


def _same_but_for_rounding(actual: Array, expected: Array) -> bool:
    """Whether two arrays are equal, to within floating-point rounding at the scale of `expected`."""
    if actual.shape != expected.shape:
        return False
    if expected.dtype.kind != "f":
        return np.array_equal(actual, expected)
    ordinary = expected[np.abs(expected) < _MASKED]
    scale = np.sqrt(np.square(ordinary).mean()) if ordinary.size else 0
    return np.allclose(actual, expected, rtol=_ROUNDING, atol=_ROUNDING * scale, equal_nan=True)
