"""No process of ours reports to anyone. Those that could run in a network namespace that has no network."""

import shutil
import subprocess
import sys
import threading
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import pytest
from fastapi.testclient import TestClient

from onnxfit.api.app import create_app
from onnxfit.settings import Settings
from onnxfit.store import Store
from tests import models
from tests.service import environment

NO_NETWORK = ["unshare", "--map-root-user", "--net"]
ONNXFIT = Path(sys.executable).with_name("onnxfit")
TRAIN = [ONNXFIT, "train", "model.onnx", "data.npz", "-o", "better.onnx", "--set", "optimizer.learning_rate=0.01"]


@pytest.fixture
def offline(tmp_path):
    """Runs a command in an environment that asks for telemetry. Returns what onnxruntime has queued for sending."""
    if not shutil.which("unshare") or subprocess.run([*NO_NETWORK, "true"], capture_output=True).returncode:
        pytest.skip("Telemetry is not tested: that needs a network namespace")
    onnx.save(models.mlp(), tmp_path / "model.onnx")
    np.savez(tmp_path / "data.npz", **models.regression())
    variables = environment() | {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path), "ORT_DISABLE_TELEMETRY": "0"}

    def run(*command):
        done = subprocess.run([*NO_NETWORK, *command], cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return list(tmp_path.rglob("Microsoft"))

    return run


def test_a_job_queues_nothing_and_reaches_for_no_address(offline, tmp_path):
    calls = tmp_path / "calls"
    traced = ["strace", "--follow-forks", "--seccomp-bpf", "--trace=connect,sendto,sendmsg,sendmmsg", "-o", calls]
    if not shutil.which("strace"):
        traced = []

    assert offline(*traced, *TRAIN) == []
    if traced:
        assert "AF_UNIX" in calls.read_text()  # the client's calls to its private service
        assert [line for line in calls.read_text().splitlines() if "AF_INET" in line] == []


@pytest.mark.parametrize("module", ["onnxfit.graph.reference_runner", "onnxfit.launchers.ray.rank"])
def test_a_process_that_someone_else_starts_queues_nothing(offline, module):
    if ".ray." in module and not find_spec("ray"):
        pytest.skip("Ray is not tested: pip install '.[ray]'")

    assert offline(sys.executable, "-c", f"import {module}, onnxruntime") == []


def test_requests_are_not_handed_to_opentelemetry(tmp_path, monkeypatch):
    trace = pytest.importorskip("opentelemetry.trace")
    tracers = []

    class Exporting(trace.TracerProvider):
        def get_tracer(self, name, *_, **__):
            tracers.append(name)
            return trace.NoOpTracer()

    monkeypatch.setattr(trace, "get_tracer_provider", Exporting)
    settings = Settings(data_dir=tmp_path)
    with Store(settings) as store:
        client = TestClient(create_app(store, settings, threading.Event()), "http://localhost")
        assert client.get("/healthz").status_code == 200

    assert tracers == []
