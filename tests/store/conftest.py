from contextlib import contextmanager

import pytest

from onnxfit.schemas.descriptions import DatasetDescription, ModelDescription, Progress
from onnxfit.schemas.job_protocol import ModelFile, Report
from onnxfit.schemas.resources import JobPlan
from onnxfit.settings import Settings
from onnxfit.spec import JobSpec
from onnxfit.store import Store
from onnxfit.store.catalog import datasets, models
from onnxfit.store.db.queries import new_id
from onnxfit.store.jobs import queue, records


class Bench:
    """A store, with short ways to fill it."""

    def __init__(self, store, settings):
        self.store = store
        self.settings = settings

    def do(self, function, *arguments, **options):
        with self.store.database.write() as tx:
            return function(tx, *arguments, **options)

    @contextmanager
    def adding(self, data):
        with self.store.scratch.folder() as folder:
            (folder / "file").write_bytes(data)
            with self.store.files.adding(folder / "file") as content:
                yield content

    def stored(self):
        return sorted(file.read_bytes() for file in self.settings.storage_folder.glob("files/*/*"))

    def model(self, data=b"model"):
        description = ModelDescription(opsets={}, inputs=[], outputs=[], weights=[], trainable=True, problems=[])
        with self.adding(data) as content:
            return self.do(models.add, new_id("model"), "m.onnx", ModelFile(None, description, False), content).id

    def dataset(self, data=b"data"):
        description = DatasetDescription(rows=1, columns=[], warnings=[])
        with self.adding(data) as content:
            return self.do(datasets.add, new_id("data"), "d.npz", description, uploaded=content, converted=content).id

    def submit(self, model_id=None, dataset_id=None, **options):
        spec = JobSpec(model_id=model_id or self.model(), dataset_id=dataset_id or self.dataset(), **options)
        return self.do(records.submit, JobPlan(spec=spec, warnings=[], progress=Progress(epochs=10, steps=100))).id

    def job(self, id):
        return self.do(records.get, id)

    def claim(self, seconds=3600, devices=("auto", "cpu")):
        self.do(queue.recover_abandoned, retries=3)
        return self.do(queue.claim, "worker_a", "host-a", devices, seconds)

    def expire(self, lease):
        self.do(queue.renew, lease, seconds=-1)

    def checkpoint(self, lease, step, **news):
        report = Report(progress=Progress(epoch=1, epochs=10, step=step, steps=100), rows_trained=step * 32, **news)
        with self.adding(b"state at %d" % step) as content:
            self.do(queue.record, lease, report, content)


@pytest.fixture
def settings(database_url, tmp_path):
    return Settings(database_url=database_url, storage_url=str(tmp_path / "storage"))


@pytest.fixture
def bench(settings):
    with Store(settings) as store:
        yield Bench(store, settings)
