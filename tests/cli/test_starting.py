"""Machines on which the service cannot start."""

import socket
import subprocess
import sys

import pytest

from onnxfit.serving.listening import open_listeners
from onnxfit.settings import Settings
from tests import models
from tests.cli.test_commands import run
from tests.service import as_bytes, environment

# Libraries look at the platform as they are imported, so they come first.
AS_ON_WINDOWS = """
import os, signal, socket, sys
import asyncio, httpx, psutil, pydantic_settings, rich.console, ssl, typer
sys.platform = "win32"
sys.modules.update(dict.fromkeys(["fcntl", "resource", "termios", "pwd", "grp"]))
del os.killpg, os.getuid, os.mkfifo, signal.SIGHUP, signal.SIGKILL, signal.SIGUSR1, socket.AF_UNIX
"""
EACH_COMMAND = """
import shlex
from onnxfit.cli.commands import app
for command in sys.argv[1:]:
    print(app(shlex.split(command), standalone_mode=False), file=sys.stderr)
"""
REFUSAL = "The service does not run on Windows. Use WSL, or give the URL of one."


@pytest.fixture
def on_windows(tmp_path):
    (tmp_path / "model.onnx").write_bytes(as_bytes(models.mlp()))
    (tmp_path / "data.npz").write_bytes(as_bytes(models.regression()))

    def run_there(code, *arguments):
        command = [sys.executable, "-c", AS_ON_WINDOWS + code, *arguments]
        return subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True, timeout=300)

    return run_there


def test_commands_that_need_the_service_say_that_windows_has_none(on_windows):
    commands = ["serve", "worker", "backup b", "restore b", "keys create", "keys list", "keys revoke key_0"]
    commands += ["train model.onnx data.npz -o better.onnx", "inspect model.onnx", "preview data.npz"]

    assert on_windows(EACH_COMMAND, *commands).stderr == f"onnxfit: {REFUSAL}\n4\n" * len(commands)


def test_python_says_that_windows_has_no_service(on_windows):
    result = on_windows("import onnxfit; onnxfit.fit('model.onnx', 'data.npz')")

    assert result.stderr.endswith(f"Unavailable: {REFUSAL}\n")


def test_windows_trains_on_a_service_elsewhere(on_windows, service, tmp_path):
    result = on_windows(EACH_COMMAND, f"train model.onnx data.npz -o better.onnx --lr 0.01 --url {service.url}")

    assert (tmp_path / "better.onnx").exists(), result.stderr


def test_port_in_use_is_refused_before_anything_is_made(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        result = run(tmp_path, "serve", "--port", str(port))

    advice = "Stop what listens there, or give another --port."
    assert (result.returncode, result.stderr) == (2, f"onnxfit: Port {port} on 127.0.0.1 is in use. {advice}\n")
    assert list(tmp_path.iterdir()) == []


def test_malformed_host_is_refused(tmp_path):
    result = run(tmp_path, "serve", "--host", "a..b")

    assert result.returncode == 2
    assert result.stderr == "onnxfit: 'a..b' is no address of this machine. Give another --host.\n"


def test_connections_send_short_answers_at_once():
    (listener,) = open_listeners(Settings(host="127.0.0.1").model_copy(update={"port": 0}))

    with listener, socket.create_connection(listener.getsockname()), listener.accept()[0] as accepted:
        assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
