"""Shows a model, a dataset, or a list of jobs, models or datasets, for people to read."""

import json
import math
from collections.abc import Sequence
from datetime import datetime

from onnxfit.cli.printing import Printer
from onnxfit.client.results import figure
from onnxfit.schemas.descriptions import ColumnPreview, Preview, TensorInfo, WeightInfo
from onnxfit.schemas.resources import Dataset, Job, Model

_MOST_ROWS = 40
_MOST_NAMED = 8


def describe_model(out: Printer, model: Model, every_weight: bool) -> None:
    trainable = [each for each in model.weights if each.trainable]
    numbers = sum(math.prod(size for size in each.shape or () if isinstance(size, int)) for each in trainable)
    facts = {
        "Model": f"{model.name}, {size_text(model.size_bytes)}",
        "Opsets": ", ".join(f"{domain} {version}" for domain, version in model.opsets.items()),
        "Trainable": f"yes, {numbers:,} numbers in {counted(len(trainable), 'weight')}" if model.trainable else "no",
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
        out.table(["problem", ""], ([each.code, each.detail] for each in model.problems))


def describe_dataset(out: Printer, dataset: Dataset, preview: Preview, every_column: bool) -> None:
    size = f"{counted(dataset.rows, 'row')}, {counted(len(dataset.columns), 'column')}"
    facts = [("Data", f"{dataset.name}: {size}")]
    if dataset.files:
        facts.append(("Files", some_of([f"{each.name} ({each.rows:,})" for each in dataset.files])))
    out.facts(facts)
    out.line()
    shown = preview.columns[: None if every_column else _MOST_ROWS]
    rows = (
        [
            each.name,
            f"{each.dtype} {_shape_text(each.shape)}" if each.shape else each.dtype,
            f"{each.missing:,}",
            _values_text(each),
            _cut(json.dumps(preview.rows[0][each.name], ensure_ascii=False), 30),
        ]
        for each in shown
    )
    out.table(["column", "type", "missing", "values", "first row"], rows)
    if more := len(preview.columns) - len(shown):
        out.line(f"and {more:,} more, which --all shows")
    out.warn(dataset.warnings)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some_of(names: Sequence[object]) -> str:
    most = len(names) if len(names) <= 2 * _MOST_NAMED else _MOST_NAMED
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(str, names[:most])) + more


def size_text(size: int) -> str:
    unit, scale = next(each for each in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3), ("bytes", 0)) if size >= each[1])
    return f"{size / scale:.1f} {unit}" if scale else f"{size} {unit}"


def _tensor_row(tensor: TensorInfo) -> list[str]:
    return [tensor.name, tensor.dtype, _shape_text(tensor.shape)]


def _weight_row(weight: WeightInfo) -> list[str]:
    return [*_tensor_row(weight), "yes" if weight.trainable else f"no: {weight.reason}", some_of(weight.aliases)]


def _shape_text(shape: Sequence[int | str | None] | None) -> str:
    return "any" if shape is None else f"[{', '.join('?' if size is None else str(size) for size in shape)}]"


def _values_text(column: ColumnPreview) -> str:
    if column.distinct:
        return _cut(some_of(column.distinct), 50)
    ends = (str(end) if isinstance(end, int) else figure(end) for end in (column.min, column.max))
    return "" if column.min is None else " to ".join(ends)


def _cut(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 3]}..."


def list_any(out: Printer, items: Sequence[Job | Model | Dataset]) -> None:
    """They are all of one kind."""
    rows = [{"id": each.id, "created": _time_text(each.created_at), **_row(each)} for each in items]
    out.table(list(rows[0]), (list(row.values()) for row in rows))


def _row(item: Job | Model | Dataset) -> dict[str, str]:
    match item:
        case Job():
            return {"status": _status_text(item), "loss": _loss_text(item), "name": item.spec.name or ""}
        case Model():
            kind = "retrained" if item.parent_id else "uploaded" if item.trainable else "untrainable"
            return {"kind": kind, "size": size_text(item.size_bytes), "name": item.name}
        case Dataset():
            return {"rows": f"{item.rows:,}", "size": size_text(item.size_bytes), "name": item.name}


def _status_text(job: Job) -> str:
    progress = job.progress
    return f"running {progress.step * 100 // max(progress.steps, 1)}%" if job.status == "running" else job.status


def _loss_text(job: Job) -> str:
    if job.result:
        return " to ".join(figure(each.loss) for each in (job.result.before, job.result.after) if each)
    return "" if job.progress.loss is None else figure(job.progress.loss)


def _time_text(time: datetime) -> str:
    return f"{time.astimezone():%Y-%m-%d %H:%M}"
