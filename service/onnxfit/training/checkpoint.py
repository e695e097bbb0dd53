"""A trainer's whole state, as one safetensors file. Random draws follow from the seed and the step."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from onnxfit.errors import Conflict, InvalidSpec, first_line, listed
from onnxfit.planning.plan import Plan
from onnxfit.runtime.kernels import matmul_backend
from onnxfit.spec import JobSpec, Validation
from onnxfit.training.divergence import GuardState
from onnxfit.training.early_stopping import EarlyStoppingState
from onnxfit.training.loop import Trainer
from onnxfit.training.meaning import check_meaning, meaning_of
from onnxfit.training.optim.schedules import PlateauState

FORMAT_VERSION = 1
_INHERITED = {"validation", "batch_norm", "epochs", "absent_classes", "keep_zeros", "head", "init"}
_SCORING = {"dataset_id", "losses", "sample_weight", "penalty", "preserve", "seed", "shuffle", "precision"}
_SCORING |= {"validation", "early_stopping", "keep_best", "back_off"}
# What a checkpoint that records no choices was trained with.
_UNRECORDED = {"validation": None, "absent_classes": "forget", "keep_zeros": False, "head": {"numbered": False}}


@dataclass(frozen=True)
class CheckpointHeader:
    """What an attempt needs to know of the one before it, ahead of having a trainer."""

    has_trained: bool
    is_finished: bool
    # These three change how sums are rounded.
    cached_trunk: bool
    threads: int
    matrix_libraries: dict[str, str]

    @classmethod
    def of(cls, path: Path) -> "CheckpointHeader":
        with opened(path) as (_, position):
            return cls(**position["outline"])

    def round_alike(self) -> None:
        torch.set_num_threads(self.threads)
        matmul_backend.adopt(self.matrix_libraries)


def origin_of(model: Path) -> str:
    """What tells the model that a checkpoint was trained from."""
    with model.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def save(trainer: Trainer, origin: str, path: Path) -> None:
    step, stopper = trainer.step, trainer.stopper
    outline = CheckpointHeader(
        has_trained=trainer.is_under_way,
        is_finished=trainer.is_finished,
        cached_trunk=trainer.plan.whole is not None,
        threads=torch.get_num_threads(),
        matrix_libraries=matmul_backend.choices(),
    )
    position = {
        "rates": {name: group.rate for group in step.groups for name in group.weights},
        "steps_done": trainer.steps_done,
        "steps_per_epoch": trainer.plan.length.steps_per_epoch,
        "rows_by_rank": trainer.rows_by_rank.tolist(),
        "updates": step.updates,
        "epoch_sums": trainer.tally.sums.tolist(),
        "plateaus": [asdict(group.scheduler.plateau) for group in step.groups],
        "early_stopping": asdict(stopper.standing) if stopper else None,
        "guard": asdict(trainer.guard.state) if trainer.guard else None,
        "unreviewed": None if trainer.unreviewed is None else trainer.unreviewed.tolist(),
        "course": _course(trainer),
        "outline": asdict(outline),
    }
    tensors = {name: tensor.detach().cpu() for name, tensor in (_learned(trainer) | _bookkeeping(trainer)).items()}
    tensors |= {name: each.clone() for name, each in tensors.items() if not each.ndim}  # step counts share memory
    write(trainer.plan, origin, position, tensors, path)


def write(plan: Plan, origin: str, position: dict[str, Any], tensors: dict[str, Tensor], path: Path) -> None:
    """With what every checkpoint says of its job."""
    job = {
        "version": FORMAT_VERSION,
        "origin": origin,
        "optimizers": _optimizers(plan),
        "meaning": meaning_of(plan),
        "choices": plan.spec.model_dump(mode="json", include=_INHERITED),
    }
    save_file(tensors, path, {"onnxfit": json.dumps(job | position)})


@torch.no_grad()
def restore(trainer: Trainer, path: Path) -> None:
    """Go on with the same job, exactly where it was."""
    with opened(path) as (file, position):
        for name, tensor in (_learned(trainer) | _bookkeeping(trainer)).items():
            tensor.copy_(file.get_tensor(name))
    trainer.rows_by_rank = np.array(position["rows_by_rank"])
    _go_to(trainer, position)


def _go_to(trainer: Trainer, position: dict[str, Any]) -> None:
    trainer.steps_done, trainer.is_under_way = position["steps_done"], True
    if rates := position.get("unreviewed"):
        trainer.unreviewed = np.array(rates)
    trainer.tally.sums = np.array(position["epoch_sums"])
    for group, plateau in zip(trainer.step.groups, position["plateaus"], strict=True):
        group.scheduler.plateau = PlateauState(**plateau)
    if trainer.stopper:
        trainer.stopper.standing = EarlyStoppingState(**position["early_stopping"])
    if trainer.guard:
        trainer.guard.state = GuardState(**position["guard"])
    _take_over(trainer, position)


def inherit(spec: JobSpec, path: Path) -> JobSpec:
    """The spec of a job that goes on from this checkpoint, with what it leaves open as that job chose it."""
    with opened(path) as (_, position):
        earlier = position.get("choices", _UNRECORDED)
    if None in position["rates"].values():  # it was stopped in its trials, so there is nothing to go on from
        return spec.model_copy(update={"resume_from": None, "init": earlier.get("init", spec.init)})
    filled = {field: earlier[field] for field in ("batch_norm", "keep_zeros") if field in earlier}
    filled = {field: choice for field, choice in filled.items() if getattr(spec, field) == "auto"}
    if "absent_classes" not in spec.model_fields_set:
        filled["absent_classes"] = earlier["absent_classes"]
    if spec.head and spec.head.numbered is None and earlier["head"]:
        filled["head"] = spec.head.model_copy(update={"numbered": earlier["head"]["numbered"]})
    if "optimizer" not in spec.model_fields_set and "solved" not in position:
        filled["optimizer"] = spec.optimizer  # whatever would suit the model now
    if spec.optimizer.learning_rate == "auto":
        filled["epochs"] = spec.epochs or earlier.get("epochs")
        split = earlier["validation"] and Validation(**earlier["validation"])
        if spec.validation == "auto" and not spec.early_stopping:
            filled["validation"] = split if split and not split.dataset_id else None
    return spec.model_copy(update=filled)


def can_cross_validate(plan: Plan, path: Path) -> bool:
    """Folds repeat a job from the uploaded weights, so they only speak for a checkpoint that this very job led to."""
    with opened(path) as (_, position):
        now, earlier = meaning_of(plan), position["meaning"]
    validation = position.get("choices", _UNRECORDED)["validation"]
    has_same_rows = (now["dataset"], now["rows"]) == (earlier["dataset"], earlier["rows"])
    return bool(validation and validation["folds"]) and has_same_rows and _has_same_rates(plan, position)


@torch.no_grad()
def resume(trainer: Trainer, origin: str, path: Path, was_cut_short: bool) -> None:
    """Go on from another job, with its weights and its optimizer's state. Raises `InvalidSpec` if they do not fit.

    A job that `was_cut_short`, by a failure or a cancel, may be this very job under another id. Then its best weights
    and its patience carry over too, even from after its last step.
    """
    plan, tensors = trainer.plan, _learned(trainer)
    with opened(path) as (file, position):
        check_origin(position, origin)
        check_meaning(plan, position["meaning"])
        ours, theirs, stored = _optimizers(plan), position["optimizers"], set(file.keys())
        differing = [name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name)]
        differing = differing or [
            name.partition("/")[2]
            for name, tensor in tensors.items()
            if not name.startswith("step/")
            and (name not in stored or file.get_slice(name).get_shape() != list(tensor.shape))
        ]
        if differing:
            raise InvalidSpec(
                "`resume_from` needs the same weights to train, each with the same kind of optimizer and of state. "
                f"That differs for {listed(dict.fromkeys(differing))}."
            )
        if any(name.startswith("weight/") and name not in tensors for name in stored):
            raise InvalidSpec("`resume_from` needs the same `batch_norm`, since that job changed the statistics.")
        is_same = was_cut_short and position.get("course") == _course(trainer) and _has_same_rates(plan, position)
        is_same = is_same and position["outline"]["has_trained"]  # else it may not have measured its start
        for name, tensor in (tensors | (_bookkeeping(trainer) if is_same else {})).items():
            tensor.copy_(file.get_tensor(name) if name in stored else position["updates"])
    if is_same:
        _go_to(trainer, position)
        return
    done, per_epoch = position["steps_done"], position["steps_per_epoch"]
    if per_epoch != plan.length.steps_per_epoch:  # other data or batches, so only whole epochs carry over
        done = done // per_epoch * plan.length.steps_per_epoch
    if done >= plan.length.steps:
        epochs = position["steps_done"] / per_epoch
        raise InvalidSpec(
            f"The job in `resume_from` has trained {epochs:g} epochs. `epochs` and `max_steps` are totals."
        )
    trainer.steps_done = done
    if trainer.guard and position.get("guard") and _has_same_rates(plan, position):
        trainer.guard.state.factor = position["guard"]["factor"]  # the full rate is known to go wrong
    _take_over(trainer, position)


def _course(trainer: Trainer) -> dict[str, Any]:
    """What two jobs must share for one's scores so far, and its place in its epochs, to hold for the other."""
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


