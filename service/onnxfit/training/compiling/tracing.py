"""Traces a whole step, forward, backward and update, into one flat graph of torch's own operators."""

import time
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx
from torch.fx.node import map_aggregate

from onnxfit.planning.plan import Plan
from onnxfit.training.compiling.request import TensorSignature, cache_key
from onnxfit.training.step.step import NotCompilable, Step


@dataclass
class Trace:
    """A whole training step as one graph.

    `graph` takes the constants, the step's state, the batch and the optimizers' factors. It holds no numbers of the
    model.
    """

    graph: fx.GraphModule
    constants: list[Tensor]
    signatures: list[TensorSignature]
    tables: list[int]  # after the measures come indices and new rows for each of these places in the state
    seconds: float  # that tracing took

    @cached_property
    def key(self) -> str:
        """The cache key, which is equal for two steps that can share compiled code on this machine."""
        devices = {each.device for each in self.signatures if each.device.type == "cuda"}
        gpus = sorted(map(torch.cuda.get_device_name, devices))
        # The kernels also count on the layout of what our own operators return, which the graph's code does not show.
        results: list[Any] = []
        for node in self.graph.graph.nodes:
            if str(node.target).startswith("onnxfit."):
                map_aggregate(node.meta.get("val"), results.append)
        layouts = [(tuple(result.shape), result.stride()) for result in results if isinstance(result, Tensor)]
        return cache_key(gpus, self.signatures, self.graph.code, layouts)

    @property
    def results(self) -> int:
        """How many tensors the graph returns."""
        return 1 + 2 * len(self.tables)


def trace(plan: Plan, step: Step) -> Trace:
    """Trace a step on a full batch. Raises `NotCompilable` if it cannot be traced."""
    from torch.fx.experimental.proxy_tensor import make_fx  # slow to import, and of no use to a job on the CPU

    start = time.perf_counter()
    flat_batch = step.batch(np.resize(plan.train.rows, plan.length.rows_per_step))
    factors = step.factors(np.ones((1, len(step.groups))))[0]
    step.require_compilable(flat_batch)
    state = step.state()

    tables: list[int] = []

    def whole(*flat: Tensor) -> tuple[Tensor, ...]:
        measures, unwritten = step.whole(flat[: len(state)], flat[len(state) : -1], flat[-1])
        places = {id(tensor): place for place, tensor in enumerate(flat)}
        tables[:] = [places[id(new.table)] for new in unwritten]
        results = [measures]
        for new in unwritten:
            results += [new.indices, new.rows]
        return tuple(results)

    arguments = [*state, *flat_batch, factors]
    try:
        graph = make_fx(whole, tracing_mode="fake", _allow_non_fake_inputs=True)(*arguments)
    except Exception as error:
        raise NotCompilable.because_of(error) from error
    graph.graph.eliminate_dead_code()
    constants = _lift_constants(graph)
    signatures = [TensorSignature(tuple(t.shape), t.stride(), t.dtype, t.device) for t in (*constants, *arguments)]
    return Trace(graph, constants, signatures, tables, time.perf_counter() - start)


def _lift_constants(module: fx.GraphModule) -> list[Tensor]:
    """Make stored tensors arguments, so that models that differ only in them share their compiled code."""
    graph = module.graph
    constants: list[Tensor] = []
    first = next(iter(graph.nodes))
    for node in graph.find_nodes(op="get_attr"):
        with graph.inserting_before(first):
            argument = graph.placeholder(f"constant_{len(constants)}")
        argument.meta = dict(node.meta)
        constants.append(getattr(module, node.target).contiguous())
        node.replace_all_uses_with(argument)
        graph.erase_node(node)
    # `make_fx` has stored them as attributes or as buffers.
    for name, value in [*vars(module).items(), *module.named_buffers(recurse=False, remove_duplicate=False)]:
        if isinstance(value, Tensor):
            delattr(module, name)
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.lift_fresh_copy.default):
        node.target = torch.ops.aten.clone.default
    module.recompile()
    return constants
