"""What the examples share: a running service, and one job's way through its HTTP API."""

import io
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
import numpy as np
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

REQUEST_SECONDS = 300
START_SECONDS = 90
STOP_SECONDS = 30


class ServiceError(Exception):
    """The service did not start, refused a request or failed a job. The message is its own explanation."""


@contextmanager
def service() -> Iterator[httpx.Client]:
    """A client for the service at ONNXFIT_URL, or else for one that runs on SQLite until the block ends."""
    if url := os.environ.get("ONNXFIT_URL"):
        with httpx.Client(base_url=url, timeout=REQUEST_SECONDS) as client:
            yield client
    else:
        with tempfile.TemporaryDirectory(prefix="onnxfit-") as folder, _local_service(Path(folder)) as client:
            yield client


def retrain(
    client: httpx.Client, model: bytes, columns: Mapping[str, np.ndarray], **spec: Any
) -> tuple[dict[str, Any], bytes]:
    """Train an ONNX file on named arrays, with a progress bar. Returns the finished job and the retrained file."""
    dataset = io.BytesIO()
    np.savez(dataset, **columns)
    model_id = _call(client, "POST", "/v1/models", files={"file": ("model.onnx", model)}).json()["id"]
    dataset_id = _call(client, "POST", "/v1/datasets", files={"file": ("data.npz", dataset.getvalue())}).json()["id"]
    job_id = _call(client, "POST", "/v1/jobs", json={"model_id": model_id, "dataset_id": dataset_id, **spec}).json()[
        "id"
    ]

    job = _watch(client, job_id)
    if job["status"] != "succeeded":
        raise ServiceError(job["error"]["detail"] if job["error"] else f"{job_id} was {job['status']}.")
    return job, _call(client, "GET", f"/v1/jobs/{job_id}/model").content


def _call(client: httpx.Client, method: str, path: str, **options: Any) -> httpx.Response:
    try:
        response = client.request(method, path, **options)
    except httpx.TransportError as error:
        raise ServiceError(f"No answer from {client.base_url}: {error}") from error
    if response.is_success:
        return response
    if response.headers.get("content-type", "").startswith("application/problem+json"):
        raise ServiceError(response.json()["detail"])
    raise ServiceError(f"{method} {response.url} answered {response.status_code} {response.reason_phrase}.")


def _watch(client: httpx.Client, job_id: str) -> dict[str, Any]:
    """Poll a job until it has ended."""
    columns = TextColumn("{task.description:9}"), BarColumn(), MofNCompleteColumn(), "steps", TimeElapsedColumn()
    with Progress(*columns, TextColumn("{task.fields[loss]}")) as bar:
        task = bar.add_task("queued", total=None, loss="")
        while True:
            job = _call(client, "GET", f"/v1/jobs/{job_id}").json()
            progress = job["progress"]
            bar.update(
                task,
                description=job["status"],
                completed=progress["step"],
                total=progress["steps"] or None,
                loss="" if progress["loss"] is None else f"loss {progress['loss']:.4g}",
            )
            if job["status"] not in ("queued", "running"):
                return job
            time.sleep(0.2)


@contextmanager
def _local_service(folder: Path) -> Iterator[httpx.Client]:
    port = _free_port()
    program = Path(sys.executable).with_name("onnxfit")
    command = [program, "serve", "--host", "127.0.0.1", "--port", str(port), "--data-dir", folder / "data"]
    # An example must not write to a real database or bucket that the shell happens to name.
    environment = {
        name: value for name, value in os.environ.items() if name not in ("ONNXFIT_DATABASE_URL", "ONNXFIT_STORAGE_URL")
    }
    log = folder / "serve.log"
    with log.open("wb") as output:
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=subprocess.STDOUT)
    try:
        # trust_env=False keeps loopback requests away from any HTTP_PROXY.
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=REQUEST_SECONDS, trust_env=False) as client:
            if not _becomes_ready(client, process):
                raise ServiceError(f"onnxfit serve did not start:\n{log.read_text()}")
            yield client
    finally:
        process.terminate()
        try:
            process.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _becomes_ready(client: httpx.Client, process: subprocess.Popen[bytes]) -> bool:
    deadline = time.monotonic() + START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if client.get("/readyz").is_success:
                return True
        time.sleep(0.1)
    return False