def check_origin(position: dict[str, Any], origin: str) -> None:
    if position["origin"] != origin:
        raise InvalidSpec(
            "`resume_from` names a job on another model, or with another `head` or seed for it. Give that job's "
            "own; or, to start from its result with a fresh optimizer, leave `resume_from` out."
        )


def _has_same_rates(plan: Plan, position: dict[str, Any]) -> bool:
    earlier = position["rates"]
    return all(group.optimizer.learning_rate in ("auto", earlier.get(group.weights[0])) for group in plan.groups)


def _take_over(trainer: Trainer, position: dict[str, Any]) -> None:
    trainer.step.updates = position["updates"]
    for group in trainer.step.groups:
        group.rate = position["rates"][group.plan.weights[0]] if group.rate is None else group.rate


@contextmanager
def opened(path: Path) -> Iterator[tuple[Any, dict[str, Any]]]:
    try:
        with safe_open(path, "pt") as file:
            yield file, _position(file.metadata())
    except SafetensorError as error:
        raise _damaged(first_line(error)) from error


def _position(metadata: dict[str, str] | None) -> dict[str, Any]:
    """Every format keeps its version in this place, whatever else it changes."""
    try:
        position = json.loads((metadata or {})["onnxfit"])
        is_newer = position["version"] > FORMAT_VERSION
    except (KeyError, TypeError, ValueError) as error:
        raise _damaged("it does not say which format it has") from error
    if is_newer:
        raise Conflict(
            f"The checkpoint has format version {position['version']}, and this onnxfit reads up to {FORMAT_VERSION}. "
            "A newer onnxfit wrote it, so upgrade this one.",
            "newer_format",
        )
    return position


def _damaged(cause: str) -> Conflict:
    return Conflict(f"The checkpoint is damaged, and cannot be read: {cause}.", "bad_checkpoint")


def _optimizers(plan: Plan) -> dict[str, str]:
    return {name: group.optimizer.kind for group in plan.groups for name in group.weights}


def _learned(trainer: Trainer) -> dict[str, Tensor]:
    """What another job may go on from."""
    tensors = {f"weight/{name}": trainer.step.module.weights[name] for name in trainer.plan.changing}
    for group in trainer.step.groups:
        tensors |= {f"{slot}/{name}": each for name, slots in group.slots.items() for slot, each in slots.items()}
        tensors |= {f"step/{name}": count for name, count in group.step_counts.items()}
    return tensors


def _bookkeeping(trainer: Trainer) -> dict[str, Tensor]:
    scale, best = trainer.step.loss_scale, {f"best/{name}": each for name, each in trainer.best.copies.items()}
    return best if scale is None else best | {"loss_scale": scale}
