"""What the examples share: a running service, and one job's way through its HTTP API."""

import io
import json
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
    return finish(client, submit(client, upload_model(client, model)["id"], upload_dataset(client, columns), **spec))


def upload_model(client: httpx.Client, model: bytes, tokenizer: bytes | None = None) -> dict[str, Any]:
    """Returns the service's description of it, with its id."""
    parts = {"file": ("model.onnx", model)} | ({"tokenizer": ("tokenizer.json", tokenizer)} if tokenizer else {})
    return _call(client, "POST", "/v1/models", files=parts).json()


def upload_dataset(client: httpx.Client, columns: Mapping[str, np.ndarray]) -> str:
    np.savez(dataset := io.BytesIO(), **columns)
    return _call(client, "POST", "/v1/datasets", files={"file": ("data.npz", dataset.getvalue())}).json()["id"]


def upload_dataset_file(client: httpx.Client, path: Path) -> dict[str, Any]:
    """Returns the service's description of it, with its id."""
    with path.open("rb") as file:
        return _call(client, "POST", "/v1/datasets", files={"file": (path.name, file)}).json()


def submit(client: httpx.Client, model_id: str, dataset_id: str, **spec: Any) -> str:
    return _call(client, "POST", "/v1/jobs", json={"model_id": model_id, "dataset_id": dataset_id, **spec}).json()["id"]


def finish(client: httpx.Client, job_id: str) -> tuple[dict[str, Any], bytes]:
    """Wait for a job, with a progress bar. Returns the finished job and the retrained file."""
    job = _watch(client, job_id)
    return job, retrained_file(client, job)


def retrained_file(client: httpx.Client, job: dict[str, Any]) -> bytes:
    """That of an ended job. If there is none, the error says why."""
    if job["status"] != "succeeded":
        raise ServiceError(job["error"]["detail"] if job["error"] else f"{job['id']} was {job['status']}.")
    return fetch(client, job, "model").content


def fetch(client: httpx.Client, job: dict[str, Any], path: str) -> httpx.Response:
    """Something of a job's, such as `curves` or `graphs/step.txt`."""
    return _call(client, "GET", f"/v1/jobs/{job['id']}/{path}")


def epoch_losses(client: httpx.Client, job: dict[str, Any]) -> list[float]:
    return fetch(client, job, "curves").json()["curves"]["train/loss"]["value"]


def events(client: httpx.Client, job_id: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """The name and the data of each of a job's server-sent events, up to `end`."""
    fields: dict[str, str] = {}
    with suppress(httpx.TransportError), client.stream("GET", f"/v1/jobs/{job_id}/events") as response:
        for line in response.iter_lines():
            if line:
                name, _, value = line.partition(": ")
                fields[name] = value
            elif "data" in fields:
                yield fields["event"], json.loads(fields.pop("data"))
                if fields["event"] == "end":
                    return
    raise ServiceError(f"The events of {job_id} broke off before it had ended.")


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
