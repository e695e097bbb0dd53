"""Shows a model, a dataset, or a list of jobs, models or datasets, for people to read."""

import json
import math
from collections.abc import Collection, Sequence
from datetime import datetime

from onnxfit.cli.printing import Printer
from onnxfit.client.results import figure, leading_first
from onnxfit.schemas.companions import COMPANIONS
from onnxfit.schemas.descriptions import ColumnPreview, Phase, Preview, TensorInfo, WeightInfo
from onnxfit.schemas.resources import Dataset, Job, Model

_MOST_ROWS = 40
_MOST_NAMED = 8
_PIXEL_SCALINGS = {
    "record": "scaled as in its last training",
    "uint8": "taken as they are",
    "metadata": "scaled as Ultralytics does",
    "preprocessor_config": "scaled as its preprocessor_config.json says",
    "config": "scaled as its config.json says",
}


def describe_model(out: Printer, model: Model, every_weight: bool) -> None:
    trainable = [weight for weight in model.weights if weight.trainable]
    elements = sum(map(_element_count, trainable))
    facts = {
        "Model": f"{model.name}, {size_text(model.size_bytes)}",
        "Opsets": ", ".join(f"{domain} {version}" for domain, version in model.opsets.items()),
        "Trainable": f"yes, {elements:,} numbers in {counted(len(trainable), 'weight')}" if model.trainable else "no",
        "Pixels": model.pixel_scaling and _PIXEL_SCALINGS[model.pixel_scaling],
        "With": companions_text(model.companions),
        "Parent": model.parent_id and f"{model.parent_id}, by {model.job_id}",
    }
    out.facts((name, fact) for name, fact in facts.items() if fact)
    for title, tensors in {"input": model.inputs, "output": model.outputs}.items():
        out.line()
        out.table([title, "type", "shape"], map(_tensor_row, tensors))
    if shown := model.weights[: None if every_weight else _MOST_ROWS]:
        out.line()
        out.table(["weight", "type", "shape", "trains", "also called"], map(_weight_row, shown))
        if more := len(model.weights) - len(shown):
            out.line(f"and {more:,} more, which --all shows")
    if model.problems:
        out.line()
        out.table(["problem", ""], ([problem.code, problem.detail] for problem in model.problems))


def describe_dataset(out: Printer, dataset: Dataset, preview: Preview, every_column: bool) -> None:
    size = f"{counted(dataset.rows, 'row')}, {counted(len(dataset.columns), 'column')}"
    facts = [("Data", f"{dataset.name}: {size}")]
    if dataset.files:
        facts.append(("Files", some_of([f"{each.name} ({each.rows:,})" for each in dataset.files])))
    if dataset.parts:
        facts.append(("Parts", ", ".join(f"{name} ({rows:,})" for name, rows in dataset.parts.items())))
    for column, classes in dataset.classes.items():
        names = [f"{each.name} ({each.count:,})" for each in classes]
        title = "Classes" if len(dataset.classes) == 1 else f"Classes of {column}"
        facts.append((title, ", ".join(names) if every_column else some_of(names)))
    out.facts(facts)
    out.line()
    shown = preview.columns[: None if every_column else _MOST_ROWS]
    rows = (_column_row(column, preview) for column in shown)
    out.table(["column", "type", "missing", "values", "first row"], rows)
    if more := len(preview.columns) - len(shown):
        out.line(f"and {more:,} more, which --all shows")
    out.warn(dataset.warnings)


def companions_text(parts: Collection[str]) -> str:
    """Name the files that come with a model."""
    return ", ".join(companion.path for part, companion in COMPANIONS.items() if part in parts)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some_of(names: Sequence[object]) -> str:
    """Join names with commas, and cut a long list short."""
    most = len(names) if len(names) <= 2 * _MOST_NAMED else _MOST_NAMED
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(str, names[:most])) + more


def size_text(size: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size} bytes"


def _element_count(weight: WeightInfo) -> int:
    return math.prod(size for size in weight.shape or () if isinstance(size, int))


def _column_row(column: ColumnPreview, preview: Preview) -> list[str]:
    dtype = f"{column.dtype} {_shape_text(column.shape)}" if column.shape else column.dtype
    first_value = json.dumps(preview.rows[0][column.name], ensure_ascii=False)
    return [column.name, dtype, f"{column.missing:,}", _values_text(column), _cut(first_value, 30)]


def _tensor_row(tensor: TensorInfo) -> list[str]:
    return [tensor.name, tensor.dtype, _shape_text(tensor.shape)]


def _weight_row(weight: WeightInfo) -> list[str]:
    return [*_tensor_row(weight), "yes" if weight.trainable else f"no: {weight.reason}", some_of(weight.aliases)]


def _shape_text(shape: Sequence[int | str | None] | None) -> str:
    if shape is None:
        return "any"
    sizes = ["?" if size is None else str(size) for size in shape]
    return f"[{', '.join(sizes)}]"


def _values_text(column: ColumnPreview) -> str:
    if column.distinct:
        return _cut(some_of(column.distinct), 50)
    if column.min is None:
        return ""
    return " to ".join(str(end) if isinstance(end, int) else figure(end) for end in (column.min, column.max))


def _cut(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 3]}..."


def list_any(out: Printer, items: Sequence[Job | Model | Dataset]) -> None:
    """Print a table with a row for each item. The items must all be of one kind."""
    rows = [{"id": item.id, "created": _time_text(item.created_at), **_row(item)} for item in items]
    out.table(list(rows[0]), (list(row.values()) for row in rows))


def _row(item: Job | Model | Dataset) -> dict[str, str]:
    match item:
        case Job():
            return {"status": _status_text(item), "score": _score_text(item), "name": item.spec.name or ""}
        case Model():
            return {"kind": _model_kind(item), "size": size_text(item.size_bytes), "name": item.name}
        case Dataset():
            return {"rows": f"{item.rows:,}", "size": size_text(item.size_bytes), "name": item.name}


def _model_kind(model: Model) -> str:
    if model.parent_id:
        return "retrained"
    return "uploaded" if model.trainable else "untrainable"


def _status_text(job: Job) -> str:
    if job.status != "running":
        return job.status
    if job.progress.phase not in (None, Phase.TRAINING):
        return f"running: {job.progress.phase}"
    return f"running {job.progress.step * 100 // max(job.progress.steps, 1)}%"


def _score_text(job: Job) -> str:
    """Give a job's leading score, or else its loss."""
    if not (result := job.result):
        return "" if job.progress.loss is None else f"loss {figure(job.progress.loss)}"
    name, _ = leading_first(result.after)[0]
    return f"{name} " + " to ".join(figure(each[name]) for each in (result.before, result.after) if each)


def _time_text(time: datetime) -> str:
    return f"{time.astimezone():%Y-%m-%d %H:%M}"
