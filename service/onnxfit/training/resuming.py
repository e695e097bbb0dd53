"""Continues from another job's checkpoint, for `resume_from`. `checkpoint.restore` continues the same job."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from onnxfit.errors import InvalidSpec, listed
from onnxfit.graph.quantised.rounding import has_quantised_parts
from onnxfit.planning.plan import Plan
from onnxfit.spec import JobSpec, Validation
from onnxfit.training import checkpoint
from onnxfit.training.loop import Trainer
from onnxfit.training.meaning import check_meaning, meaning_of

# What a checkpoint that records no choices was trained with.
_UNRECORDED = {"validation": None, "absent_classes": "forget", "keep_zeros": False, "head": {"numbered": False}}


def inherit(spec: JobSpec, path: Path) -> JobSpec:
    """Fill in what the spec leaves open with the choices of the job that wrote this checkpoint."""
    with checkpoint.opened(path) as (_, metadata):
        earlier = metadata.get("choices", _UNRECORDED)
    if None in metadata["rates"].values():  # it was stopped in its trials, so there is nothing to resume
        return spec.model_copy(update={"resume_from": None, "init": earlier.get("init", spec.init)})

    filled = {}
    for field in ("batch_norm", "keep_zeros"):
        if field in earlier and getattr(spec, field) == "auto":
            filled[field] = earlier[field]
    if "absent_classes" not in spec.model_fields_set:
        filled["absent_classes"] = earlier["absent_classes"]
    if spec.head and spec.head.numbered is None and earlier["head"]:
        filled["head"] = spec.head.model_copy(update={"numbered": earlier["head"]["numbered"]})
    if "optimizer" not in spec.model_fields_set and "solved" not in metadata:
        filled["optimizer"] = spec.optimizer  # marks the default as given, so that planning does not choose `lbfgs`
    if spec.optimizer.learning_rate == "auto":
        filled["epochs"] = spec.epochs or earlier.get("epochs")
        # The dataset's own validation part is found again by itself, if this job's dataset has one.
        if spec.validation == "auto" and not spec.early_stopping and not (earlier["validation"] or {}).get("part"):
            filled["validation"] = _inherited_validation(earlier["validation"])
    return spec.model_copy(update=filled)


def as_it_was_trained(plan: Plan, path: Path | None) -> list[str] | None:
    """Return the `train` that a checkpoint needs, if it is from a release in which no quantised layer trained.

    Its spec then picked only the float layers after them. Returns None for any other checkpoint.
    """
    if path is None or not has_quantised_parts(plan.program):
        return None
    with checkpoint.opened(path) as (_, metadata):
        if metadata.get("trains_quantised_layers"):
            return None
    return [name for name in metadata["optimizers"] if name in plan.model.program.stored]


def _inherited_validation(recorded: dict[str, Any] | None) -> Validation | None:
    """Return the earlier job's way of splitting its rows. A validation dataset is not inherited."""
    if not recorded:
        return None
    validation = Validation(**recorded)
    return None if validation.dataset_id else validation


def can_cross_validate(plan: Plan, path: Path) -> bool:
    """Whether folds can score a job that resumes from this checkpoint.

    Folds repeat the job from the uploaded weights, so the earlier job must have had folds, the same rows and the same
    rates.
    """
    with checkpoint.opened(path) as (_, metadata):
        now, earlier = meaning_of(plan), metadata["meaning"]
    validation = metadata.get("choices", _UNRECORDED)["validation"]
    has_same_rows = (now["dataset"], now["rows"]) == (earlier["dataset"], earlier["rows"])
    return bool(validation and validation["folds"]) and has_same_rows and _has_same_rates(plan, metadata)


