"""The parts of `make test-gpu-offline` that need neither wheels nor a GPU."""

import importlib
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.service import eventually, is_gone

ROOT = Path(__file__).parents[3]


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts" / "offline_gpu")
    yield importlib.import_module
    for name in ("stages", "wheels"):
        sys.modules.pop(name, None)


@pytest.fixture
def collect(script, monkeypatch, tmp_path):
    """Collects from a pip that leaves files of the given sizes."""

    def collect(sizes):
        def download(_):
            folder.mkdir(exist_ok=True)
            for name, size in sizes.items():
                with (folder / name).open("wb") as file:
                    file.truncate(size)

        wheels, folder = script("wheels"), tmp_path / "wheels"
        monkeypatch.setattr(wheels, "WHEELS", folder)
        monkeypatch.setattr(wheels, "_run", download)
        wheels.collect("3.12")

    return collect


def test_a_wheel_that_the_machine_has_is_dropped_and_does_not_count_against_the_limit(collect, tmp_path):
    collect({"numpy-2.5.2-cp312.whl": 60 * 10**6, "onnx_ir-1.0-py3.whl": 1})

    assert [each.name for each in (tmp_path / "wheels").iterdir()] == ["onnx_ir-1.0-py3.whl"]


def test_wheels_of_over_50_mb_are_refused(collect):
    with pytest.raises(SystemExit, match="50 MB"):
        collect({"onnx-1.0-py3.whl": 51 * 10**6})


@pytest.mark.parametrize(("status", "passes"), [(0, True), (1, False)])
def test_a_stage_passes_or_fails_with_its_command(script, status, passes):
    assert script("stages").run_stage("job", ["sh", "-c", f"exit {status}"]) == passes


def test_a_stage_that_runs_out_of_time_is_ended_with_all_that_it_has_started(script, tmp_path, capsys):
    command = ["sh", "-c", f"sleep 600 & echo $! > '{tmp_path}/pid'; wait"]

    assert not script("stages").run_stage("tests", command, seconds=1)
    assert "tests ran out of time" in capsys.readouterr().out
    with suppress(psutil.NoSuchProcess):
        started = psutil.Process(int((tmp_path / "pid").read_text()))
        eventually(lambda: is_gone(started), seconds=30)
