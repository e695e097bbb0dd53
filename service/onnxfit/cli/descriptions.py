"""A model and a dataset, for people to read."""

import json
import math
from collections.abc import Sequence

from onnxfit.cli.printing import Printer
from onnxfit.client.results import figure
from onnxfit.schemas.descriptions import ColumnPreview, Preview, TensorInfo, WeightInfo
from onnxfit.schemas.resources import Dataset, Model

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
