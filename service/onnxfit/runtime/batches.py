"""Runs a graph on any number of rows, even if its file takes only a fixed number at a time."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from onnxfit.data.clips import LENGTHS
from onnxfit.data.feeds import Binding
from onnxfit.data.streams import Segments, Steps
from onnxfit.graph.reference_runner import ReferenceRunner
from onnxfit.graph.stored import Array, is_half
from onnxfit.runtime.clips import as_trained, at_own_lengths
from onnxfit.runtime.interpreter import NodeFailed
from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.packing.passes import PackedPass
from onnxfit.runtime.packing.tokens import Tokens
from onnxfit.runtime.reference_steps import first_step, run_steps
from onnxfit.runtime.stepping import SteppedModule, in_segments
from onnxfit.runtime.values import Known, Value, is_concrete, to_numpy, untraced, value_of
from onnxfit.torch_internals.dispatch import in_dispatch_mode


class Runner(Protocol):
    """Runs one call of a graph on arrays, as a `ReferenceRunner` does."""

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Any]: ...


class BatchedModule(nn.Module):
    """Runs a model on a batch of any size.

    Where the model's batch size is fixed, the rows are split into groups of that size, and each output gains a first
    axis with an entry for each group. The groups run side by side under `torch.func.vmap`, which keeps the graph's own
    meaning at batched speed. While a graph is exported, the number of rows is a symbol, so nothing here may depend on
    its value.
    """

    def __init__(self, module: OnnxModule, binding: Binding) -> None:
        super().__init__()
        self.module, self.binding = module, binding
        self.one_by_one: str | None = None  # why the groups cannot run side by side
        self._constants: dict[int, dict[str, Value]] = {}
        self._stepped = None
        if isinstance(binding.stream, Steps):
            self._stepped = SteppedModule(module, binding.stream, list(binding.rows))
        self.eval()

    def forward(
        self, inputs: Mapping[str, Tensor | Array], rows: int, weights: Mapping[str, Any] | None = None
    ) -> dict[str, Tensor]:
        if (clips := self.binding.clips) and LENGTHS in inputs:
            if self.training:
                clips, inputs = as_trained(clips, inputs, self.module)
            return at_own_lengths(partial(self.forward, weights=weights), clips, inputs)
        size = self.binding.fixed_rows
        constants = self.constants(size or rows)

        def run(group: Mapping[str, Any]) -> dict[str, Tensor]:
            values = as_values(arranged(group, self.binding)) | constants
            if self._stepped:
                return self._stepped(values, weights, may_map=not self.one_by_one)
            if segments := self._segments():
                return in_segments(partial(self.module, weights=weights), segments, values)
            return self.module(values, weights, packed=self._packed(group))

        if size is None:
            return run(inputs)
        groups = {name: _grouped(values, size) for name, values in inputs.items()}
        if not all(isinstance(values, Tensor) for values in groups.values()):
            self.one_by_one = "the model takes text"
        if not self.one_by_one:
            try:
                return torch.func.vmap(run, randomness="different")(groups)
            except NodeFailed as failure:
                if in_dispatch_mode():  # a failure to trace, not to map
                    raise
                self.one_by_one = f"{failure.node.label} cannot take several at once"
        results = [run({name: values[at] for name, values in groups.items()}) for at in range(-(-rows // size))]
        return {name: torch.stack([result[name] for result in results]) for name in results[0]}

    def constants(self, rows: int) -> dict[str, Value]:
        """The inputs that no column feeds, for one call on so many rows."""
        if not isinstance(rows, int):
            return self._for_symbolic_rows(rows)
        if rows not in self._constants:
            arrays = {name: feed.for_rows(rows) for name, feed in self.binding.constants.items()}
            with untraced():
                self._constants[rows] = {name: _as_constant(array) for name, array in arrays.items()}
        return self._constants[rows]

    def _segments(self) -> Segments | None:
        """How to cut a row where gradients are to stop. A pass that has none takes it whole."""
        stream = self.binding.stream
        if isinstance(stream, Segments) and torch.is_grad_enabled():
            return stream
        return None

    def _packed(self, inputs: Mapping[str, Any]) -> PackedPass | None:
        """A pass that leaves out this batch's padding, if the module allows that and it is worth it."""
        mask, layers = self.binding.mask, self.module.token_layers
        if not (layers and mask and is_concrete(inputs[mask.name])):
            return None
        tokens = Tokens.of(mask.is_real(to_numpy(inputs[mask.name])))
        return PackedPass(tokens, layers) if tokens else None

    def _for_symbolic_rows(self, rows: int) -> dict[str, Value]:
        constants: dict[str, Any] = dict(self.constants(1))
        for name, feed in self.binding.constants.items():
            if None in feed.shape:
                one_row = constants[name].on(self.module.options.device)
                constants[name] = one_row.expand([rows if size is None else size for size in feed.shape])
        return constants


