import os
import signal
from contextlib import nullcontext

import numpy as np
import pytest

from onnxfit.processes import forkserver, rehearsed
from onnxfit.processes.child import Child, Limits, run_task
from onnxfit.schemas.job_protocol import Assignment
from onnxfit.schemas.tasks import CheckSpec, InspectModel, ReadDataset, Train
from onnxfit.settings import Settings
from onnxfit.spec import JobSpec
from tests import models
from tests.calls import Call
from tests.service import as_bytes, eventually

AMPLE = Limits(seconds=None, memory_bytes=2**40, setting_prefix="ONNXFIT_TASK", threads=2)
TASKS = (InspectModel, ReadDataset, CheckSpec, Train)


@pytest.fixture(scope="module")
def ready(tmp_path_factory):
    """The rehearsed children by their tasks, as they come and go."""
    settings = Settings(cache_dir=tmp_path_factory.getbasetemp() / "compiled")

    def scratch():
        return nullcontext(tmp_path_factory.mktemp("rehearsal"))

    with forkserver("onnxfit.tasks.preload") as server, rehearsed.rehearsing(server, TASKS, settings, scratch):
        yield rehearsed._pool._ready


def settled(ready):
    eventually(lambda: len(ready) == len(TASKS))
    return {task: process.handle for task, process in ready.items()}


def retrain(tmp_path, name):
    """Take a job through its four tasks, and return its model."""

    def scratch():
        folder = tmp_path / f"{name}-{len(list(tmp_path.iterdir()))}"
        folder.mkdir()
        return folder

    x = np.random.default_rng(0).standard_normal((100, 10), np.float32)
    (model := tmp_path / "model.onnx").write_bytes(as_bytes(models.mlp()))
    np.savez(data := tmp_path / "data.npz", X=x, target=x.sum(axis=1, keepdims=True))
    files = {
        "model": run_task(InspectModel(model, {}, scratch()), AMPLE).path,
        "data": run_task(ReadDataset(data, data.name, scratch()), AMPLE).path,
    }
    request = {"optimizer": {"learning_rate": 0.01}, "init": "normal", "epochs": 2}
    checked = run_task(CheckSpec(JobSpec(model_id="model", dataset_id="data", **request), files, scratch()), AMPLE)
    assignment = Assignment(checked.spec, files, None, "cpu", 2, 60, tmp_path.parent / "compiled")
    return run_task(Train(assignment, scratch()), AMPLE).model.path.read_bytes()


def test_rehearsed_children_take_a_job_and_give_the_bytes_of_fresh_ones(ready, tmp_path):
    before = settled(ready)

    with Child(Call(signal.pause), AMPLE):
        by_rehearsed = retrain(tmp_path, "rehearsed")
        eventually(lambda: not any(process.is_running() for process in before.values()))
        assert not ready  # none is replaced while a task runs
        assert retrain(tmp_path, "fresh") == by_rehearsed

    assert not set(settled(ready).values()) & set(before.values())


def test_other_task_gets_no_rehearsed_child(ready):
    before = settled(ready)

    assert run_task(Call(os.getpid), AMPLE) not in [process.pid for process in before.values()]


def test_rehearsed_child_that_has_died_is_passed_over(ready, tmp_path):
    process = settled(ready)[ReadDataset]
    process.kill()
    eventually(lambda: not process.is_running())
    (table := tmp_path / "table.csv").write_text("a,b\n1,2\n")

    assert run_task(ReadDataset(table, table.name, tmp_path), AMPLE).description.rows == 1
