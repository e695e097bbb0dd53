"""One attempt at a job. `_retrain` has all its steps, from top to bottom."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

import torch

from onnxfit.errors import ReplicaLost, TrainingFailed, first_line
from onnxfit.graph.reference_runner import ReferenceRunFailed
from onnxfit.planning.plan import Plan
from onnxfit.planning.planner import make_plan
from onnxfit.runtime import collectives
from onnxfit.runtime.interpreter import NodeFailed
from onnxfit.runtime.kernels import native
from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.tape.player import KernelFailed
from onnxfit.schemas.descriptions import Phase
from onnxfit.schemas.job_protocol import Assignment, Channel, Report, Retrained
from onnxfit.schemas.tasks import Train
from onnxfit.system.liveness import Stopped, counting_rows
from onnxfit.tasks.train.context import Attempt, Fitter
from onnxfit.tasks.train.fit import GradientFitter
from onnxfit.tasks.train.reporting import PhaseReporter
from onnxfit.tasks.train.result import FollowerCheck, ResultCheck
from onnxfit.tasks.train.solve import SolverFitter
from onnxfit.training.checkpoint import CheckpointHeader
from onnxfit.training.cuda.memory import batch_does_not_fit, out_of_memory_as, weights_do_not_fit
from onnxfit.training.cuda.precision import require_precision
from onnxfit.training.objective.module import build_module
from onnxfit.training.objective.token_layers import token_layers
from onnxfit.training.resuming import as_it_was_trained
from onnxfit.training.team import Team
from onnxfit.training.torch_setup import (
    build_kernels_ahead,
    choose_device,
    fastest_kernels,
    make_repeatable,
    unused_gpu_warnings,
    useful_threads,
)


@Train.implementation
def train(task: Train, channel: Channel) -> Retrained | None:
    """Run one attempt at a job. Returns None if it was asked to stop, and on every replica but the first."""
    assignment = task.assignment
    with suppress(Stopped), _explaining_failures():
        device = _set_up_torch(assignment, channel)
        earlier = None
        if assignment.checkpoint:
            earlier = CheckpointHeader.of(assignment.checkpoint)
        phases = PhaseReporter(channel, assignment.report_seconds)
        attempt = Attempt(assignment, channel, task.scratch, Team.of(assignment.spec.replicas), earlier, phases)
        with fastest_kernels(attempt.code_cache, attempt.scratch), counting_rows(phases.show_rows):
            build_kernels_ahead(assignment.files[assignment.spec.model_id], device)
            return _retrain(attempt, device)
    return None


def _retrain(attempt: Attempt, device: torch.device) -> Retrained | None:
    # Plan the job, and turn its graph into a torch module.
    attempt.phases.begin(Phase.PLANNING)
    plan = _plan(attempt)
    attempt.phases.begin(Phase.LOADING)
    module = _build(plan, device)

    with out_of_memory_as(batch_does_not_fit(plan.spec.batch_size, plan.spec.accumulation, len(plan.train.rows))):
        _set_threads(plan, module, attempt)
        module.token_layers = token_layers(plan, module)

        # Check that the module computes what the file does in onnxruntime.
        check = ResultCheck(plan, module, attempt) if attempt.team.leads else FollowerCheck()
        check.check_upload()

        # Restore and train. Validation follows each epoch, and the best epoch's weights are kept.
        fitter = _choose_fitter(plan, module, attempt)
        with closing(fitter):
            fitter.choose_settings()
            fitter.restore()
            fitter.train()
        _warn_of_lost_kernels(attempt)

        # Score the file as it was uploaded. Write the weights into a copy of it, and check and score that too.
        check.score_upload()
        check.write_result()

        # A small job trains on all its rows, so its score comes from further runs that each hold some out.
        attempt.phases.begin(Phase.FOLDS)
        for fold in fitter.train_folds():
            check.score_fold(fold)

        # Return the new file if it is better on unseen rows, and else the uploaded weights.
        attempt.phases.begin(Phase.JUDGING)
        return check.verdict(fitter.best_epoch)


def _plan(attempt: Attempt) -> Plan:
    spec, files = attempt.assignment.spec, attempt.assignment.files
    plan = make_plan(spec, files, attempt.scratch)
    if (trained := as_it_was_trained(plan, attempt.assignment.checkpoint)) is None:
        return plan
    return make_plan(spec.model_copy(update={"train": trained}), files, attempt.scratch)


def _set_up_torch(assignment: Assignment, channel: Channel) -> torch.device:
    """Make torch's arithmetic repeatable, and return the device to train on."""
    make_repeatable()
    torch.set_num_threads(1)
    with out_of_memory_as(weights_do_not_fit()):  # other processes may have filled the device
        device = choose_device(assignment.spec.device, assignment.device)
    channel.send(Report(device=str(device), warnings=unused_gpu_warnings(assignment.spec, assignment.device, device)))
    require_precision(device, assignment.spec.precision)
    return device


def _build(plan: Plan, device: torch.device) -> OnnxModule:
    with out_of_memory_as(weights_do_not_fit()):
        return build_module(plan, device)


def _choose_fitter(plan: Plan, module: OnnxModule, attempt: Attempt) -> Fitter:
    """Return the L-BFGS solver if the job's optimizer is `lbfgs`, and the gradient loop otherwise."""
    if plan.is_solved:
        return SolverFitter(plan, module, attempt)
    return GradientFitter(plan, module, attempt)


def _set_threads(plan: Plan, module: OnnxModule, attempt: Attempt) -> None:
    """Choose the number of threads. It changes how sums are rounded, so a later attempt reuses the first one's."""
    torch.set_num_threads(useful_threads(plan, module, attempt.assignment.threads))
    if attempt.earlier:
        attempt.earlier.restore_rounding()


def _warn_of_lost_kernels(attempt: Attempt) -> None:
    """Warn if this attempt has gone on without layer kernels that the one before it had."""
    earlier = attempt.earlier
    if earlier and earlier.has_trained and not earlier.is_finished and native.missing() != earlier.missing_kernels:
        attempt.warn(
            "rounds_differently",
            "After an interruption the kernels for large layers could not be built, so the job went on without them. "
            "Its numbers may differ from an undisturbed run's by rounding.",
        )


@contextmanager
def _explaining_failures() -> Iterator[None]:
    """Turn what goes wrong inside the model, or between replicas, into an error that tells the user its cause."""
    try:
        yield
    except Stopped:
        raise
    except Exception as error:
        if cause := collectives.lost_contact:
            raise ReplicaLost(f"A replica lost contact with the others: {first_line(cause)}") from error
        match error:
            case NodeFailed():
                detail = f"The model failed on this data, at {error}."
            case KernelFailed():
                detail = f"The model failed on this data: {error}."
            case ReferenceRunFailed():
                detail = f"The model failed on this data in onnxruntime: {error}"
            case _:
                raise
        raise TrainingFailed(detail, "model_fails") from error
