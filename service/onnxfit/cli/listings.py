"""A row for each job, model or dataset."""

from collections.abc import Sequence
from datetime import datetime

from onnxfit.cli.descriptions import size_text
from onnxfit.cli.printing import Printer
from onnxfit.client.results import figure
from onnxfit.schemas.resources import Dataset, Job, Model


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
