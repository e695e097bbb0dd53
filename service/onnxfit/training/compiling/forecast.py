"""Guesses what compiling would cost and what it would gain, for `compile: auto`."""

import json
import time
from dataclasses import asdict, dataclass
from typing import Any

import torch

from onnxfit.cpp.code_cache import CodeCache
from onnxfit.planning.inputs.padding import Padding
from onnxfit.planning.plan import Plan
from onnxfit.runtime.ops.recurrent.layers import is_recurrent, unrolls
from onnxfit.torch_internals.dispatch import DispatchMode
from onnxfit.training.compiling.request import cache_key
from onnxfit.training.compiling.tracing import Trace
from onnxfit.training.step.batches import Batches

_TRACING = (0.1, 0.012)  # seconds: a fixed part, and a part for each node of the model
_NODES_IN_A_TIME_STEP = 10  # of a recurrent layer that is traced step by step
_COMPILING = (8000, 40)  # the same for each node of the trace, in units of the time that tracing took for one node
# Operators whose names have these in them stay calls into a library.
_LIBRARY_WORDS = ("mm", "linear", "conv", "attention", "rnn", "lstm", "gru", "_fused_", "onnxfit")
_LONG_CALL_SECONDS = 20e-6  # a shorter call is mostly overhead
_NOISE = 1.2  # how much longer than an unprofiled step the profiled operators may take by chance
# The shares of the eager time that remain after compiling.
_KEPT_OF_LOOPS = 0.7
_KEPT_OF_OVERHEAD = 0.1
_KEPT_ON_GPU = 0.75  # a guess: no GPU has been timed


@dataclass(frozen=True)
class PastTimings:
    """What an earlier job with the same `job_key` measured.

    It is only a hint: the trace alone decides which code runs.
    """

    key: str  # of the compiled step
    tracing_seconds: float
    step_seconds: float

    @classmethod
    def load(cls, cache: CodeCache, job_key: str) -> "PastTimings | None":
        entry = cache.get(job_key)
        if entry is None:
            return None
        return cls(**json.loads(entry["experience.json"]))

    def save(self, cache: CodeCache, job_key: str) -> None:
        cache.put(job_key, {"experience.json": json.dumps(asdict(self)).encode()})


def job_key(plan: Plan, device: torch.device) -> str:
    """A cache key that needs no trace, and is likely equal for two jobs that can share a compiled step."""
    spec, examples = plan.spec, plan.train
    return cache_key(
        [node.op_type for node in plan.program.graph.walk()],
        [each.stored.shape for each in plan.weights.values()],
        [(group.optimizer.kind, len(group.weights), len(group.sparse)) for group in plan.groups],
        [term.spec.kind for term in examples.terms],
        [each.shape[1:] for each in examples.take(examples.rows[:1])],
        (plan.length.rows_per_step, spec.accumulation, spec.replicas),
        (spec.precision, device.type, torch.get_num_threads()),
    )


def may_gain(plan: Plan, device: torch.device) -> bool:
    """Whether compiling could speed the job up at all.

    A trace cannot hold cuDNN's recurrent kernels, so on a GPU it would run those layers far more slowly.
    """
    return device.type != "cuda" or not any(map(is_recurrent, plan.program.graph.walk()))


def tracing_seconds(plan: Plan) -> float:
    """Estimate how long tracing the step will take, from the size of the model."""
    nodes, examples = list(plan.program.graph.walk()), plan.train
    count = len(nodes)
    if unrolled := sum(map(unrolls, nodes)):  # the longest axis of a row stands for the number of time steps
        inputs = examples.batch(examples.take(examples.rows[:1])).inputs
        count += unrolled * _NODES_IN_A_TIME_STEP * max(max(each.shape) for each in inputs.values())
    return _TRACING[0] + _TRACING[1] * plan.spec.accumulation * count


def compiling_seconds(trace: Trace) -> float:
    """Estimate how long compiling will take. The time that tracing took shows how fast this machine is."""
    nodes = len(trace.graph.graph.nodes)
    return trace.seconds / (nodes + 50) * (_COMPILING[0] + _COMPILING[1] * nodes)


def seconds_on_gpu(replayed_seconds: float, batches: Batches, padding: Padding | None) -> float:
    """Estimate a compiled step's time on a GPU. A CUDA graph has no overhead left, so only fused kernels gain."""
    return _KEPT_ON_GPU * _padding_factor(batches, padding) * replayed_seconds


def _padding_factor(batches: Batches, padding: Padding | None) -> float:
    """How many times more tokens a compiled step computes, as it keeps the padding that an eager one cuts off."""
    if padding and batches.lengths is not None:
        return float(batches.columns[padding.mask_place].shape[1] / batches.lengths.mean())
    return 1.0


class StepProfile(DispatchMode):
    """Times the operators of a run of eager steps, to estimate a compiled step's time on the CPU.

    The run may be a single step, so it counts CPU time, which leaves out waits for a core.
    """

    def __init__(self, batches: Batches, padding: Padding | None) -> None:
        super().__init__()
        self.steps = len(batches.places)
        self.padding_factor = _padding_factor(batches, padding)
        self.in_libraries = self.in_loops = 0.0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        start = time.thread_time()
        result = operator(*args, **(kwargs or {}))
        seconds = max(0, time.thread_time() - start - _LONG_CALL_SECONDS)
        if any(word in operator.name() for word in _LIBRARY_WORDS):
            self.in_libraries += seconds
        else:
            self.in_loops += seconds
        return result

    def was_disturbed(self, eager_seconds: float) -> bool:
        """Whether the operators took longer than a whole step, as they do if the garbage collector interrupts one."""
        return (self.in_libraries + self.in_loops) / self.steps > _NOISE * eager_seconds

    def compiled_seconds(self, eager_seconds: float) -> float:
        """Estimate a compiled step's time: library calls stay, loops get somewhat faster, and most overhead goes."""
        libraries, loops = self.in_libraries / self.steps, self.in_loops / self.steps
        overhead = max(0, eager_seconds - libraries - loops)
        return self.padding_factor * (libraries + _KEPT_OF_LOOPS * loops) + _KEPT_OF_OVERHEAD * overhead
