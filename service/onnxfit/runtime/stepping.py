"""Runs a streaming model along one row in torch, with gradients through time. `BatchedModule` maps it over rows."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from onnxfit.data.streams import Segments, Steps
from onnxfit.graph.recurrence import Recurrence
from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.values import Value, to_device

Call = Callable[[Mapping[str, Value]], dict[str, Tensor]]


class SteppedModule:
    """Calls a graph once for each step of a row.

    Only the nodes between the state and the new state have to wait for the step before. All others run once, mapped
    over the steps.
    """

    def __init__(self, module: OnnxModule, steps: Steps, varying: list[str]) -> None:
        """`varying` are the inputs that differ from row to row."""
        self._module, self._steps = module, steps
        self._state = {name: output for name, output in steps.state.items() if output in module.output_names}
        self._results = [name for name in module.output_names if name not in self._state.values()]
        parts = Recurrence.of(module.interpreter.graph, self._state, varying)
        self._before, self._loop, self._after = (module.part(each) for each in (parts.before, parts.loop, parts.after))

    def __call__(
        self, inputs: Mapping[str, Any], weights: Mapping[str, Any] | None, may_map: bool
    ) -> dict[str, Tensor]:
        """Compute the results for one row. Unless it `may_map`, the whole graph goes step by step."""
        stepped = self._steps.by_step(inputs, torch.cat)
        others = {name: value for name, value in inputs.items() if name not in stepped}
        weights = {**self._module.weights, **(weights or {})}

        def call_of(part: OnnxModule) -> Call:
            return partial(part.train(self._module.training), weights=weights)

        device = self._module.options.device
        state_grows = any(not to_device(others[name], device).numel() for name in self._state)
        if may_map and not state_grows:
            stepped |= _mapped(call_of(self._before), self._before.output_names, stepped, others)
            wanted = [
                name for name in self._after.input_names if name in self._state or name in self._loop.output_names
            ]
            stepped |= self._step_by_step(call_of(self._loop), self._loop.input_names, wanted, stepped, others)
            results = _mapped(call_of(self._after), self._results, stepped, others)
        else:
            results = self._step_by_step(
                call_of(self._module), self._module.input_names, self._results, stepped, others
            )
        return {name: self._steps.result_of(inputs, values) for name, values in results.items()}

    def _step_by_step(
        self,
        call: Call,
        reads: list[str],
        wanted: list[str],
        stepped: Mapping[str, Tensor],
        others: Mapping[str, Value],
    ) -> dict[str, Tensor]:
        """Carry the state along the steps, and stack the `wanted` values: results, or the state before each."""
        frames = {name: values.unbind() for name, values in stepped.items() if name in reads}
        state = {name: to_device(others[name], self._module.options.device) for name in self._state}
        kept: dict[str, list[Tensor]] = {name: [] for name in wanted}
        for step in range(len(next(iter(stepped.values())))):
            if step % self._steps.unroll == 0 and step:
                state = _detached(state)
            values = state | call({**others, **state, **{name: each[step] for name, each in frames.items()}})
            for name, earlier in kept.items():
                earlier.append(values[name])
            state = {name: shaped_like(values[output], state[name]) for name, output in self._state.items()}
        return {name: torch.stack(values) for name, values in kept.items()}


def in_segments(call: Call, segments: Segments, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
    """Give a graph that takes whole rows one segment at a time, so that no gradient flows from one to another."""
    pieces = {name: inputs[name].split(segments.unroll, axis) for name, axis in segments.input_axes.items()}
    state: dict[str, Tensor] = {}
    results = []
    for segment in zip(*pieces.values(), strict=True):
        results.append(call({**inputs, **state, **dict(zip(pieces, segment, strict=True))}))
        state = _detached({name: results[-1][output] for name, output in segments.state.items()})
    joined = {}
    for name, axis in segments.output_axes.items():
        joined[name] = results[-1][name] if axis is None else torch.cat([each[name] for each in results], axis)
    return joined


def shaped_like(new: Any, old: Any) -> Any:
    """Give a new state the old one's shape, if the two differ only in axes of size 1. Takes arrays or tensors."""
    if new.ndim == old.ndim:
        return new
    return new.reshape(old.shape)


def _mapped(
    call: Call, outputs: list[str], stepped: Mapping[str, Tensor], others: Mapping[str, Value]
) -> dict[str, Tensor]:
    """Run a part that carries no state on all steps at once."""
    if not outputs:
        return {}
    return dict(torch.func.vmap(lambda step: call({**others, **step}), randomness="different")(dict(stepped)))


def _detached(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: value.detach() for name, value in state.items()}
