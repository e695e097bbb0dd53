"""Traces a whole step, forward, backward and update, into one flat graph of torch's own operators."""

import time
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

from onnxfit.errors import first_line
from onnxfit.planning.plan import Plan
from onnxfit.runtime.interpreter import NodeFailed
from onnxfit.training.compiling.kept_whole import ALIASES
from onnxfit.training.compiling.request import Signature, key_of
from onnxfit.training.optim.row_operators import take_rows
from onnxfit.training.step.step import Step

aten = torch.ops.aten
_CACHED_BYTES = 2**20


class NotCompilable(Exception):
    """Says why the step has to run eagerly."""


@dataclass
class Trace:
    """`graph` takes the constants, the step's state, the batch and the factors. It holds no numbers of the model."""

    graph: fx.GraphModule
    constants: list[Tensor]
    signatures: list[Signature]
    tables: list[int]  # after the measures come indices and new rows for each of these places in the state
    threads: int
    seconds: float  # that tracing took

    @cached_property
    def key(self) -> str:
        """Equal for two steps that can share compiled code on this machine."""
        devices = {each.device for each in self.signatures if each.device.type == "cuda"}
        gpus = sorted(map(torch.cuda.get_device_name, devices))
        # The kernels also count on the layout of what our own operators return, which the graph's code does not show.
        results = [node.meta.get("val") for node in self.graph.graph.nodes if str(node.target).startswith("onnxfit.")]
        layouts = [(tuple(each.shape), each.stride()) for each in tree_leaves(results) if isinstance(each, Tensor)]
        return key_of(gpus, self.threads, self.signatures, self.graph.code, layouts)

    @property
    def results(self) -> int:
        return 1 + 2 * len(self.tables)


def trace(plan: Plan, step: Step) -> Trace:
    """Of a step on a full batch."""
    start = time.perf_counter()
    flat_batch = step.batch(np.resize(plan.train.rows, plan.length.rows_per_step))
    factors = step.factors(np.ones((1, len(step.groups))))[0]
    if not all(isinstance(each, Tensor) for each in flat_batch):
        raise NotCompilable("the model takes text, or a type that torch lacks")
    if step.sparse and step.team.size > 1:
        raise NotCompilable("replicas exchange as many rows of a sparse table as each has touched")
    state = step.state()

    tables: list[int] = []

    def whole(*flat: Tensor) -> tuple[Tensor, ...]:
        measures, left = step.whole(flat[: len(state)], flat[len(state) : -1], flat[-1])
        tables[:] = [next(at for at, each in enumerate(flat) if each is new.table) for new in left]
        return measures, *(each for new in left for each in (new.indices, new.rows))

    on_cpu: dict[Any, Any] = {aten.index_select.default: _far_rows, **ALIASES}
    rewrites = on_cpu if step.device.type == "cpu" else {}
    arguments = [*state, *flat_batch, factors]
    try:
        graph = make_fx(whole, rewrites, tracing_mode="fake", _allow_non_fake_inputs=True)(*arguments)
    except NodeFailed as failure:
        raise NotCompilable(f"{failure.node.label} needs the values in a batch, so it cannot be traced") from failure
    except Exception as error:
        raise NotCompilable(f"tracing failed: {first_line(error)}") from error
    graph.graph.eliminate_dead_code()
    constants = _lift_constants(graph)
    signatures = [Signature(tuple(t.shape), t.stride(), t.dtype, t.device) for t in (*constants, *arguments)]
    return Trace(graph, constants, signatures, tables, torch.get_num_threads(), time.perf_counter() - start)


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
    for name in [name for name in (*vars(module), *module._buffers) if name.startswith("_tensor_constant")]:
        delattr(module, name)
    for node in graph.find_nodes(op="call_function", target=aten.lift_fresh_copy.default):
        node.target = aten.clone.default
    module.recompile()
    return constants


def _far_rows(table: Tensor, dim: int, indices: Tensor) -> Any:
    """Rows of a table that is too large for the processor's caches are best fetched ahead, before any arithmetic."""
    is_far = dim == 0 and indices.ndim == 1 and table.is_contiguous() and table.nbytes > _CACHED_BYTES
    return take_rows(table, indices) if is_far else NotImplemented
