"""A solver's state between two epochs, in the same kind of file as a trainer's."""

from dataclasses import asdict
from pathlib import Path

import torch

from onnxfit.errors import InvalidSpec
from onnxfit.planning.plan import Plan
from onnxfit.runtime import libraries
from onnxfit.training import checkpoint
from onnxfit.training.checkpoint import Outline
from onnxfit.training.meaning import meaning_of
from onnxfit.training.solving.solver import Solver, State


def save(solver: Solver, plan: Plan, origin: str, path: Path) -> None:
    """`plan` is the solver's, with its pull chosen."""
    state = solver.state
    outline = Outline(True, solver.is_finished, plan.whole is not None, torch.get_num_threads(), libraries.choices())
    position = {
        "solved": _settings(plan),
        "epochs_done": state.epochs,
        "steps_done": state.passes,
        "has_converged": state.has_converged,
        "rates": dict.fromkeys(plan.trained, plan.spec.optimizer.learning_rate),
        "outline": asdict(outline),
    }
    checkpoint.write(plan, origin, position, {"coordinates": state.coordinates.contiguous()}, path)


def restore(solver: Solver, path: Path) -> None:
    """Go on with the same job, exactly where it was."""
    with checkpoint.opened(path) as (file, position):
        progress = position["epochs_done"], position["steps_done"], position["has_converged"]
        solver.state = State(file.get_tensor("coordinates"), *progress)


def can_go_on(plan: Plan, origin: str, path: Path) -> bool:
    """Whether another job's checkpoint lies on this job's way. Raises `InvalidSpec` if that job was of another kind.

    The solution does not depend on where the solver starts, so a job with other rows or settings simply starts anew.
    """
    with checkpoint.opened(path) as (_, position):
        checkpoint.check_origin(position, origin)
        if "solved" not in position:
            raise InvalidSpec("The job in `resume_from` took gradient steps, so `lbfgs` cannot go on from it.")
        return position["solved"] == _settings(plan) and position["meaning"] == meaning_of(plan)


def _settings(plan: Plan) -> dict[str, object]:
    """All that gives the coordinates their meaning, or decides where they end."""
    return plan.spec.model_dump(mode="json", exclude={"name", "epochs", "resume_from", "require", "metrics", "device"})
