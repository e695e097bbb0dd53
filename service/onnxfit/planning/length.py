"""How many steps and epochs a job has, and how many rows a step."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from onnxfit.data.feeds import ColumnFeed
from onnxfit.planning.examples import Examples
from onnxfit.spec import JobSpec, Lbfgs, Validation

USUAL_EPOCHS, FEWEST_EPOCHS = 10, 3
PASSES_IN_AN_EPOCH = 25  # of the solver, at most
_LONGEST_WARMUP = 100
_FEWEST_IMAGES, _MOST_IMAGES, _NUMBERS_IN_A_BATCH = 2, 8, 3 * 2**21
_STEPS_ON_IMAGES, _SECONDS_ON_IMAGES = 600, 600.0
_VALIDATIONS_ON_IMAGES = 10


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


def batch_size_for(spec: JobSpec, examples: Examples) -> int:
    """Choose a smaller batch than usual for images with boxes or masks, unless the spec gives one.

    Each such image has many labels, and needs much memory.
    """
    if "batch_size" in spec.model_fields_set or not examples.are_annotated:
        return spec.batch_size
    numbers = sum(math.prod(feed.row_shape) for feed in examples.binding.rows.values() if isinstance(feed, ColumnFeed))
    return min(max(_NUMBERS_IN_A_BATCH // numbers, _FEWEST_IMAGES), _MOST_IMAGES)


def epochs_on_annotated_images(spec: JobSpec, rows: int, step_seconds: Callable[[int], float]) -> int:
    """Choose the length of a job on boxes or masks, where trials would cost as much as the job.

    `step_seconds` estimates a step of so many rows.
    """
    length = Length.of(spec, rows)
    useful = max(USUAL_EPOCHS, -(-_STEPS_ON_IMAGES // length.steps_per_epoch))
    affordable = int(_SECONDS_ON_IMAGES / (step_seconds(length.rows_per_step) * length.steps_per_epoch))
    return max(FEWEST_EPOCHS, min(useful, affordable))


def with_few_validations(spec: JobSpec, validation: Validation) -> Validation:
    """Validate a long job on boxes or masks about ten times, unless its spec says how often or stops early."""
    is_given = spec.split and "every_epochs" in spec.split.model_fields_set
    if is_given or spec.early_stopping or not spec.epochs:
        return validation
    return validation.model_copy(update={"every_epochs": max(1, spec.epochs // _VALIDATIONS_ON_IMAGES)})
