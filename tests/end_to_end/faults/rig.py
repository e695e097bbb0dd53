"""A job whose right ending is known, and a store to run it in without an API."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import numpy as np
import psutil

from onnxfit.settings import Settings
from onnxfit.spec import Adam
from onnxfit.store import Store
from onnxfit.store.catalog import datasets, inputs, models
from onnxfit.store.db import counters
from onnxfit.store.db.queries import new_id
from onnxfit.store.jobs import curves, logs, records
from onnxfit.worker import run_workers
from tests import models as samples
from tests.service import ENDED, eventually, is_gone

SPEC = {"epochs": 150, "batch_size": 10, "shuffle": True, "compile": "off"}  # a tape would outrun the faults
ENDLESS = {"epochs": 1_000_000, "optimizer": Adam(learning_rate=0.01)}  # the trials of so long a job are long too
SETTINGS = {"checkpoint_seconds": 0.05, "threads": 1, "device": "cpu"}


class Sample:
    """The job, and how it ends when it runs with no store and no worker."""

    def __init__(self, folder, **changes):
        from tests.jobs import Bench  # it imports torch

        self.model, self.data = samples.mlp(), samples.regression()
        self.bench = Bench(folder, folder / "cache")
        self.checked = self.bench.check(self.model, self.data, **SPEC | changes)
        calm = self.bench.train(self.model, self.data, **SPEC | changes)
        self.retrained, self.curves = calm.path.read_bytes(), {"epoch": calm.curves, "step": calm.step_curves}


class Rig:
    def __init__(self, sample, folder, database_url, storage_url=None):
        self.sample = sample
        places = {"data_dir": folder / "data", "database_url": database_url, "storage_url": storage_url}
        self.settings = Settings(**places, **SETTINGS)

    def __enter__(self):
        self.store = Store(self.settings)
        return self

    def __exit__(self, *_):
        self.store.__exit__()

    def ask(self, function, *arguments):
        with self.store.database.read() as tx:
            return function(tx, *arguments)

    def do(self, function, *arguments, **options):
        with self.store.database.write() as tx:
            return function(tx, *arguments, **options)

    def submit(self, **changes):
        sample, files = self.sample, self.store.files
        model, data = sample.bench.inspect(sample.model), sample.bench.read(sample.data)
        ids = {"model_id": new_id("model"), "dataset_id": new_id("data")}
        with self.store.scratch.folder() as folder:
            with files.adding(shutil.copy(model.path, folder / "model")) as content:
                self.do(models.add, ids["model_id"], "m.onnx", model, content)
            with files.adding(shutil.copy(data.path, folder / "data")) as content:
                self.do(datasets.add, ids["dataset_id"], "d", data.description, uploaded=content, converted=content)
        spec = sample.checked.spec.model_copy(update=ids | changes)
        return self.do(records.submit, sample.checked.model_copy(update={"spec": spec, "warnings": []})).id

    @contextmanager
    def worker(self, **settings):
        """In a thread, which spares the start of a program. Its jobs have real processes. Yields its `stop`."""
        with ThreadPoolExecutor(1) as pool:
            stop = threading.Event()
            running = pool.submit(run_workers, self.store, self.settings.model_copy(update=settings), 1, stop)
            try:
                yield stop
            finally:
                stop.set()
            running.result()

    def job(self, id):
        return self.ask(records.get, id)

    def log(self, id):
        return "\n".join(line.message for line in self.ask(logs.page, id, None, 1000).items)

    def path(self, id):
        return self.store.files.path(self.ask(inputs.file_of, id))

    def retries(self):
        return {label: count for (name, label), count in self.ask(counters.totals).items() if name == "job_retries"}

    def wait(self, id, until=None):
        def look():
            job = self.job(id)
            if until(job) if until else job.status in ENDED:
                return job
            assert job.status not in ENDED, self.log(id)
            return None

        return eventually(look)

    def wait_for_checkpoints(self, id, count=1):
        self.wait(id, lambda _: self.log(id).count("A checkpoint was saved") >= count)

    def assert_ends_as_if_undisturbed(self, id):
        job = self.wait(id)
        assert job.status == "succeeded", self.log(id)
        assert b"".join(self.store.files.blocks(self.ask(inputs.file_of, job.result.model_id))) == self.sample.retrained
        for per, calm in self.sample.curves.items():
            found = self.ask(curves.read, id, per)
            assert {name: np.concatenate(list(each))["value"].tolist() for name, each in found.items()} == calm
        return job


def own_job_processes():
    """Those of the workers in this process."""
    found = []
    for helper in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            found += [each for each in helper.children() if each.name() == "train" and not is_gone(each)]
    return found
