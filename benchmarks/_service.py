"""A real `onnxfit serve` on loopback, and a tiny job for it: an MLP (10-10-10-1) on 100 rows."""

import io
import math
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise
from pathlib import Path

import httpx
import numpy as np
import onnx
import psutil
from onnx import helper, numpy_helper

from onnxfit.settings import Settings
from onnxfit.store import Store
from onnxfit.store.catalog import keys

SIZES, ROWS = (10, 10, 10, 1), 100
_IDLE_SECONDS, _IDLE_SHARE = 0.5, 0.05


def make_mlp(sizes, random):
    nodes, weights, last = [], [], "X"
    for layer, shape in enumerate(pairwise(sizes)):
        if layer:
            nodes.append(helper.make_node("Relu", [last], [last := f"hidden{layer}"]))
        nodes.append(helper.make_node("Gemm", [last, f"W{layer}", f"b{layer}"], [last := f"sum{layer}"]))
        weights.append(
            numpy_helper.from_array(random.normal(0, shape[0] ** -0.5, shape).astype(np.float32), f"W{layer}")
        )
        weights.append(numpy_helper.from_array(np.zeros(shape[1], np.float32), f"b{layer}"))
    widths = {"X": sizes[0], last: sizes[-1]}
    ends = [[helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["N", widths[name]])] for name in widths]
    graph = helper.make_graph(nodes, "mlp", *ends, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def make_files(seed, sizes=SIZES, rows=ROWS):
    model = make_mlp(sizes, random := np.random.default_rng(seed))
    x = random.normal(size=(rows, sizes[0])).astype(np.float32)
    np.savez(data := io.BytesIO(), X=x, target=x @ random.random((sizes[0], sizes[-1]), np.float32))
    return ("model.onnx", model.SerializeToString()), ("data.npz", data.getvalue())


@dataclass
class Service:
    http: httpx.Client
    port: int
    process: psutil.Process
    data_dir: Path

    def wait_until_idle(self):
        """Wait until the service has done what it does ahead of a request, and uses next to no processor time."""
        before, now = -math.inf, self._processor_seconds()
        while abs(now - before) > _IDLE_SHARE * _IDLE_SECONDS:
            time.sleep(_IDLE_SECONDS)
            before, now = now, self._processor_seconds()

    def _processor_seconds(self):
        seconds = 0.0
        for process in (self.process, *self.process.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                seconds += sum(process.cpu_times()[:2])
        return seconds

    def new_key(self, project):
        """As headers."""
        with Store(Settings(data_dir=self.data_dir, database_url=None, storage_url=None)) as store:
            with store.database.write() as tx:
                _, secret = keys.create(tx, project)
            return {"Authorization": f"Bearer {secret}"}

    def tiny_spec(self, headers=None, files=None):
        """Uploads the files that it names."""
        spec = {"epochs": 1, "optimizer": {"kind": "sgd", "learning_rate": 0.01}, "compile": "off"}
        for kind, file in zip(("model", "dataset"), files or make_files(0), strict=True):
            uploaded = self.http.post(f"/{kind}s", files={"file": file}, headers=headers).raise_for_status()
            spec[f"{kind}_id"] = uploaded.json()["id"]
        return spec

    def submit(self, spec, headers=None):
        return self.http.post("/jobs", json=spec, headers=headers).raise_for_status().json()["id"]

    def job(self, id, headers=None, wait=0):
        return self.http.get(f"/jobs/{id}", params={"wait": wait}, headers=headers).raise_for_status().json()

    def succeeded(self, id, headers=None):
        while (job := self.job(id, headers, wait=60))["status"] in ("queued", "running"):
            pass
        assert job["status"] == "succeeded", job["error"]
        return job


def moment(job, name):
    return datetime.fromisoformat(job[f"{name}_at"]).timestamp()


@contextmanager
def serving(folder, separate_worker=False, workers=1, **settings):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    serve = ["serve", "--port", str(port), "--workers", "0" if separate_worker else str(workers)]
    variables = {name: value for name, value in os.environ.items() if not name.startswith("ONNXFIT_")}
    variables |= {f"ONNXFIT_{name.upper()}": str(value) for name, value in settings.items()}
    with ExitStack() as stack:
        log, processes = stack.enter_context((folder / "log").open("w")), []
        for arguments in [serve, *[["worker"]] * workers] if separate_worker else [serve]:
            command = [Path(sys.executable).with_name("onnxfit"), *arguments, "--data-dir", folder / "data"]
            processes.append(stack.enter_context(subprocess.Popen(command, env=variables, stdout=log, stderr=log)))
            stack.callback(processes[-1].terminate)
        http = stack.enter_context(httpx.Client(base_url=f"http://127.0.0.1:{port}/v1", timeout=300, trust_env=False))
        while not has_workers(http, workers):
            assert all(process.poll() is None for process in processes), (folder / "log").read_text()
            time.sleep(0.2)
        yield Service(http, port, psutil.Process(processes[0].pid), folder / "data")


def has_workers(http, count):
    with suppress(httpx.TransportError):
        return len(http.get("/workers").json()["items"]) >= count
