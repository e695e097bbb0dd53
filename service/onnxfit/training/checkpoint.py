"""Saves and restores a trainer's whole state, as one safetensors file.

The tensors are the weights and the optimizer's state. Everything else is JSON in the file's metadata. No random state
is saved, since random draws follow from the seed and the step.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from onnxfit.errors import Conflict, first_line
from onnxfit.planning.plan import Plan
from onnxfit.runtime.kernels import matmul_backend, native
from onnxfit.training.divergence import GuardState
from onnxfit.training.early_stopping import EarlyStoppingState
from onnxfit.training.loop import Trainer
from onnxfit.training.meaning import meaning_of
from onnxfit.training.optim.schedules import PlateauState

FORMAT_VERSION = 1
# The fields of the spec that a job with `resume_from` may inherit.
_INHERITED = {"validation", "batch_norm", "epochs", "absent_classes", "keep_zeros", "head", "init"}
# The fields of the spec that bear on a job's scores.
_SCORING = {"dataset_id", "losses", "sample_weight", "penalty", "preserve", "seed", "shuffle", "precision"}
_SCORING |= {"validation", "early_stopping", "keep_best", "back_off", "oversample"}


@dataclass(frozen=True)
class CheckpointHeader:
    """What an attempt needs to know about the one before it, before it has a trainer to restore."""

    has_trained: bool
    is_finished: bool
    # These change how sums are rounded.
    cached_trunk: bool
    threads: int
    matrix_libraries: dict[str, str]
    missing_kernels: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, path: Path) -> "CheckpointHeader":
        """Read the header of a checkpoint file."""
        with opened(path) as (_, metadata):
            return cls(**metadata["outline"])

    def restore_rounding(self) -> None:
        """Use the threads, libraries and kernels that the earlier attempt did, so that sums round the same way."""
        torch.set_num_threads(self.threads)
        matmul_backend.adopt(self.matrix_libraries)
        native.do_without(self.missing_kernels)


def save(trainer: Trainer, origin: str, path: Path) -> None:
    """Write the trainer's state to `path`. `origin` is the uploaded model's hash."""
    step, stopper = trainer.step, trainer.stopper
    header = CheckpointHeader(
        has_trained=trainer.has_trained,
        is_finished=trainer.is_finished,
        cached_trunk=trainer.plan.whole is not None,
        threads=torch.get_num_threads(),
        matrix_libraries=matmul_backend.choices(),
        missing_kernels=native.missing(),
    )
    metadata = {
        "rates": {name: group.rate for group in step.groups for name in group.weights},
        "steps_done": trainer.steps_done,
        "steps_per_epoch": trainer.plan.length.steps_per_epoch,
        "rows_by_rank": trainer.rows_by_rank.tolist(),
        "updates": step.updates,
        "epoch_sums": trainer.epoch_means.sums.tolist(),
        "plateaus": [asdict(group.scheduler.plateau) for group in step.groups],
        "early_stopping": asdict(stopper.state) if stopper else None,
        "guard": asdict(trainer.guard.state) if trainer.guard else None,
        "unreviewed": None if trainer.pending_rates is None else trainer.pending_rates.tolist(),
        "course": course_of(trainer),
        "outline": asdict(header),
    }
    tensors = learned_tensors(trainer) | bookkeeping_tensors(trainer)
    tensors = {name: tensor.detach().cpu() for name, tensor in tensors.items()}
    # The step counts share memory, which safetensors refuses to save.
    tensors |= {name: tensor.clone() for name, tensor in tensors.items() if not tensor.ndim}
    write(trainer.plan, origin, metadata, tensors, path)


def write(plan: Plan, origin: str, metadata: dict[str, Any], tensors: dict[str, Tensor], path: Path) -> None:
    """Write a checkpoint file, adding the metadata that the trainer's and the solver's have in common."""
    job = {
        "version": FORMAT_VERSION,
        "origin": origin,
        "trains_quantised_layers": True,
        "optimizers": optimizer_kinds(plan),
        "meaning": meaning_of(plan),
        "choices": plan.spec.model_dump(mode="json", include=_INHERITED),
    }
    save_file(tensors, path, {"onnxfit": json.dumps(job | metadata)})


@torch.no_grad()
def restore(trainer: Trainer, path: Path) -> None:
    """Put the trainer back exactly where an earlier attempt at the same job was."""
    with opened(path) as (file, metadata):
        for name, tensor in (learned_tensors(trainer) | bookkeeping_tensors(trainer)).items():
            tensor.copy_(file.get_tensor(name))
    trainer.rows_by_rank = np.array(metadata["rows_by_rank"])
    restore_position(trainer, metadata)


def restore_position(trainer: Trainer, metadata: dict[str, Any]) -> None:
    """Restore all that is not a tensor: the step, the epoch's means, the schedulers, early stopping and the guard."""
    trainer.steps_done = metadata["steps_done"]
    trainer.has_trained = True
    if rates := metadata.get("unreviewed"):
        trainer.pending_rates = np.array(rates)
    trainer.epoch_means.sums = np.array(metadata["epoch_sums"])
    for group, plateau in zip(trainer.step.groups, metadata["plateaus"], strict=True):
        group.scheduler.plateau = PlateauState(**plateau)
    if trainer.stopper:
        trainer.stopper.state = EarlyStoppingState(**metadata["early_stopping"])
    if trainer.guard:
        trainer.guard.state = GuardState(**metadata["guard"])
    restore_rates(trainer, metadata)


