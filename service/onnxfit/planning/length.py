"""How many steps and epochs a job has, and how many rows a step."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from onnxfit.data.feeds import ColumnFeed
from onnxfit.graph.roles import Role
from onnxfit.graph.weights import Weight
from onnxfit.graph.weights.places import LOOKUPS
from onnxfit.planning.examples import Examples
from onnxfit.spec import JobSpec, Lbfgs, Validation
from onnxfit.targets.terms import LossTerm

USUAL_EPOCHS, FEWEST_EPOCHS = 10, 3
PASSES_IN_AN_EPOCH = 25  # of the solver, at most
_LONGEST_WARMUP = 100
_FEWEST_IMAGES, _MOST_IMAGES, _NUMBERS_IN_A_BATCH = 2, 8, 3 * 2**21
_STEPS_ON_IMAGES, _SECONDS_ON_IMAGES = 600, 600.0
_VALIDATIONS_ON_IMAGES = 10
_LARGE_RECOGNISER = 2**22
_LARGE_DECODER, _TEXTS_IN_A_STEP, _NUMBERS_KEPT = 2**24, 8, 2**29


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


def batches_for(spec: JobSpec, examples: Examples, weights: Iterable[Weight]) -> dict[str, int]:
    """Choose `batch_size` and `accumulation`, unless the spec gives a size.

    Images with boxes or masks, and a large decoder's or recogniser's texts, have many labels and need much memory.
    """
    if "batch_size" in spec.model_fields_set:
        return {}
    if examples.are_annotated:
        return {"batch_size": _images_in_a_batch(examples)}
    matrices = [weight for weight in weights if weight.role is Role.MATRIX]
    size = sum(math.prod(matrix.stored.shape) for matrix in matrices)
    if size >= _LARGE_RECOGNISER and any(term.spec.kind == "ctc" for term in examples.terms):
        return {"batch_size": max(_TEXTS_IN_A_STEP, spec.replicas)}
    texts = [term for term in examples.terms if term.spec.kind == "next_token"]
    if not texts or size < _LARGE_DECODER:
        return {}
    size = _texts_in_a_batch(texts[0], matrices, spec.replicas)
    if "accumulation" in spec.model_fields_set:
        return {"batch_size": size}
    return {"batch_size": size, "accumulation": max(1, _TEXTS_IN_A_STEP // size)}


def _texts_in_a_batch(term: LossTerm, matrices: list[Weight], replicas: int) -> int:
    """Halve a step's rows until a batch of the longest row would fit in the memory that is set aside for it.

    For each token, the backward pass keeps about the input and the result of every layer, and the scores thrice.
    """
    length, vocabulary = term.row_shape or (1, 1)
    layers = [matrix for matrix in matrices if not any(use.node.op_type in LOOKUPS for use in matrix.uses)]
    numbers_in_a_row = length * (3 * vocabulary + sum(sum(layer.stored.shape) for layer in layers))
    size = _TEXTS_IN_A_STEP
    while size > 1 and size * numbers_in_a_row > _NUMBERS_KEPT * replicas:
        size //= 2
    return max(size, replicas)


def _images_in_a_batch(examples: Examples) -> int:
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
