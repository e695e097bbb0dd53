"""One attempt at a job: check the module, train it, write the file, and judge that against the upload."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path

import torch

from onnxfit.errors import ReplicaLost, TrainingFailed, first_line
from onnxfit.graph.reference_runner import ReferenceRunFailed
from onnxfit.planning.plan import Plan
from onnxfit.planning.planner import make_plan
from onnxfit.runtime import collectives
from onnxfit.runtime.interpreter import NodeFailed
from onnxfit.runtime.kernels.code_cache import CodeCache
from onnxfit.runtime.module import OnnxModule
from onnxfit.schemas.job_protocol import Assignment, Channel, Report, Retrained
from onnxfit.schemas.tasks import Train
from onnxfit.system.liveness import Stopped, stoppable
from onnxfit.tasks.train.fit import fit
from onnxfit.tasks.train.reporting import RunReporter
from onnxfit.tasks.train.result import Referee
from onnxfit.tasks.train.solve import solve
from onnxfit.training.checkpoint import CheckpointHeader
from onnxfit.training.compiling.native import KernelFailed
from onnxfit.training.cuda.memory import batch_does_not_fit, out_of_memory_as, weights_do_not_fit
from onnxfit.training.cuda.precision import require_precision, training_in
from onnxfit.training.disk import require_room
from onnxfit.training.early_stopping import Snapshot
from onnxfit.training.objective.module import build_module
from onnxfit.training.team import Team
from onnxfit.training.torch_setup import (
    choose_device,
    fastest_kernels,
    gpus_passed_over,
    keeping_freed_memory,
    make_repeatable,
    solver_threads,
    useful_threads,
)
from onnxfit.training.trials.runs import RunSetup


@Train.implementation
def train(task: Train, channel: Channel) -> Retrained | None:
    """Train one attempt of a job. Returns None if it was asked to stop, and on every replica but the first."""
    try:
        return _blaming_the_model(task.assignment, channel, task.scratch)
    except Stopped:
        return None
    except Exception as error:
        if cause := collectives.lost_contact:
            raise ReplicaLost(f"A replica lost contact with the others: {first_line(cause)}") from error
        raise


def _blaming_the_model(assignment: Assignment, channel: Channel, scratch: Path) -> Retrained | None:
    try:
        with fastest_kernels(CodeCache(assignment.cache_dir, assignment.cache_bytes), scratch):
            return _retrain(assignment, channel, scratch)
    except NodeFailed as failure:
        raise TrainingFailed(f"The model failed on this data, at {failure}.", "model_fails") from failure
    except KernelFailed as failure:
        raise TrainingFailed(f"The model failed on this data: {failure}.", "model_fails") from failure
    except ReferenceRunFailed as failure:
        raise TrainingFailed(f"The model failed on this data in onnxruntime: {failure}", "model_fails") from failure


def _retrain(assignment: Assignment, channel: Channel, scratch: Path) -> Retrained | None:
    make_repeatable()
    torch.set_num_threads(1)
    with out_of_memory_as(weights_do_not_fit()):  # other processes may have filled the device
        device = choose_device(assignment.spec.device, assignment.device)
    channel.send(Report(device=str(device), warnings=gpus_passed_over(assignment.spec, assignment.device, device)))
    team = Team.of(assignment.spec.replicas)
    require_precision(device, assignment.spec.precision)
    plan = make_plan(assignment.spec, assignment.files, scratch)
    with out_of_memory_as(weights_do_not_fit()):
        module = build_module(plan, device)
    with out_of_memory_as(batch_does_not_fit(plan.spec.batch_size, plan.spec.accumulation, len(plan.train.rows))):
        return _train_and_check(plan, module, team, assignment, channel, scratch)


def _train_and_check(
    plan: Plan, module: OnnxModule, team: Team, assignment: Assignment, channel: Channel, scratch: Path
) -> Retrained | None:
    torch.set_num_threads(useful_threads(plan, module, assignment.threads))
    if earlier := CheckpointHeader.of(assignment.checkpoint) if assignment.checkpoint else None:
        earlier.round_alike()
    referee = None
    if team.leads:
        require_room(plan, scratch, _checkpoints_to_come(earlier))
        with suppress(Stopped), stoppable(channel.stop_requested):  # a job that is stopped still leaves a checkpoint
            referee = Referee(plan, module, channel, scratch)
    if plan.is_solved:
        if not referee:
            raise Stopped
        torch.set_num_threads(earlier.threads if earlier else solver_threads(plan, assignment.threads))
        solutions = _solutions(plan, module, assignment, earlier, channel, scratch)
        return _check_solutions(solutions, referee, channel)
    with _training_in(plan, module):
        trained = fit(plan, module, team, assignment, earlier, channel, scratch)
    if referee:
        with stoppable(channel.stop_requested):
            referee.write_result()
    with closing(RunReporter(channel, assignment.report_seconds)) as runs:
        for place in range(len(plan.folds)):
            with _training_in(plan, module):
                _train_fold(trained.setup, place, runs)
            if referee:
                with stoppable(channel.stop_requested):
                    referee.score_fold(place)
    return referee.verdict(trained.best_epoch) if referee else None


def _checkpoints_to_come(earlier: CheckpointHeader | None) -> int:
    """Of the two that a job may need room for at once."""
    if not earlier:
        return 2
    return 0 if earlier.is_finished else 1


def _solutions(
    plan: Plan,
    module: OnnxModule,
    assignment: Assignment,
    earlier: CheckpointHeader | None,
    channel: Channel,
    scratch: Path,
) -> list[Snapshot]:
    """The job's own weights, and then each fold's. The solver's features live only during this call."""
    with keeping_freed_memory():
        solver = solve(plan, module, assignment, earlier, channel, scratch)
        found = []
        for fold in (None, *range(len(plan.folds))):
            solver.load(fold)
            found.append(Snapshot({name: module.weights[name] for name in plan.changing}))
            found[-1].take()
        del solver  # before the allocator hands memory back
    return found


def _check_solutions(solutions: list[Snapshot], referee: Referee, channel: Channel) -> Retrained:
    own, *folds = solutions
    with stoppable(channel.stop_requested):
        own.restore()
        referee.write_result()
        for place, weights in enumerate(folds):
            weights.restore()
            referee.score_fold(place)
    return referee.verdict(best_epoch=None)


@contextmanager
def _training_in(plan: Plan, module: OnnxModule) -> Iterator[None]:
    with keeping_freed_memory(), training_in(module.options.device, plan.spec.precision):
        yield


def _train_fold(job: RunSetup, place: int, runs: RunReporter) -> None:
    """Leave the module with the weights that the job gives without this fold's held rows."""
    setup = job.on_rows(job.plan.fold(place)[0])
    with closing(setup.engine()) as engine:
        setup.run(engine, partial(runs.show, "fold", place + 1), bool(job.plan.spec.back_off))
