"""How many steps and epochs a job has."""

from dataclasses import dataclass

from onnxfit.spec import JobSpec, Lbfgs

USUAL_EPOCHS = 10
PASSES_IN_AN_EPOCH = 25  # of the solver, at most
_LONGEST_WARMUP = 100


@dataclass(frozen=True)
class Length:
    """How long a job is. A step is one update, from `accumulation` batches, or one pass of the solver."""

    rows_per_step: int
    steps_per_epoch: int
    steps: int

    @classmethod
    def of(cls, spec: JobSpec, rows: int) -> "Length":
        """Count the steps of a job with `rows` in each epoch. Until the epochs are chosen, it has the usual number."""
        if isinstance(spec.optimizer, Lbfgs):
            return cls(rows, PASSES_IN_AN_EPOCH, PASSES_IN_AN_EPOCH * (spec.epochs or USUAL_EPOCHS))
        rows_per_step = min(spec.batch_size * spec.accumulation, rows)
        per_epoch = -(-rows // rows_per_step)
        return cls(rows_per_step, per_epoch, min((spec.epochs or USUAL_EPOCHS) * per_epoch, spec.max_steps or 2**62))

    @property
    def warmup_steps(self) -> int:
        """The steps of warm-up for a learning rate of `auto`."""
        return min(self.steps // 20, self.steps_per_epoch, _LONGEST_WARMUP)

    @property
    def epochs(self) -> int:
        return -(-self.steps // self.steps_per_epoch)