def run_reference(runner: Runner, binding: Binding, inputs: Mapping[str, Array], rows: int) -> dict[str, Any]:
    """Compute what `BatchedModule` does, but by the reference runner."""
    if binding.clips and LENGTHS in inputs:
        return at_own_lengths(partial(run_reference, runner, binding), binding.clips, inputs)
    size = binding.fixed_rows
    if isinstance(binding.stream, Steps):
        assert isinstance(runner, ReferenceRunner)
        return run_steps(runner, binding, inputs, rows)
    if size is None:
        return runner.run(feeds_for(inputs, binding, rows))
    groups = {name: _grouped(values, size) for name, values in inputs.items()}
    results = [
        runner.run(feeds_for({name: values[at] for name, values in groups.items()}, binding, size))
        for at in range(-(-rows // size))
    ]
    return {name: np.stack([result[name] for result in results]) for name in results[0]}


def feeds_for(group: Mapping[str, Array], binding: Binding, rows: int) -> dict[str, Array]:
    """All inputs of the graph for the group's first or only call: its own, and the constant ones."""
    constants = {name: feed.for_rows(rows) for name, feed in binding.constants.items()}
    own = arranged(group, binding)
    if isinstance(binding.stream, Steps):
        own = first_step(own | binding.stream.by_step(own), binding.stream)
    return {name: np.asarray(values, order="C") for name, values in own.items()} | constants


def arranged(group: Mapping[str, Any], binding: Binding) -> dict[str, Any]:
    """Move each input's rows to the axis where the graph has them."""
    inputs = {name: values for name, values in group.items() if name != LENGTHS}
    for name, axis in binding.row_axes.items():
        if name not in group:
            continue
        values = group[name]
        if axis is None:  # the graph takes a single row, with no axis for rows
            inputs[name] = values.reshape(tuple(values.shape[1:]))
        elif isinstance(values, Tensor):
            inputs[name] = values.movedim(0, axis)
        else:
            inputs[name] = np.moveaxis(values, 0, axis)
    return inputs


def as_values(inputs: Mapping[str, Tensor | Array]) -> dict[str, Value]:
    return {name: value_of(each) if isinstance(each, np.ndarray) else each for name, each in inputs.items()}


def _as_constant(array: Array) -> Known:
    """Wrap an array as a constant on the host, with half precision widened to single."""
    if is_half(array.dtype):
        array = array.astype(np.float32)
    value = value_of(array)
    return Known(value) if isinstance(value, Tensor) else value


def _grouped(values: Any, size: int) -> Any:
    """Split rows into groups of `size`. The last is filled up with earlier rows, whose results are then dropped."""
    rows = values.shape[0]
    groups = (rows + size - 1) // size
    if not isinstance(rows, int) and size > 1:  # a symbol, during an export
        values = values.index_select(0, torch.arange(groups * size) % torch.full((), rows, dtype=torch.int64))
    elif isinstance(rows, int) and rows % size:
        repeats, rest = divmod(groups * size, rows)
        parts = [*[values] * repeats, values[:rest]]  # a list of indices would be copied to a GPU in each step
        values = torch.cat(parts) if isinstance(values, Tensor) else np.concatenate(parts)
    return values.reshape(groups, size, *values.shape[1:])
