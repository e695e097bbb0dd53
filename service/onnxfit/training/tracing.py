"""Traces a whole step, forward, backward and update, into one flat graph of torch's own operators."""

import hashlib
import math
import platform
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from onnxfit.errors import first_line
from onnxfit.runtime.interpreter import NodeFailed
from onnxfit.training.step import Step

aten = torch.ops.aten
_RECIPE = 1  # goes up when the compiler's options change, so that older entries in the cache are not used


class NotCompilable(Exception):
    """Says why the step has to run eagerly."""


class Signature(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


@dataclass
class Trace:
    """`graph` takes the constants, the step's state, the batch and the factors. It holds no numbers of the model."""

    graph: fx.GraphModule
    constants: list[Tensor]
    signatures: list[Signature]
    tables: list[int]  # after the measures come indices and new rows for each of these places in the state

    @cached_property
    def key(self) -> str:
        """Equal for two steps that can share compiled code on this machine."""
        devices = {each.device for each in self.signatures if each.device.type == "cuda"}
        hardware = [_processor(), *(torch.cuda.get_device_name(device) for device in devices)]
        parts = (_RECIPE, torch.__version__, hardware, torch.get_num_threads(), self.signatures, self.graph.code)
        return hashlib.sha256(repr(parts).encode()).hexdigest()


def trace(step: Step, flat_batch: Sequence[Any], factors: Tensor) -> Trace:
    if not all(isinstance(each, Tensor) for each in flat_batch):
        raise NotCompilable("the model takes text, or a type that torch lacks")
    state = step.state()

    tables: list[int] = []

    def whole(*flat: Tensor) -> tuple[Tensor, ...]:
        measures, left = step.whole(flat[: len(state)], flat[len(state) : -1], flat[-1])
        tables[:] = [next(at for at, each in enumerate(flat) if each is new.table) for new in left]
        return measures, *(each for new in left for each in (new.indices, new.rows))

    on_cpu: dict[Any, Any] = {aten.mm.default: _small_product, aten.addmm.default: _small_linear}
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
    signatures = [Signature(tuple(each.shape), each.dtype, each.device) for each in (*constants, *arguments)]
    return Trace(graph, constants, signatures, tables)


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


def _is_small(left: Tensor, right: Tensor) -> bool:
    """Whether a call into the matrix library would cost more than it saves."""
    sizes = (*left.shape, right.shape[1])
    return left.is_floating_point() and math.prod(sizes) <= (2**20 if min(sizes) <= 16 else 2**16)


def _small_product(left: Tensor, right: Tensor) -> Any:
    """As a multiplication and a sum, which the compiler fuses with what comes before and after."""
    return (left.unsqueeze(2) * right.unsqueeze(0)).sum(1) if _is_small(left, right) else NotImplemented


def _small_linear(bias: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
    plain = beta == alpha == 1
    return bias + _small_product(left, right) if plain and _is_small(left, right) else NotImplemented


def _processor() -> str:
    """Compiled code uses every instruction that this processor has."""
    try:
        with open("/proc/cpuinfo") as lines:  # noqa: PTH123
            return next(line for line in lines if line.startswith(("flags", "Features")))
    except (OSError, StopIteration):
        return f"{platform.machine()} {platform.processor()} {torch.backends.cpu.get_cpu_capability()}"
