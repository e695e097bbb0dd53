"""Prints what was chosen for a job or an evaluation, and its results, for people to read."""

from collections.abc import Iterator

from onnxfit.cli.descriptions import counted, some_of
from onnxfit.cli.printing import Printer
from onnxfit.client.client import Client
from onnxfit.client.progress import follow_progress, state_of
from onnxfit.client.results import JobFailed, figure, leading_first
from onnxfit.errors import NotFound
from onnxfit.schemas.descriptions import Breakdown, Notice, Scores
from onnxfit.schemas.resources import Evaluation, Job
from onnxfit.spec import Columns, Constant, EvaluationSpec, JobSpec, Lbfgs, Window

_MOST_CLASSES_SHOWN = 30
_MEANS_OVER_CLASSES = ("map50", "map", "dice", "iou")  # in which a lost class hardly shows
_POLL_SECONDS = 0.3
_POOLINGS = {
    "mean": "the mean of a text's tokens",
    "first": "a text's first token",
    "last": "a text's last token",
    "max": "the maximum of a text's tokens",
}
_MEASURED_ON = {
    "validation": "on the validation rows",
    "cross_validation": "cross-validated",
    "train": "on the training rows",
}


def follow_job(out: Printer, client: Client, job: Job, progress: bool) -> Job:
    """Print a job's choices, progress and warnings until it ends. Raises `JobFailed` unless it succeeds."""

    def refresh(job: Job) -> Job:
        return client.job(job, wait=_POLL_SECONDS)

    def warn(_: Job, warnings: list[Notice]) -> None:
        out.warn(warnings)

    out.facts(_choices(job, client))
    out.warn(job.warnings)
    job = follow_progress(job, refresh, warn, show_bar=progress, until=_has_chosen_its_rate)
    out.facts(_rate_and_length(job))
    job = follow_progress(job, refresh, warn, show_bar=progress)
    if job.status != "succeeded":
        raise JobFailed(job)
    return job


def _has_chosen_its_rate(job: Job) -> bool:
    return job.spec.optimizer.learning_rate != "auto" or job.progress.step > 0


def describe_job(out: Printer, client: Client, job: Job) -> None:
    status: str = job.status
    if job.status == "running":
        status += f": {state_of(job)}"
    if reason := job.error or job.waiting:
        status += f": {reason.detail}"
    model = job.spec.model_id
    if job.result:
        model += f", retrained as {job.result.model_id}"
    facts = {
        "Job": f"{job.id}, {job.spec.name}" if job.spec.name else job.id,
        "Status": status,
        "Device": job.device,
        "Model": model,
        "Data": job.spec.dataset_id,
    }
    known = [(name, fact) for name, fact in facts.items() if fact]
    out.facts([*known, *_choices(job, client), *_rate_and_length(job)])
    out.warn(job.warnings)
    report_result(out, job)


def report_result(out: Printer, job: Job) -> None:
    if not (result := job.result):
        return
    out.line()
    compared = {"before": result.before, "after": result.after, "last value": result.last_value}
    _report_scores(out, _MEASURED_ON[result.measured_on], result.after, compared)
    if any(name in result.after for name in _MEANS_OVER_CLASSES):
        _report_classes(out, result)
    if old := result.preserved:
        out.line()
        _report_scores(out, f"on {counted(old.rows, 'old row')}", old.after, {"before": old.before, "after": old.after})
    for answer in result.answers or ():
        out.line()
        out.facts((title.capitalize(), " ".join(text.split())) for title, text in answer)
    if result.kept_original:
        out.line("These are the uploaded weights, since nothing beat them.")
    elif result.best_epoch and result.best_epoch < job.progress.epochs:
        out.line(f"These are the weights of epoch {result.best_epoch}, which did best.")


def report_evaluation(out: Printer, evaluation: Evaluation) -> None:
    out.facts(_measures(evaluation.spec))
    out.warn(evaluation.warnings)
    out.line()
    rows = counted(evaluation.rows, "window" if evaluation.spec.window else "row")
    compared = {"model" if evaluation.last_value else "": evaluation.scores, "last value": evaluation.last_value}
    _report_scores(out, f"on {rows}", evaluation.scores, compared)
    _report_classes(out, evaluation)


def after_cancel(job: Job) -> str:
    """Say what became of a job that was asked to stop, and how to resume it."""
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


def _report_scores(out: Printer, title: str, main: Scores, compared: dict[str, Scores | None]) -> None:
    """Print a row for each of the `main` scores, with a column for each of the `compared` that is known."""
    columns = {heading: scores for heading, scores in compared.items() if scores}
    rows = [[name, *(figure(scores[name]) for scores in columns.values())] for name, _ in leading_first(main)]
    out.table([title, *columns], rows, numbers_from=1)


def _report_classes(out: Printer, breakdown: Breakdown) -> None:
    classes = breakdown.per_class
    if not classes or len(classes) > _MOST_CLASSES_SHOWN:
        return
    known = {name for each in classes for name, value in each if value is not None}
    unit, names = "rows", ["precision", "recall", "f1"]
    if "map50" in known:
        unit, names = "objects", ["map50", "map"]
    elif "dice" in known:
        unit, names = "pixels", ["dice", "iou", "precision", "recall"]
    rows = ([str(each.name), f"{each.rows:,}", *(figure(getattr(each, name)) for name in names)] for each in classes)
    out.line()
    out.table(["class", unit, *names], rows, numbers_from=1)