def restore_rates(trainer: Trainer, metadata: dict[str, Any]) -> None:
    """Restore the count of updates, and the learning rates that this job leaves to `auto`."""
    trainer.step.updates = metadata["updates"]
    for group in trainer.step.groups:
        if group.rate is None:
            group.rate = metadata["rates"][group.plan.weights[0]]


@contextmanager
def opened(path: Path) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Open a checkpoint, and yield the file with its metadata. Raises `Conflict` if it is damaged or too new."""
    try:
        with safe_open(path, "pt") as file:
            yield file, _read_metadata(file.metadata())
    except SafetensorError as error:
        raise _damaged(first_line(error)) from error


def _read_metadata(entries: dict[str, str] | None) -> dict[str, Any]:
    """Parse the metadata and check its version. Every format must keep its version in this place."""
    try:
        metadata = json.loads((entries or {})["onnxfit"])
        is_newer = metadata["version"] > FORMAT_VERSION
    except (KeyError, TypeError, ValueError) as error:
        raise _damaged("it does not say which format it has") from error
    if is_newer:
        raise Conflict(
            f"The checkpoint has format version {metadata['version']}, and this onnxfit reads up to {FORMAT_VERSION}. "
            "A newer onnxfit wrote it, so upgrade this one.",
            "newer_format",
        )
    return metadata


def _damaged(cause: str) -> Conflict:
    return Conflict(f"The checkpoint is damaged, and cannot be read: {cause}.", "bad_checkpoint")


def learned_tensors(trainer: Trainer) -> dict[str, Tensor]:
    """Return the weights and the optimizer's state, by their names in the file. Another job may resume from these."""
    tensors = {f"weight/{name}": trainer.step.module.weights[name] for name in trainer.plan.changing}
    for group in trainer.step.groups:
        for name, slots in group.slots.items():
            tensors |= {f"{slot}/{name}": tensor for slot, tensor in slots.items()}
        tensors |= {f"step/{name}": count for name, count in group.step_counts.items()}
    return tensors


def bookkeeping_tensors(trainer: Trainer) -> dict[str, Tensor]:
    """Return the tensors that only the same job can continue with: the best weights, and the loss scale."""
    tensors = {f"best/{name}": tensor for name, tensor in trainer.best.copies.items()}
    if trainer.step.loss_scale is not None:
        tensors["loss_scale"] = trainer.step.loss_scale
    return tensors


def optimizer_kinds(plan: Plan) -> dict[str, str]:
    """Return the kind of optimizer of each trained weight."""
    return {name: group.optimizer.kind for group in plan.groups for name in group.weights}


def course_of(trainer: Trainer) -> dict[str, Any]:
    """Return the settings that two jobs must share for one to take over the other's scores and position."""
    plan = trainer.plan
    return {
        # Without the defaults, a field that a later release adds to the spec makes no difference.
        "spec": plan.spec.model_dump(mode="json", include=_SCORING, exclude_defaults=True),
        "steps": [plan.length.steps_per_epoch, plan.length.steps],
        "groups": [
            [part.model_dump(mode="json", exclude={"learning_rate"}) for part in (group.optimizer, group.schedule)]
            for group in plan.groups
        ],
        "curves": trainer.step.curves.width,
    }
