"""The Docker files, as far as they can be checked without an engine."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import pytest
import typer

from onnxfit.cli.commands import app
from onnxfit.schemas.resources import Capacity
from onnxfit.settings import Settings
from onnxfit.store import Store
from onnxfit.store.jobs import workers
from onnxfit.system.cores import Cores
from tests.service import Service, environment

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "docker" / "Dockerfile").read_text()
OUR_SERVICES = ["api", "worker", "gpu-worker"]
EXTRAS_LEFT_OUT = {"test", "slow", "bench", "ray"}  # those for development, and Ray, which needs a cluster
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


def reserves_a_gpu(service: dict[str, Any]) -> bool:
    devices = service.get("deploy", {}).get("resources", {}).get("reservations", {}).get("devices", [])
    return any("gpu" in device["capabilities"] for device in devices)


def stage(target: str) -> str:
    return DOCKERFILE.partition(f" AS {target}\n")[2].partition("\nFROM ")[0]


def check_health(*arguments: str, **settings: object) -> subprocess.CompletedProcess[str]:
    return run(sys.executable, ROOT / "docker" / "healthcheck.py", *arguments, env=environment(**settings))


def test_gpu_worker_starts_only_with_its_profile(compose: list[str], services: Services, tmp_path: Path) -> None:
    """Without the profile, the stack must start on a machine that has no GPU."""
    plain = resolve(compose, tmp_path)

    assert services.keys() - plain.keys() == {"gpu-worker"}
    assert [name for name, service in services.items() if reserves_a_gpu(service)] == ["gpu-worker"]


def test_each_image_is_a_stage_of_the_dockerfile_and_a_gpu_gets_the_one_with_cuda(services: Services) -> None:
    for service in services.values():
        if "build" in service:
            instructions = stage(service["build"]["target"])
            assert instructions
            assert ("NVIDIA_DRIVER_CAPABILITIES" in instructions) == reserves_a_gpu(service)


@pytest.mark.parametrize("name", ["POSTGRES_PASSWORD", "STORAGE_PASSWORD"])
def test_no_password_has_a_default(compose: list[str], tmp_path: Path, name: str) -> None:
    refused = configure(compose, tmp_path, env_file=re.sub(f"{name}=.*", "", PASSWORDS))
    assert refused.returncode
    assert name in refused.stderr


def test_only_the_api_is_published_and_only_on_loopback(services: Services) -> None:
    published = [(name, port["host_ip"]) for name, service in services.items() for port in service.get("ports", [])]
    assert published == [("api", "127.0.0.1")]


@pytest.mark.parametrize("name", OUR_SERVICES)
def test_a_service_starts_after_a_health_check_of_all_that_it_connects_to(services: Services, name: str) -> None:
    def awaited_by(waiting: str) -> set[str]:
        conditions = services[waiting].get("depends_on", {})
        healthy = {other for other, wait in conditions.items() if wait["condition"] == "service_healthy"}
        return healthy.union(*map(awaited_by, healthy))

    settings = services[name]["environment"]
    hosts = {urlsplit(settings[variable]).hostname for variable in ("ONNXFIT_DATABASE_URL", "AWS_ENDPOINT_URL")}

    assert hosts <= awaited_by(name)
    assert all(services[other]["healthcheck"]["test"] for other in {name, *awaited_by(name)})


@pytest.mark.parametrize("name", OUR_SERVICES)
def test_api_and_workers_share_the_database_and_the_files(services: Services, name: str) -> None:
    settings = services[name]["environment"]
    database, postgres = urlsplit(settings["ONNXFIT_DATABASE_URL"]), services["postgres"]["environment"]
    user = postgres["POSTGRES_USER"]
    assert (database.hostname, database.username) == ("postgres", user)
    assert database.path == f"/{postgres.get('POSTGRES_DB', user)}"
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
def test_image_runs_as_the_unprivileged_user_that_owns_its_volumes(target: str) -> None:
    (owner,) = re.findall(r"useradd --uid (\d+)", DOCKERFILE)

    assert re.findall(r"^USER (.+)", stage(target), re.MULTILINE)[-1:] == [owner] != ["0"]


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_image_installs_every_extra_that_a_service_can_use(target: str) -> None:
    """pip only warns of an extra that does not exist."""
    offered = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    (installed,) = re.findall(r"\.whl\)\[(.+)\]", stage(target))

    assert set(installed.split(",")) == offered.keys() - EXTRAS_LEFT_OUT


def test_build_context_holds_all_that_is_copied() -> None:
    allowed = re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    copied = " ".join(re.findall(r"^COPY (?:--\S+ )*(.+) \S+$", DOCKERFILE, re.MULTILINE)).split()
    assert sorted(copied) == sorted(allowed)
    assert all((ROOT / path).exists() for path in copied)


def test_api_is_healthy_only_while_it_is_ready(service: Service) -> None:
    assert check_health("api", service.url).returncode == 0
    assert "404" in check_health("api", f"{service.url}/elsewhere").stderr

    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        assert check_health("api", f"http://127.0.0.1:{not_listening.getsockname()[1]}").returncode == 1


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
