"""Runs the tasks in this process, as the service would in its children. Much quicker, and a failure shows its cause."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import onnx
import onnxruntime
import torch

from onnxfit.processes.child import Child, Limits, Returned
from onnxfit.schemas.job_protocol import Assignment
from onnxfit.schemas.tasks import CheckSpec, InspectModel, ReadDataset, Replicate, Train
from onnxfit.spec import JobSpec
from tests.service import as_bytes


@dataclass
class Job:
    """Takes a running job's reports, and holds what it left."""

    spec: JobSpec
    warnings: dict
    stop_at: int | None = None
    prepared: dict = field(default_factory=dict)
    curves: dict = field(default_factory=dict)
    step_curves: dict = field(default_factory=dict)
    progress: object = None
    checkpoint: Path | None = None
    ranks: list | None = None
    result: object = None
    path: Path | None = None

    def send(self, report):
        self.progress = report.progress or self.progress
        self.checkpoint = report.checkpoint or self.checkpoint
        self.spec = report.spec or self.spec
        self.ranks = report.ranks or self.ranks
        self.warnings |= {notice.code: notice.detail for notice in report.warnings}
        for points in report.curves:
            curves = self.curves if points.per == "epoch" else self.step_curves
            curves.setdefault(points.name, []).extend(points.value.tolist())

    def stop_requested(self):
        return self.stop_at is not None and self.progress is not None and self.progress.step >= self.stop_at

    @property
    def model(self):
        return onnx.load(self.path, format="protobuf")


class Bench:
    """A folder of uploads, and jobs on them."""

    def __init__(self, folder, cache_dir):
        self.folder, self.files = folder, {}
        self.cache_dir = Path(os.environ.get("ONNXFIT_CACHE_DIR") or cache_dir)
        self._cut_short = set()
        self.job = None  # the latest, even if it failed

    def scratch(self):
        return Path(mkdtemp(dir=self.folder))

    def inspect(self, model, external_data=None):
        """`model` is a ModelProto, bytes, or a path whose `.data` files lie beside it."""
        if isinstance(model, Path) and external_data is None:
            external_data = {path.name: path for path in model.parent.glob("*.data")}
        return InspectModel(self._file(model), external_data or {}, self.scratch()).run()

    def read(self, data):
        return ReadDataset(self._file(data), "data.npz", self.scratch()).run()

    def model_id(self, model):
        return self._keep("model", self.inspect(model).path)

    def dataset_id(self, data):
        return self._keep("data", self.read(data).path)

    def job_id(self, job):
        id = self._keep("job", job.checkpoint)
        if job.result is None:
            self._cut_short.add(id)
        return id

    def check(self, model, data, **spec):
        ids = {"model_id": self.model_id(model), "dataset_id": self.dataset_id(data)}
        spec = JobSpec.model_validate(ids | spec)
        return CheckSpec(spec, self.files, self.scratch(), spec.resume_from in self._cut_short).run()

    def train(self, model, data, stop_at=None, **spec):
        checked = self.check(model, data, **spec)
        warnings = {notice.code: notice.detail for notice in checked.warnings}
        return self.attempt(Job(checked.spec, warnings, stop_at, checked.prepared))

    def attempt(self, job):
        """Goes on from the job's checkpoint, if it has one."""
        self.job, threads = job, torch.get_num_threads()
        seconds = 600 if job.stop_at is None else 0  # a report after every few steps lets it stop in time
        assignment = Assignment(job.spec, self.files | job.prepared, job.checkpoint, "auto", 1, seconds, self.cache_dir)
        if job.stop_at is not None:
            assignment = replace(assignment, report_seconds=0)
        assignment = replace(assignment, resumes_cut_short=job.spec.resume_from in self._cut_short)
        try:
            if job.spec.replicas == 1:
                retrained = Train(assignment, self.scratch()).run(job)
            else:
                retrained = _replicated(assignment, job, self.scratch())
        finally:
            torch.set_num_threads(threads)
            torch.use_deterministic_algorithms(False)
        if retrained:
            job.result, job.path = retrained.outcome, retrained.model.path
        return job

    def _file(self, content):
        if isinstance(content, Path):
            return content
        path = self.scratch() / "upload"
        path.write_bytes(as_bytes(content))
        return path

    def _keep(self, prefix, path):
        self.files[key := f"{prefix}_{len(self.files)}"] = path
        return key


def _replicated(assignment, job, scratch):
    """In real processes, so the test needs the fixture `forking`."""
    task = Replicate(replace(assignment, device="cpu"), scratch)
    limits = Limits(600, 2**40, "ONNXFIT_JOB", 1)
    with Child(task, limits, hear=print) as child:
        while not isinstance(message := child.poll(), Returned):
            if message:
                job.send(message)
            if job.stop_requested():
                child.request_stop()
    return message.value


def predict(model, data, output=None):
    """One output of `model`, by onnxruntime alone."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.add_session_config_entry("session.x64quantprecision", "1")  # or int8 products overflow on some processors
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    feeds = {each.name: np.asarray(data[each.name]) for each in session.get_inputs()}
    feeds = {name: each.astype(object) if each.dtype.kind == "U" else each for name, each in feeds.items()}
    return session.run([output] if output else None, feeds)[0]


def without_numbers(model):
    """Everything that retraining must leave alone."""
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    kept = [entry for entry in copy.metadata_props if not entry.key.startswith("onnxfit.")]
    del copy.metadata_props[:]
    copy.metadata_props.extend(kept)
    pending = [copy]
    while pending:
        message = pending.pop()
        for described, held in message.ListFields():
            if described.name in ("raw_data", "float_data", "double_data", "int32_data", "floats"):
                message.ClearField(described.name)
            elif described.message_type:
                pending += held if described.is_repeated else [held]
    return copy
