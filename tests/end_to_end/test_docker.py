"""The Docker files, as far as they can be checked without an engine."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any

import pytest
import typer

from onnxfit.cli import app
from onnxfit.schemas.resources import Capacity
from onnxfit.settings import Settings
from onnxfit.store import Store
from onnxfit.store.jobs import workers
from onnxfit.system.cores import Cores
from tests.service import environment

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "docker" / "Dockerfile").read_text()
OUR_SERVICES = ["api", "worker", "gpu-worker"]
PASSWORDS = "POSTGRES_PASSWORD=for-rows\nSTORAGE_PASSWORD=for-files\n"

Services = dict[str, dict[str, Any]]


@pytest.fixture(scope="module")
def compose() -> list[str]:
    for command in (["docker", "compose"], ["docker-compose"]):
        # Compose 1, and a Docker client without the plugin, have no `config --format`.
        if shutil.which(command[0]) and "--format" in run(*command, "config", "--help").stdout:
            return command
    pytest.skip("Docker Compose 2 is not installed, so docker-compose.yml is not checked")


@pytest.fixture(scope="module")
def services(compose: list[str], tmp_path_factory: pytest.TempPathFactory) -> Services:
    return resolve(compose, tmp_path_factory.mktemp("compose"), "--profile", "gpu")


@pytest.fixture
def fake_api() -> Iterator[tuple[str, dict[str, Any]]]:
    """Its URL, and its answers by path for the test to fill in. Any other path gets 503."""
    answers: dict[str, Any] = {}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            path = self.path.partition("?")[0]
            self.send_response(200 if path in answers else 503)
            self.end_headers()
            self.wfile.write(json.dumps(answers.get(path)).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", answers
        server.shutdown()


def run(*command: str | Path, **options: Any) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, capture_output=True, text=True, timeout=60, **options)


def configure(compose: list[str], folder: Path, *options: str, env_file: str) -> subprocess.CompletedProcess[str]:
    """Resolve a copy of the file, away from the developer's own .env and variables."""
    shutil.copy(ROOT / "docker-compose.yml", folder)
    (folder / ".env").write_text(env_file)
    variables = {name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ}
    return run(*compose, *options, "config", "--format", "json", cwd=folder, env=variables)


def resolve(compose: list[str], folder: Path, *options: str, env_file: str = PASSWORDS) -> Services:
    resolved = configure(compose, folder, *options, env_file=env_file)
    assert resolved.returncode == 0, resolved.stderr
    return json.loads(resolved.stdout)["services"]


def mounts(service: dict[str, Any]) -> dict[str, str]:
    return {volume["target"]: volume["source"] for volume in service["volumes"]}


def check_health(*arguments: str, **settings: object) -> subprocess.CompletedProcess[str]:
    return run(sys.executable, ROOT / "docker" / "healthcheck.py", *arguments, env=environment(**settings))


def test_gpu_worker_starts_only_with_its_profile(compose: list[str], services: Services, tmp_path: Path) -> None:
    assert set(resolve(compose, tmp_path)) == {"postgres", "storage", "api", "worker"}
    gpu_worker = services["gpu-worker"]
    assert gpu_worker["build"]["target"] == "cuda"
    (devices,) = gpu_worker["deploy"]["resources"]["reservations"]["devices"]
    assert (devices["capabilities"], devices["count"], gpu_worker["command"]) == (["gpu"], -1, ["worker", "--per-gpu"])


@pytest.mark.parametrize("name", ["POSTGRES_PASSWORD", "STORAGE_PASSWORD"])
def test_no_password_has_a_default(compose: list[str], tmp_path: Path, name: str) -> None:
    refused = configure(compose, tmp_path, env_file=re.sub(f"{name}=.*", "", PASSWORDS))
    assert refused.returncode
    assert name in refused.stderr


def test_only_the_api_is_published_and_only_on_loopback(services: Services) -> None:
    published = [(name, port["host_ip"]) for name, service in services.items() for port in service.get("ports", [])]
    assert published == [("api", "127.0.0.1")]


def test_each_service_waits_for_a_healthy_predecessor(services: Services) -> None:
    assert all(service["healthcheck"]["test"] for service in services.values())
    assert services["api"]["depends_on"]["postgres"]["condition"] == "service_healthy"
    assert services["api"]["depends_on"]["storage"]["condition"] == "service_healthy"
    assert services["worker"]["depends_on"]["api"]["condition"] == "service_healthy"


