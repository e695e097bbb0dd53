"""What the commands import, in all of their processes. With no server, the user waits for each import."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from tests import models
from tests.service import as_bytes, environment

# Every Python process runs this as it starts, and forked children inherit the hook.
NOTE_IMPORTS = """
import os, sys
notes = os.open(os.path.join(os.path.dirname(__file__), "imports"), os.O_WRONLY | os.O_APPEND | os.O_CREAT)

def note(event, arguments):
    if event == "import":
        os.write(notes, f"{arguments[0]}\\n".encode())

sys.addaudithook(note)
"""
SLOW = {"torch._dynamo", "torch._inductor", "sympy", "torchvision", "onnx2torch", "onnxscript", "scipy"}
SLOW |= {"pandas.core", "alembic", "onnx.reference", "tokenizers", "ray"}


@pytest.fixture
def run(tmp_path):
    """Runs a command beside a table, and gives its output and the modules that it imported."""
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text(NOTE_IMPORTS)
    table = np.hstack(list(models.regression().values()))
    header = ",".join([*(f"x{column}" for column in range(10)), "target"])
    np.savetxt(tmp_path / "data.csv", table, "%.6g", ",", header=header, comments="")
    variables = environment() | {"XDG_CACHE_HOME": str(tmp_path / "cache"), "PYTHONPATH": str(site)}

    def run_there(*arguments):
        command = [sys.executable, "-m", "onnxfit", *arguments]
        finished = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=300)
        assert finished.returncode == 0, finished.stderr
        return finished.stdout, set((site / "imports").read_text().split())

    return run_there


@pytest.mark.parametrize(("sizes", "optimizer"), [((10, 10, 10, 1), "adam"), ((10, 1), "lbfgs")])
def test_small_job_with_no_settings_imports_no_slow_library(run, tmp_path, sizes, optimizer):
    (tmp_path / "model.onnx").write_bytes(as_bytes(models.mlp(sizes)))

    output, imported = run("train", "model.onnx", "data.csv", "-o", "better.onnx", "--json")

    assert f'"{optimizer}"' in output
    assert "torch" in imported
    assert not imported & SLOW


def test_preview_imports_nothing_for_models(run):
    _, imported = run("preview", "data.csv")

    assert "pyarrow" in imported
    assert not imported & {*SLOW, "torch", "onnx", "onnxruntime", "ml_dtypes"}


def test_pandas_is_still_imported_for_times_that_only_it_can_hold(run, tmp_path):
    pd.DataFrame({"wait": pd.to_timedelta([1, 1001], unit="ns")}).to_parquet(tmp_path / "waits.parquet")

    output, _ = run("preview", "waits.parquet", "--json")

    assert "00:00:00.000001001" in output


@pytest.mark.parametrize("arguments", [["--help"], ["train", "--help"]])
def test_help_starts_no_service(run, arguments):
    _, imported = run(*arguments)

    assert not imported & {"onnxfit.client.local", "httpx"}
