"""What was chosen for a job or an evaluation, and what came of it, for people to read."""

from collections.abc import Callable, Iterator
from contextlib import suppress

from onnxfit.cli.descriptions import counted, some_of
from onnxfit.cli.printing import Printer
from onnxfit.client import Client, JobFailed
from onnxfit.client.progress import progress_bar, state_of
from onnxfit.client.results import figure
from onnxfit.errors import NotFound
from onnxfit.schemas.descriptions import Breakdown
from onnxfit.schemas.resources import UNFINISHED, Evaluation, Job
from onnxfit.spec import Columns, Constant, EvaluationSpec, Lbfgs

_MOST_CLASSES_SHOWN = 30
_LOOK_SECONDS = 0.3
_MEASURED_ON = {
    "validation": "on the validation rows",
    "cross_validation": "cross-validated",
    "train": "on the training rows",
}


def follow_job(out: Printer, client: Client, job: Job, progress: bool) -> Job:
    """Report on it until it has ended. Raises `JobFailed` unless it has succeeded."""
    out.facts(_choices(job, client))
    job = _watch(out, client, job, progress, _is_choosing)
    out.facts(_pace(job))
    job = _watch(out, client, job, progress, lambda _: True)
    if job.status != "succeeded":
        raise JobFailed(job)
    return job


def _is_choosing(job: Job) -> bool:
    return job.spec.optimizer.learning_rate == "auto" and not job.progress.step


def _watch(out: Printer, client: Client, job: Job, progress: bool, goes_on: Callable[[Job], bool]) -> Job:
    """Show its progress and its warnings for as long as it `goes_on`, or until it ends."""
    out.warn(job.warnings)
    with progress_bar(progress) as bar:
        while job.status in UNFINISHED and goes_on(job):
            bar.show(state_of(job))
            known, job = job.warnings, client.job(job, wait=_LOOK_SECONDS)
            if job.warnings != known:
                bar.hide()
                out.warn(job.warnings)
    return job


def describe_job(out: Printer, client: Client, job: Job) -> None:
    status = f"{job.status}: {state_of(job)}" if job.status == "running" else job.status
    reason = job.error or job.waiting
    facts = {
        "Job": f"{job.id}, {job.spec.name}" if job.spec.name else job.id,
        "Status": f"{status}: {reason.detail}" if reason else status,
        "Device": job.device,
        "Model": job.spec.model_id + (f", retrained as {job.result.model_id}" if job.result else ""),
        "Data": job.spec.dataset_id,
    }
    out.facts([*((name, fact) for name, fact in facts.items() if fact), *_choices(job, client), *_pace(job)])
    out.warn(job.warnings)
    report_result(out, job)


def report_result(out: Printer, job: Job) -> None:
    if not (result := job.result):
        return
    before = result.before
    rows = [[name, *([figure(before[name])] if before else []), figure(value)] for name, value in result.after]
    out.line()
    out.table([_MEASURED_ON[result.measured_on], *(["before"] if before else []), "after"], rows, numbers_from=1)
    if old := result.preserved:
        out.line()
        rows = [[name, figure(old.before[name]), figure(value)] for name, value in old.after]
        out.table([f"on {counted(old.rows, 'old row')}", "before", "after"], rows, numbers_from=1)
    if result.kept_original:
        out.line("These are the uploaded weights, since nothing beat them.")
    elif result.best_epoch and result.best_epoch < job.progress.epochs:
        out.line(f"These are the weights of epoch {result.best_epoch}, which did best.")


def report_evaluation(out: Printer, evaluation: Evaluation) -> None:
    out.facts(_measures(evaluation.spec))
    out.warn(evaluation.warnings)
    out.line()
    scores = ([name, figure(value)] for name, value in evaluation.scores)
    out.table([f"on {counted(evaluation.rows, 'row')}", ""], scores, numbers_from=1)
    _report_classes(out, evaluation)


def after_cancel(job: Job) -> str:
    """What became of it, and how to go on."""
    if job.status == "succeeded":
        return f"The job had just succeeded. `onnxfit download {job.id} -o FILE` saves its model."
    if job.status == "failed":
        return f"The job had just failed. `onnxfit show {job.id}` says why."
    if job.status == "cancelled" and not job.progress.step:
        return f"Job {job.id} was cancelled before its first step."
    if job.status == "cancelled" and not job.checkpoint:
        return f"Job {job.id} was cancelled before its first checkpoint."
    state = "was cancelled" if job.status == "cancelled" else "is stopping"
    return f"The job {state}. To go on from its checkpoint, train with --resume-from {job.id}"


def _report_classes(out: Printer, breakdown: Breakdown) -> None:
    if breakdown.per_class and len(breakdown.per_class) <= _MOST_CLASSES_SHOWN:
        rows = (
            [str(each.name), f"{each.rows:,}", *map(figure, (each.precision, each.recall, each.f1))]
            for each in breakdown.per_class
        )
        out.line()
        out.table(["class", "rows", "precision", "recall", "f1"], rows, numbers_from=1)


def _measures(spec: EvaluationSpec) -> Iterator[tuple[str, str]]:
    for place, (name, source) in enumerate(spec.inputs.items()):
        fed = f"is always {source.value}" if isinstance(source, Constant) else f"from {_columns(source)}"
        yield "" if place else "Inputs", f"{name} {fed}"
    for column, way in spec.preprocess.items():
        yield way.kind.capitalize(), f"from the column {column}"
    for place, loss in enumerate(spec.losses):
        against = f" against {_columns(target)}" if (target := loss.target or spec.target) else ""
        yield "" if place else "Loss", f"{loss.kind} of the output {loss.output}{against}"
        if classes := loss.classes or (spec.classes if len(spec.losses) == 1 else None):
            yield "Classes", some_of(classes)


def _choices(job: Job, client: Client) -> Iterator[tuple[str, str]]:
    spec, validation = job.spec, job.spec.split
    yield from _measures(spec)
    in_time = f", the latest by {validation.order_by or 'their order'}" if validation and validation.by_time else ""
    if validation and validation.fraction:
        refit = "; the model then has all rows" if validation.refit else ""
        yield "Validation", f"{validation.fraction * 100:g}% of the rows, held out{in_time}{refit}"
    elif validation and validation.folds:
        yield "Validation", f"{validation.folds} folds of the rows{in_time}; the model then has all of them"
    elif validation and (other := validation.dataset_id):
        with suppress(NotFound):
            other = f"{(dataset := client.dataset(other)).name}, {counted(dataset.rows, 'row')} ({other})"
        yield "Validation", other
    else:
        yield "Validation", "none"
    if spec.resume_from:
        yield "Resumes", f"{spec.resume_from}, from its checkpoint, whose epochs count too"


def _pace(job: Job) -> Iterator[tuple[str, str]]:
    """What trials may have to choose first."""
    spec = job.spec
    if isinstance(spec.optimizer, Lbfgs):
        pull = spec.optimizer.pull
        yield "Solver", f"lbfgs, with a pull of {pull if pull == 'auto' else f'{pull:g}'} towards the uploaded weights"
        return
    length = "auto" if spec.epochs is None else counted(job.progress.epochs, "epoch")
    yield "Length", f"{length}, in batches of {spec.batch_size:,}"
    rate = spec.optimizer.learning_rate
    schedule = f" and a {spec.schedule.kind} schedule" if spec.schedule and spec.schedule.kind != "constant" else ""
    yield "Learning rate", f"{rate if rate == 'auto' else f'{rate:g}'}, with {spec.optimizer.kind}{schedule}"


def _columns(columns: Columns) -> str:
    return columns if isinstance(columns, str) else some_of(columns)
