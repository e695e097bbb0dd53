"""What the parts of an attempt share, and what each way of fitting the weights provides."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from onnxfit.cpp.code_cache import CodeCache
from onnxfit.planning.plan import Plan
from onnxfit.schemas.descriptions import Notice
from onnxfit.schemas.job_protocol import Assignment, Channel, Report
from onnxfit.tasks.train.reporting import PhaseReporter
from onnxfit.training.checkpoint import CheckpointHeader
from onnxfit.training.team import Team


@dataclass(frozen=True)
class Attempt:
    """One process's part in one attempt at a job."""

    assignment: Assignment
    channel: Channel
    scratch: Path
    team: Team
    earlier: CheckpointHeader | None  # the header of an earlier attempt's checkpoint, if it left one
    phases: PhaseReporter

    @property
    def code_cache(self) -> CodeCache:
        return CodeCache(self.assignment.cache_dir, self.assignment.cache_bytes)

    def origin_of(self, plan: Plan) -> str:
        """Return the hash of the model that training starts from, by which a checkpoint names it."""
        if self.assignment.model_sha256 and not plan.spec.head:
            return self.assignment.model_sha256
        return plan.source.sha256()

    def stop_requested(self) -> bool:
        return self.channel.stop_requested()

    def warn(self, code: str, detail: str) -> None:
        self.channel.send(Report(warnings=[Notice(code=code, detail=detail)]))


class Fitter(Protocol):
    """Finds a job's weights, by gradient steps or by the solver. Its methods are called in this order.

    Any of them may raise `Stopped`. Those that have made progress report a checkpoint first.
    """

    best_epoch: int | None  # the epoch whose weights were kept; set by `train`

    def choose_settings(self) -> None:
        """Choose the `auto` settings that need trial runs, such as the learning rate."""

    def restore(self) -> None:
        """Load an earlier attempt's checkpoint, or that of the job in `resume_from`, if there is one."""

    def train(self) -> None:
        """Train to the end, validating on the way. The module is left with the weights to return."""

    def close(self) -> None:
        """Free the optimizer's state, so that writing the result needs no more memory than training did."""

    def train_folds(self) -> Iterator[int]:
        """Yield each fold's number, while the module holds the weights that the job gives without that fold's rows."""
