"""A solver's state between two epochs, in the same kind of file as a trainer's."""

from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor

from onnxfit.errors import InvalidSpec, listed
from onnxfit.planning.plan import Plan
from onnxfit.runtime.kernels import matmul_backend, native
from onnxfit.training import checkpoint, resuming
from onnxfit.training.checkpoint import CheckpointHeader
from onnxfit.training.meaning import check_meaning, meaning_of
from onnxfit.training.solving.solver import Solver, SolverState


def save(solver: Solver, plan: Plan, origin: str, path: Path) -> None:
    """Write the solver's state to `path`. `plan` is the solver's, with its `pull` chosen."""
    state = solver.state
    header = CheckpointHeader(
        has_trained=True,
        is_finished=solver.is_finished,
        cached_trunk=plan.whole is not None,
        threads=torch.get_num_threads(),
        matrix_libraries=matmul_backend.choices(),
        missing_kernels=native.missing(),
    )
    metadata = {
        "solved": _settings(plan),
        "epochs_done": state.epochs,
        "steps_done": state.passes,
        "has_converged": state.has_converged,
        "rates": dict.fromkeys(plan.trained, plan.spec.optimizer.learning_rate),
        "outline": asdict(header),
    }
    tensors = {"coordinates": state.coordinates}
    tensors |= {f"weight/{name}": each for name, each in solver.weights().items()}
    tensors |= {f"start/{name}": each for name, each in solver.start.items()}
    checkpoint.write(plan, origin, metadata, {name: each.contiguous() for name, each in tensors.items()}, path)


def restore(solver: Solver, path: Path) -> None:
    """Put the solver back exactly where it was in the same job."""
    with checkpoint.opened(path) as (file, metadata):
        progress = metadata["epochs_done"], metadata["steps_done"], metadata["has_converged"]
        solver.state = SolverState(file.get_tensor("coordinates"), *progress)


def starting_weights(plan: Plan, origin: str, path: Path) -> dict[str, Tensor]:
    """Return the weights to regularise towards after this checkpoint, or nothing if they are the uploaded ones.

    On other rows, they are the earlier job's result. On the same rows, they are where that job started, or the folds
    would be scored on rows that their start had seen. Raises `InvalidSpec` if the jobs do not fit.
    """
    with checkpoint.opened(path) as (file, metadata):
        resuming.check_origin(metadata, origin)
        if "solved" not in metadata:
            raise InvalidSpec("The job in `resume_from` took gradient steps, so `lbfgs` cannot go on from it.")
        if differing := metadata["optimizers"].keys() ^ plan.trained:
            raise InvalidSpec(
                f"`resume_from` needs the same weights to train. That differs for {listed(sorted(differing))}."
            )
        check_meaning(plan, metadata["meaning"])
        has_same_rows = metadata["meaning"]["dataset"] == meaning_of(plan)["dataset"]
        prefix = "start/" if has_same_rows else "weight/"
        return {name.removeprefix(prefix): file.get_tensor(name) for name in file.keys() if name.startswith(prefix)}  # noqa: SIM118


def is_same_job(plan: Plan, path: Path) -> bool:
    """Whether the job that wrote a checkpoint had this one's rows and settings, so that its epochs count."""
    with checkpoint.opened(path) as (_, metadata):
        return metadata["solved"] == _settings(plan) and metadata["meaning"] == meaning_of(plan)


def _settings(plan: Plan) -> dict[str, object]:
    """Return the settings that give the coordinates their meaning, or decide where they converge."""
    others = {"name", "epochs", "resume_from", "require", "metrics", "device"}
    # Without the defaults, a field that a later release adds to the spec makes no difference.
    return plan.spec.model_dump(mode="json", exclude=others, exclude_defaults=True)
