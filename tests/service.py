"""Real onnxfit processes, and a client that talks to them as a user's program would."""

import copy
import io
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx
import numpy as np
import onnx
import psutil

PROGRAM = Path(sys.executable).with_name("onnxfit")
ENDED = ("succeeded", "failed", "cancelled")


def eventually(condition, seconds=180):
    """The first true value of `condition()`. The deadline only keeps a broken test from hanging.

    It looks less often as the wait grows, since each look takes time from the processes that it waits for.
    """
    start = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - start
        assert waited < seconds, "gave up waiting"
        time.sleep(min(0.02 + waited / 20, 0.1))
    return value


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def environment(**settings):
    """The developer's own settings stay out, except for the cache of compiled code."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith("ONNXFIT_") or k == "ONNXFIT_CACHE_DIR"}
    return kept | {f"ONNXFIT_{name.upper()}": str(value) for name, value in settings.items()}


def as_bytes(content):
    """A ModelProto as an ONNX file, a dict of arrays as an .npz file."""
    if isinstance(content, onnx.ModelProto):
        return content.SerializeToString()
    if isinstance(content, dict):
        np.savez(buffer := io.BytesIO(), **content)
        return buffer.getvalue()
    return content.read_bytes() if isinstance(content, Path) else content


def expect(response, status):
    assert response.status_code == status, response.text
    return response


def refusal(response, status=422):
    """The problem document that `response` must be."""
    assert expect(response, status).headers["content-type"] == "application/problem+json"
    problem = response.json()
    assert problem.keys() == {"status", "title", "detail", "code"}
    assert problem["status"] == status
    return problem


class Program:
    """One `onnxfit` command in a process group of its own, with its data and its log under `folder`."""

    def __init__(self, folder, *arguments, within=(), **settings):
        self.within = within  # a command that executes it
        self.data_dir = folder / "data"
        self.log = folder / f"{arguments[0]}.log"
        self.arguments = [*arguments, "--data-dir", self.data_dir]
        self.settings = settings

    def __enter__(self):
        with self.log.open("ab") as log:
            self.process = psutil.Popen(
                [*self.within, PROGRAM, *self.arguments],
                env=environment(**self.settings),
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        return self

    def __exit__(self, *_):
        with suppress(psutil.Error, subprocess.TimeoutExpired):
            self.process.terminate()
            self.process.wait(30)
        self.kill()

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def stored_files(self):
        """Without the scratch folders, which a job that has ended may still be removing."""
        found = set()
        for folder, folders, names in os.walk(self.data_dir / "storage"):
            folders[:] = [name for name in folders if name != "scratch"]
            found.update(Path(folder, name) for name in names if name != "id")
        return found

    def tasks(self):
        """The processes of the running jobs, among the forkserver's children."""
        found = []
        for task in (task for helper in self.process.children() for task in helper.children()):
            with suppress(psutil.NoSuchProcess):
                if task.name() == "train" and not is_gone(task):
                    found.append(task)
        return found


class Service(Program):
    """`onnxfit serve` on a free loopback port. Keywords are settings, as in `lease_seconds=3`."""

    ready_path = "/readyz"

    def __init__(self, folder, **settings):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        super().__init__(folder, "serve", "--port", str(self.port), **settings)

    def __enter__(self):
        super().__enter__()
        self.http = httpx.Client(base_url=self.url, timeout=300, trust_env=False)
        try:
            eventually(self._is_ready)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.http.close()
        super().__exit__()

    def _is_ready(self):
        assert self.process.poll() is None, self.log.read_text()
        with suppress(httpx.TransportError):
            return self.http.get(self.ready_path).is_success

    def with_key(self, secret):
        """Another client of this service. Close its `http`."""
        client, headers = copy.copy(self), {"Authorization": f"Bearer {secret}"}
        client.http = httpx.Client(base_url=self.url, headers=headers, timeout=300, trust_env=False)
        return client

    def get(self, path, **params):
        return expect(self.http.get(path, params=params), 200).json()

    def upload_model(self, model, name="model.onnx"):
        return expect(self.http.post("/v1/models", files={"file": (name, as_bytes(model))}), 201).json()

    def upload_dataset(self, data, name="data.npz"):
        return expect(self.http.post("/v1/datasets", files={"file": (name, as_bytes(data))}), 201).json()

    def post_job(self, model, data, **spec):
        """The response, whatever it is. `model` and `data` are ids, or content to upload. Eager unless told."""
        ids = {
            "model_id": model if isinstance(model, str) else self.upload_model(model)["id"],
            "dataset_id": data if isinstance(data, str) else self.upload_dataset(data)["id"],
        }
        return self.http.post("/v1/jobs", json=ids | {"compile": "off"} | spec)

    def submit(self, model, data, **spec):
        return expect(self.post_job(model, data, **spec), 202).json()["id"]

    def wait(self, job_id, until=None):
        """The job once it has ended, or once `until(job)` holds, before which it must not end."""

        def look():
            job = self.get(f"/v1/jobs/{job_id}", wait=0 if until else 10)
            if until(job) if until else job["status"] in ENDED:
                return job
            assert job["status"] not in ENDED, job
            return None

        return eventually(look, seconds=600)

    def download(self, job_id):
        return onnx.load_from_string(expect(self.http.get(f"/v1/jobs/{job_id}/model"), 200).content)

    def train(self, model, data, **spec):
        """The job, which must succeed, and its retrained model."""
        job = self.wait(self.submit(model, data, **spec))
        assert job["status"] == "succeeded", job["error"]
        return job, self.download(job["id"])

    def curves(self, job_id, **params):
        return self.get(f"/v1/jobs/{job_id}/curves", **params)["curves"]
