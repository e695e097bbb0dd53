"""`make demo`, run as a user runs it and judged by onnxruntime."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

DEMO = Path(__file__).parents[2] / "examples" / "demo.py"


def run_demo(folder: Path, **settings: str) -> subprocess.CompletedProcess[str]:
    environment = os.environ | {"ONNXFIT_URL": "", "XDG_CACHE_HOME": str(folder / "cache")} | settings
    command = [sys.executable, DEMO, "--out", folder]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)


def mean_squared_error(model: Path, dataset: Path) -> float:
    table = np.loadtxt(dataset, np.float32, delimiter=",", skiprows=1)
    (predicted,) = onnxruntime.InferenceSession(model).run(None, {"X": table[:, :-1]})
    return float(np.mean((predicted.ravel() - table[:, -1]) ** 2))


def test_demo_repairs_the_drifted_model_and_says_by_how_much(tmp_path: Path) -> None:
    elsewhere = tmp_path / "not-for-the-demo.db"

    demo = run_demo(tmp_path, ONNXFIT_DATABASE_URL=f"sqlite:///{elsewhere}")

    assert demo.returncode == 0, demo.stderr
    before = mean_squared_error(tmp_path / "model.onnx", tmp_path / "data.csv")
    after = mean_squared_error(tmp_path / "retrained.onnx", tmp_path / "data.csv")
    assert after < before / 20
    # The demo reports on the held-out rows, and this test measures on all of them.
    printed = {name: float(loss) for name, loss in re.findall(r"(before|after) +([\d.]+)", demo.stdout)}
    assert printed == pytest.approx({"before": before, "after": after}, rel=0.3)
    assert str(tmp_path / "retrained.onnx") in demo.stdout
    assert not elsewhere.exists()


def test_demo_names_a_service_that_does_not_answer(tmp_path: Path) -> None:
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{not_listening.getsockname()[1]}"
        demo = run_demo(tmp_path, ONNXFIT_URL=url)

    assert demo.returncode == 1
    assert f"No answer from {url}" in demo.stderr
    assert "Traceback" not in demo.stderr
