"""Guesses what compiling would cost and what it would gain, for `compile: auto`."""

import json
from dataclasses import asdict, dataclass

from onnxfit.cpp.code_cache import CodeCache
from onnxfit.planning.inputs.padding import Padding
from onnxfit.planning.plan import Plan
from onnxfit.runtime.ops.recurrent.layers import is_recurrent
from onnxfit.training.compiling.request import cache_key
from onnxfit.training.compiling.tracing import Trace
from onnxfit.training.step.batches import Batches

_TRACING = (0.1, 0.012)  # seconds: a fixed part, and a part for each node of the model
_COMPILING = (8000, 40)  # the same for each node of the trace, in units of the time that tracing took for one node
_KEPT = 0.75  # of the eager time, after compiling. It is a guess: no GPU has been timed.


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


def job_key(plan: Plan) -> str:
    """A cache key that needs no trace, and is likely equal for two jobs that can share a compiled step."""
    spec, examples = plan.spec, plan.train
    return cache_key(
        [node.op_type for node in plan.program.graph.walk()],
        [each.stored.shape for each in plan.weights.values()],
        [(group.optimizer.kind, len(group.weights), len(group.sparse)) for group in plan.groups],
        [term.spec.kind for term in examples.terms],
        [each.shape[1:] for each in examples.take(examples.rows[:1])],
        (plan.length.rows_per_step, spec.accumulation, spec.replicas),
        spec.precision,
    )


def may_gain(plan: Plan) -> bool:
    """Whether compiling could speed the job up at all.

    A trace cannot hold cuDNN's recurrent kernels, so it would run those layers far more slowly.
    """
    return not any(map(is_recurrent, plan.program.graph.walk()))


def tracing_seconds(plan: Plan) -> float:
    """Estimate how long tracing the step will take, from the size of the model."""
    nodes = len(list(plan.program.graph.walk()))
    return _TRACING[0] + _TRACING[1] * plan.spec.accumulation * nodes


def compiling_seconds(trace: Trace) -> float:
    """Estimate how long compiling will take. The time that tracing took shows how fast this machine is."""
    nodes = len(trace.graph.graph.nodes)
    return trace.seconds / (nodes + 50) * (_COMPILING[0] + _COMPILING[1] * nodes)


def compiled_seconds(replayed_seconds: float, batches: Batches, padding: Padding | None) -> float:
    """Estimate a compiled step's time. A CUDA graph has no overhead left, so only fused kernels gain."""
    return _KEPT * _padding_factor(batches, padding) * replayed_seconds


def _padding_factor(batches: Batches, padding: Padding | None) -> float:
    """How many times more tokens a compiled step computes, as it keeps the padding that an eager one cuts off."""
    if padding and batches.lengths is not None:
        return float(batches.columns[padding.mask_place].shape[1] / batches.lengths.mean())
    return 1.0
