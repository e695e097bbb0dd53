"""A solver's state between two epochs, in the same kind of file as a trainer's."""

from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor

from onnxfit.errors import InvalidSpec, listed
from onnxfit.planning.plan import Plan
from onnxfit.runtime.kernels import matmul_backend
from onnxfit.training import checkpoint
from onnxfit.training.checkpoint import CheckpointHeader
from onnxfit.training.meaning import check_meaning, meaning_of
from onnxfit.training.solving.solver import Solver, SolverState


def save(solver: Solver, plan: Plan, origin: str, path: Path) -> None:
    """`plan` is the solver's, with its pull chosen."""
    state = solver.state
    outline = CheckpointHeader(
        True, solver.is_finished, plan.whole is not None, torch.get_num_threads(), matmul_backend.choices()
    )
    position = {
        "solved": _settings(plan),
        "epochs_done": state.epochs,
        "steps_done": state.passes,
        "has_converged": state.has_converged,
        "rates": dict.fromkeys(plan.trained, plan.spec.optimizer.learning_rate),
        "outline": asdict(outline),
    }
    tensors = {"coordinates": state.coordinates}
    tensors |= {f"weight/{name}": each for name, each in solver.weights().items()}
    tensors |= {f"start/{name}": each for name, each in solver.start.items()}
    checkpoint.write(plan, origin, position, {name: each.contiguous() for name, each in tensors.items()}, path)


def restore(solver: Solver, path: Path) -> None:
    """Go on with the same job, exactly where it was."""
    with checkpoint.opened(path) as (file, position):
        progress = position["epochs_done"], position["steps_done"], position["has_converged"]
        solver.state = SolverState(file.get_tensor("coordinates"), *progress)


def starting_weights(plan: Plan, origin: str, path: Path) -> dict[str, Tensor]:
    """What a job that goes on from this checkpoint is drawn to, where that is not the upload.

    On other rows, it is the earlier job's result. On the same rows, it is where that job started, or the folds would
    be judged on rows that their start had seen. Raises `InvalidSpec` if the jobs do not fit.
    """
    with checkpoint.opened(path) as (file, position):
        checkpoint.check_origin(position, origin)
        if "solved" not in position:
            raise InvalidSpec("The job in `resume_from` took gradient steps, so `lbfgs` cannot go on from it.")
        if differing := position["optimizers"].keys() ^ plan.trained:
            raise InvalidSpec(
                f"`resume_from` needs the same weights to train. That differs for {listed(sorted(differing))}."
            )
        check_meaning(plan, position["meaning"])
        prefix = "start/" if position["meaning"]["dataset"] == meaning_of(plan)["dataset"] else "weight/"
        return {name.removeprefix(prefix): file.get_tensor(name) for name in file.keys() if name.startswith(prefix)}  # noqa: SIM118


def lies_on_the_way(plan: Plan, path: Path) -> bool:
    """Whether another job had this one's rows and settings, so that its epochs count."""
    with checkpoint.opened(path) as (_, position):
        return position["solved"] == _settings(plan) and position["meaning"] == meaning_of(plan)


def _settings(plan: Plan) -> dict[str, object]:
    """All that gives the coordinates their meaning, or decides where they end."""
    return plan.spec.model_dump(mode="json", exclude={"name", "epochs", "resume_from", "require", "metrics", "device"})