@torch.no_grad()
def resume(trainer: Trainer, origin: str, path: Path, was_cut_short: bool) -> None:
    """Take over another job's weights and optimizer state. Raises `InvalidSpec` if they do not fit.

    A job that `was_cut_short`, by a failure or a cancel, may be this very job under another id. Then its best weights
    and its patience carry over too, even from after its last step.
    """
    plan = trainer.plan
    tensors = checkpoint.learned_tensors(trainer)
    with checkpoint.opened(path) as (file, metadata):
        check_origin(metadata, origin)
        check_meaning(plan, metadata["meaning"])
        _check_tensors(plan, tensors, file, metadata)
        is_same_job = was_cut_short and _is_same_job(trainer, metadata)
        if is_same_job:
            tensors |= checkpoint.bookkeeping_tensors(trainer)
        stored = set(file.keys())
        for name, tensor in tensors.items():
            if name in stored:
                tensor.copy_(file.get_tensor(name))
            else:  # only a step count may be missing
                tensor.copy_(metadata["updates"])

    if is_same_job:
        checkpoint.restore_position(trainer, metadata)
        return
    trainer.steps_done = _steps_carried_over(plan, metadata)
    if trainer.guard and metadata.get("guard") and _has_same_rates(plan, metadata):
        trainer.guard.state.factor = metadata["guard"]["factor"]  # the full rate is known to go wrong
    checkpoint.restore_rates(trainer, metadata)


def check_origin(metadata: dict[str, Any], origin: str) -> None:
    """Raise `InvalidSpec` unless the checkpoint was trained from the model with this hash."""
    if metadata["origin"] != origin:
        raise InvalidSpec(
            "`resume_from` names a job on another model, or with another `head` or seed for it. Give that job's "
            "own; or, to start from its result with a fresh optimizer, leave `resume_from` out."
        )


def _check_tensors(plan: Plan, tensors: dict[str, Tensor], file: Any, metadata: dict[str, Any]) -> None:
    """Raise `InvalidSpec` unless the checkpoint has the same weights and optimizer state as `tensors`."""
    ours, theirs = checkpoint.optimizer_kinds(plan), metadata["optimizers"]
    stored = set(file.keys())
    differing = [name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name)]
    if not differing:
        for name, tensor in tensors.items():
            if name.startswith("step/"):
                continue
            if name not in stored or file.get_slice(name).get_shape() != list(tensor.shape):
                differing.append(name.partition("/")[2])
    if differing:
        raise InvalidSpec(
            "`resume_from` needs the same weights to train, each with the same kind of optimizer and of state. "
            f"That differs for {listed(dict.fromkeys(differing))}."
        )
    if any(name.startswith("weight/") and name not in tensors for name in stored):
        raise InvalidSpec("`resume_from` needs the same `batch_norm`, since that job changed the statistics.")


def _is_same_job(trainer: Trainer, metadata: dict[str, Any]) -> bool:
    """Whether the checkpoint is one that this job could have written itself."""
    if metadata.get("course") != checkpoint.course_of(trainer) or not _has_same_rates(trainer.plan, metadata):
        return False
    return metadata["outline"]["has_trained"]  # before its first step, it may not have scored its baseline


def _steps_carried_over(plan: Plan, metadata: dict[str, Any]) -> int:
    """Return how many of this job's steps the earlier job counts for. Raises `InvalidSpec` if it leaves none."""
    done, per_epoch = metadata["steps_done"], metadata["steps_per_epoch"]
    if per_epoch != plan.length.steps_per_epoch:  # other data or batches, so only whole epochs carry over
        done = done // per_epoch * plan.length.steps_per_epoch
    if done >= plan.length.steps:
        epochs = metadata["steps_done"] / per_epoch
        raise InvalidSpec(
            f"The job in `resume_from` has trained {epochs:g} epochs. `epochs` and `max_steps` are totals."
        )
    return done


def _has_same_rates(plan: Plan, metadata: dict[str, Any]) -> bool:
    earlier = metadata["rates"]
    return all(group.optimizer.learning_rate in ("auto", earlier.get(group.weights[0])) for group in plan.groups)