@pytest.mark.parametrize("name", OUR_SERVICES)
def test_api_and_workers_share_the_database_and_the_files(services: Services, name: str) -> None:
    settings = services[name]["environment"]
    assert settings["ONNXFIT_DATABASE_URL"] == "postgresql+psycopg://onnxfit@postgres/onnxfit"
    _, bucket, _, port = services["storage"]["command"]
    assert settings["ONNXFIT_STORAGE_URL"] == f"s3://{bucket}"
    assert settings["AWS_ENDPOINT_URL"] == f"http://storage:{port}"
    assert services["storage"]["environment"].items() <= settings.items()
    assert mounts(services[name]) == {settings["ONNXFIT_DATA_DIR"]: f"{name.removeprefix('gpu-')}-scratch"}
    assert "container_name" not in services[name]  # which would forbid --scale


@pytest.mark.parametrize("name", OUR_SERVICES)
def test_containers_reap_children_and_leave_time_for_a_checkpoint(services: Services, name: str) -> None:
    assert services[name]["init"]
    minutes, seconds = re.fullmatch(r"(?:(\d+)m)?(\d+)s", services[name]["stop_grace_period"]).groups("0")
    assert 60 * int(minutes) + int(seconds) > Settings.model_fields["stop_seconds"].default


@pytest.mark.parametrize("name", OUR_SERVICES)
def test_commands_and_settings_are_ones_that_onnxfit_knows(services: Services, name: str) -> None:
    subcommand, *arguments = services[name]["command"]
    typer.main.get_command(app).commands[subcommand].make_context(subcommand, arguments)

    known = {f"ONNXFIT_{field.upper()}" for field in Settings.model_fields}
    assert {variable for variable in services[name]["environment"] if variable.startswith("ONNXFIT_")} <= known


def test_env_file_reaches_the_containers(compose: list[str], tmp_path: Path) -> None:
    env_file = "POSTGRES_PASSWORD=p@ss/word\nSTORAGE_PASSWORD=s\nONNXFIT_PORT=9000\nONNXFIT_THREADS=3\n"

    services = resolve(compose, tmp_path, env_file=env_file)

    assert services["postgres"]["environment"]["POSTGRES_PASSWORD"] == "p@ss/word"
    assert services["worker"]["environment"]["PGPASSWORD"] == "p@ss/word"
    assert services["worker"]["environment"]["ONNXFIT_THREADS"] == "3"
    assert [(port["published"], port["target"]) for port in services["api"]["ports"]] == [("9000", 8000)]


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_image_does_not_run_as_root(target: str) -> None:
    stage = DOCKERFILE.partition(f" AS {target}\n")[2].partition("\nFROM ")[0]
    assert re.findall(r"^USER (.+)", stage, re.MULTILINE) == ["10001"]


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_image_has_the_extras_that_a_service_needs(target: str) -> None:
    stage = DOCKERFILE.partition(f" AS {target}\n")[2].partition("\nFROM ")[0]
    (extras,) = re.findall(r"\.whl\)\[(.+)\]", stage)
    assert set(extras.split(",")) == {"postgres", "s3", "text"}


def test_build_context_holds_all_that_is_copied() -> None:
    allowed = re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    copied = " ".join(re.findall(r"^COPY (?:--\S+ )*(.+) \S+$", DOCKERFILE, re.MULTILINE)).split()
    assert sorted(copied) == sorted(allowed)
    assert all((ROOT / path).exists() for path in copied)


def test_api_is_healthy_once_it_is_ready(fake_api: tuple[str, dict[str, Any]]) -> None:
    url, answers = fake_api
    assert check_health("api", url).returncode == 1

    answers["/readyz"] = {"status": "ok"}
    assert check_health("api", url).returncode == 0


def test_worker_is_healthy_only_while_its_own_host_is_listed(tmp_path: Path) -> None:
    def beat(host: str) -> None:
        with store.database.write() as tx:
            workers.beat(
                tx, host, workers.Offer(host, "process", Capacity(devices=["cpu"]), Cores.of_this_process(), 1), 600
            )

    with Store(Settings(data_dir=tmp_path, database_url=None, storage_url=None)) as store:
        beat("another-container")
        assert "no live worker" in check_health("worker", data_dir=tmp_path).stderr

        beat(socket.gethostname())
        assert check_health("worker", data_dir=tmp_path).returncode == 0
