"""The part of the model after its first layers, through to what each loss reads."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from onnxfit.graph.estimators.layers import Layer
from onnxfit.graph.estimators.smoothing import smoothed
from onnxfit.graph.ir import Program
from onnxfit.losses import build_loss
from onnxfit.planning.examples import Examples
from onnxfit.planning.plan import Plan
from onnxfit.runtime.batches import BatchedModule
from onnxfit.runtime.interpreter import NodeFailed, RunOptions
from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.values import CPU, on_device
from onnxfit.training.solving.rows import RowChunk

_OPTIONS = RunOptions(CPU, widen_halves=True, onnxruntime_helps=True)


class ModelTail:
    """Runs the graph from the first layers' results to the outputs, for several runs at once."""

    def __init__(self, plan: Plan, first_layers: list[Layer]) -> None:
        self._results, binding = [layer.result for layer in first_layers], plan.train.binding
        program = smoothed(plan.program)
        program = Program(program.graph.cut_at(self._results), program.stored).pruned(program.graph.outputs)
        self.trained = [name for name in plan.trained if name in program.stored]
        self._feeds = binding.only(program.graph.inputs).rows
        self._side: BatchedModule | None = None
        if self._feeds and not binding.fixed_rows:
            side = _side_values(program, [*self._results, *self.trained])
            self._side = BatchedModule(OnnxModule(program.pruned(side), options=_OPTIONS), binding)
            inner = [name for name in side if name not in program.graph.inputs]
            program = Program(program.graph.cut_at(inner), program.stored).pruned(program.graph.outputs)
        self.program = program
        self._module = OnnxModule(program, buffers=self.trained, options=_OPTIONS).fused()
        self._network = BatchedModule(self._module, binding.only([] if self._side else program.graph.inputs))
        self._takes_runs_in_turn = False
        terms = zip(plan.train.terms, plan.absent, strict=True)
        self.losses = [build_loss(term, CPU, absent) for term, absent in terms]

    @property
    def takes_inputs(self) -> bool:
        """Whether it reads the rows by another way than through the first layers."""
        return bool(self._feeds)

    def dtype_of(self, name: str) -> torch.dtype:
        return self._module.weights[name].dtype

    def outputs(
        self, examples: Examples, chunk: RowChunk, results: list[Tensor], weights: Mapping[str, Tensor], runs: int
    ) -> list[Tensor]:
        """Return the output that each loss reads.

        Each row's runs follow each other, as they do in the first layers' `results`. `weights` have the runs first.
        """
        rows = chunk.span.stop - chunk.span.start
        given = dict(zip(self._results, results, strict=True))
        if not self.takes_inputs and not weights:  # then the runs are just more rows
            return self._run(given, rows * runs, {})
        inputs = chunk.side_inputs or self._side_inputs(examples, chunk)
        by_run = {name: each.unflatten(0, (rows, runs)).transpose(0, 1) for name, each in given.items()}

        def run(own: dict[str, Tensor], own_weights: dict[str, Tensor]) -> list[Tensor]:
            return self._run(inputs | own, rows, own_weights)

        if not self._takes_runs_in_turn:
            try:
                return [each.flatten(0, 1) for each in torch.func.vmap(run, out_dims=1)(by_run, dict(weights))]
            except NodeFailed:  # if the model is at fault, it fails again below
                self._takes_runs_in_turn = True
        outputs = []
        for index in range(runs):
            own = {name: values[index] for name, values in by_run.items()}
            own_weights = {name: values[index] for name, values in weights.items()}
            outputs.append(run(own, own_weights))
        return [torch.stack(of_loss, dim=1).flatten(0, 1) for of_loss in zip(*outputs, strict=True)]

    @torch.no_grad()
    def _side_inputs(self, examples: Examples, chunk: RowChunk) -> dict[str, Any]:
        """Compute what the tail reads from the inputs by other ways than through the first layers."""
        rows = examples.rows[chunk.span]
        arrays = [examples.binding.rows[name].take(examples.dataset, rows) for name in self._feeds]
        inputs = dict(zip(self._feeds, on_device(arrays, CPU), strict=True))
        if self._side:
            inputs = self._side(inputs, len(rows))
        if chunk.is_reused:
            chunk.side_inputs.update(inputs)
        return inputs

    def _run(self, inputs: dict[str, Any], rows: int, weights: Mapping[str, Tensor]) -> list[Tensor]:
        outputs = self._network(inputs, rows, weights)
        return [loss.as_rows(outputs[loss.term.reading.name], rows) for loss in self.losses]


def _side_values(program: Program, changing: list[str]) -> list[str]:
    """Return the last values that follow from the inputs alone. All runs share them, and so do all passes."""
    graph = program.graph
    moving, fed = set(changing), {name for name in graph.inputs if name not in changing}
    for node in graph.nodes:
        reads = set(node.reads)
        if reads & moving:
            moving.update(node.outputs)
        elif reads & fed:
            fed.update(filter(None, node.outputs))
    read: list[str] = []
    for node in graph.nodes:
        if moving.intersection(node.reads):
            read += node.reads
    read += graph.outputs
    return [name for name in dict.fromkeys(read) if name in fed]