def _measures(spec: EvaluationSpec) -> Iterator[tuple[str, str]]:
    """Yield a title and a text for each input and each loss. Only the first of a kind has its title."""
    if spec.part:
        yield "Part", spec.part if isinstance(spec.part, str) else some_of(spec.part)
    if spec.window:
        yield "Windows", _window_text(spec.window)
    if spec.state is not None:
        yield "State", _state_text(spec.state)
    given = {name: source for name, source in spec.inputs.items() if name not in (spec.state or ())}
    for index, (name, source) in enumerate(given.items()):
        title = "" if index else "Inputs"
        if isinstance(source, Constant):
            yield title, f"{name} is always {source.value}"
        else:
            is_future = spec.window and name in (spec.window.future or ())
            yield title, f"{name} from {_columns(source)}{', known ahead' if is_future else ''}"
    last_kind = None
    for column, settings in spec.preprocess.items():
        columns = settings.columns_read(column)
        title = "" if settings.kind == last_kind else settings.kind.capitalize()
        text = f"from the column{'s' * (len(columns) > 1)} {' and '.join(columns)}"
        if settings.kind == "audio":
            text += f", at {settings.rate:,} Hz"
            if settings.frame_length:
                text += f", in frames of {settings.frame_length:,} samples for each {settings.frame_step:,}"
        yield title, text
        last_kind = settings.kind
    job_classes = spec.classes if len(spec.losses) == 1 else None
    for index, loss in enumerate(spec.losses):
        text = f"{loss.kind} of the output {loss.output}"
        if target := loss.target or spec.target:
            text += f" against {_columns(target)}"
        if loss.pooling in _POOLINGS:
            text += f", with {_POOLINGS[loss.pooling]}"
        yield "" if index else "Loss", text
        if classes := loss.classes or job_classes:
            yield "Classes", some_of(classes)


def _state_text(state: dict[str, str]) -> str:
    if not state:
        return "none: each row is a sequence that runs alone"
    return f"carried along each row, {some_of([f'from {output} to {name}' for name, output in state.items()])}"


def _window_text(window: Window) -> str:
    text = f"{counted(window.length or 0, 'step')} to predict the next {window.horizon:,}, "
    text += f"by {_columns(window.order_by)}" if window.order_by else "in the rows' order"
    if window.series:
        text += f", for each {_columns(window.series)}"
    if window.newest_first:
        text += ", the newest first"
    return text


def _choices(job: Job, client: Client) -> Iterator[tuple[str, str]]:
    """Yield what was chosen when the job was submitted."""
    yield from _measures(job.spec)
    if lora := job.spec.lora:
        yield "LoRA", f"rank {lora.rank}, on {some_of(lora.match) if lora.match else 'every linear layer'}"
    yield "Validation", _validation_text(job.spec, client)
    if job.spec.resume_from:
        yield "Resumes", f"{job.spec.resume_from}, from its checkpoint, whose epochs count too"


def _validation_text(spec: JobSpec, client: Client) -> str:
    if not (validation := spec.split):
        return "none"
    which = f", the latest by {validation.order_by or 'their order'}" if validation.by_time else ""
    if validation.by_time and spec.window:
        which = ", the latest of each series" if spec.window.series else ", the latest"
    if validation.group_by:
        which = f", whole groups by {validation.group_by}{which}"
    if validation.fraction:
        refit = "; the model then has all rows" if validation.refit else ""
        return f"{validation.fraction * 100:g}% of the rows, held out{which}{refit}"
    if validation.folds:
        return f"{validation.folds} folds of the rows{which}; the model then has all of them"
    if not validation.dataset_id:
        return f"the dataset's {validation.part} part" if validation.part else "none"
    try:
        dataset = client.dataset(validation.dataset_id)
    except NotFound:
        return validation.dataset_id
    if validation.part in dataset.parts:
        rows = counted(dataset.parts[validation.part], "row")
        return f"the {validation.part} part of {dataset.name}, {rows} ({dataset.id})"
    return f"{dataset.name}, {counted(dataset.rows, 'row')} ({dataset.id})"


def _rate_and_length(job: Job) -> Iterator[tuple[str, str]]:
    """Yield the learning rate and the number of epochs, which trials may have to choose first."""
    spec = job.spec
    if isinstance(spec.optimizer, Lbfgs):
        yield "Solver", f"lbfgs, with a pull of {_number_or_auto(spec.optimizer.pull)} towards the uploaded weights"
        return
    length = "auto" if spec.epochs is None else counted(job.progress.epochs, "epoch")
    yield "Length", f"{length}, in batches of {spec.batch_size:,}"
    rate = f"{_number_or_auto(spec.optimizer.learning_rate)}, with {spec.optimizer.kind}"
    if spec.schedule and spec.schedule.kind != "constant":
        rate += f" and a {spec.schedule.kind} schedule"
    yield "Learning rate", rate


def _number_or_auto(value: float | str | None) -> str:
    return "auto" if value == "auto" else f"{value:g}"


def _columns(columns: Columns) -> str:
    return columns if isinstance(columns, str) else some_of(columns)
