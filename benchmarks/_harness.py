"""Runs a job through onnxfit's own tasks, in this process: batching, curves and checkpoints included."""

import shutil
import time
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import mkdtemp

import numpy as np

from onnxfit.schemas.job_protocol import Assignment
from onnxfit.schemas.tasks import CheckSpec, InspectModel, ReadDataset, Train
from onnxfit.spec import JobSpec


@dataclass
class Run:
    """Takes the job's reports."""

    started: float
    compiled: bool = False
    epoch_losses: list[float] = field(default_factory=list)
    rows_per_second: list[float] = field(default_factory=list)  # as each report gave it
    spec: JobSpec | None = None
    result: object = None  # none if the job was stopped
    model: bytes | None = None  # of a job that was `checked`

    def send(self, report):
        self.spec = report.spec or self.spec
        if not report.progress:
            return
        if report.progress.samples_per_second and not report.checkpoint:
            self.rows_per_second.append(report.progress.samples_per_second)
        self.compiled = report.progress.compiled
        for curve in report.curves:
            if (curve.name, curve.per) == ("train/loss", "epoch"):
                self.epoch_losses.extend(map(float, curve.value))

    def stop_requested(self):
        return False


def run_job(model, data, folder, threads=1, device="cpu", listener=Run, checked=False, **spec):
    """`model` is a ModelProto or a path, and `data` a dict of arrays or a path. Compiled code is kept under `folder`.

    `listener` makes the `Run`, from the time of the start. A job that is `checked` goes through submission first,
    and its model is kept.
    """
    scratch = Path(mkdtemp(dir=folder))
    if not isinstance(model, Path):
        (scratch / "model.onnx").write_bytes(model.SerializeToString())
        model = scratch / "model.onnx"
    if not isinstance(data, Path):
        np.savez(scratch / "data.npz", **data)
        data = scratch / "data.npz"
    files = {
        "model": InspectModel(model, {path.name: path for path in model.parent.glob("*.data")}, scratch).run().path,
        "data": ReadDataset(data, data.name, scratch).run().path,
    }
    job = JobSpec.model_validate({"model_id": "model", "dataset_id": "data", **spec})
    if checked:
        job = CheckSpec(job, files, scratch).run().spec
    worker = "cuda:0" if device == "cuda" else device
    run = listener(time.perf_counter())
    retrained = Train(Assignment(job, files, None, worker, threads, 600, folder / "cache"), scratch).run(run)
    run.result = retrained and retrained.outcome
    run.model = retrained.model.path.read_bytes() if checked else None
    shutil.rmtree(scratch)
    return run
