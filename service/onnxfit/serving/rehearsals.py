"""Gets a lasting service ready for jobs ahead of time, so that its first is as quick as any."""

from collections.abc import Iterator
from contextlib import contextmanager

from onnxfit.processes.forkserver import Forkserver
from onnxfit.processes.rehearsed import TaskType, rehearsing
from onnxfit.schemas.tasks import CheckSpec, InspectModel, ReadDataset, Train
from onnxfit.serving.process import ServiceProcess
from onnxfit.store.rehearsal import rehearse_a_job


@contextmanager
def rehearsing_jobs(process: ServiceProcess, server: Forkserver, *, with_api: bool) -> Iterator[None]:
    """Rehearse a job's statements now, and within the block keep a rehearsed child for each of its tasks."""
    tasks: list[TaskType] = []
    if with_api:
        tasks += [InspectModel, ReadDataset, CheckSpec]
    if process.settings.workers or not with_api:
        tasks.append(Train)
    rehearse_a_job(process.store.database)
    with rehearsing(server, tasks, process.settings, process.store.scratch.folder):
        yield
