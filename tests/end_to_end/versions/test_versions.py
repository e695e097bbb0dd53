"""The main job, compiled, with every dependency at its floor, and with each at its newest.

Each check makes an environment of its own with uv, which downloads about 3 GB the first time. A failed install fails
the check. To keep the environments, name a folder for them in ONNXFIT_TEST_ENVIRONMENTS.
"""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tests import models
from tests.jobs import predict, without_numbers
from tests.service import environment

ROOT = Path(__file__).parents[3]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = ("text", "postgres", "s3")  # Ray is held to one release, so it has no range to try


def floors():
    """Each dependency's name, with the oldest version that pyproject.toml allows, or None."""
    of_extras = [each for extra in EXTRAS for each in PROJECT["optional-dependencies"][extra]]
    found = {}
    for requirement in map(Requirement, [*PROJECT["dependencies"], *of_extras]):
        lowest = (Version(each.version) for each in requirement.specifier if each.operator == ">=")
        found[canonicalize_name(requirement.name)] = next(lowest, None)
    return found


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=3600, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def uv(*arguments):
    return run(sys.executable, "-m", "uv", *arguments)


def install(prefix, pins):
    """Returns the version of each package. What `pins` leaves open is the newest."""
    uv("venv", "--allow-existing", "--python", sys.executable, prefix)
    project = f"{ROOT}[{','.join(EXTRAS)}]"
    uv("pip", "install", "--python", prefix, "--upgrade", "--editable", project, *pins)
    listed = json.loads(uv("pip", "list", "--python", prefix, "--format", "json"))
    return {canonicalize_name(each["name"]): Version(each["version"]) for each in listed}


@pytest.fixture
def prefix(end, tmp_path):
    if kept := os.environ.get("ONNXFIT_TEST_ENVIRONMENTS"):
        yield Path(kept, end).absolute()
        return
    yield tmp_path / end
    shutil.rmtree(tmp_path / end, ignore_errors=True)  # pytest would keep its gigabytes for three runs


def test_every_dependency_has_a_floor():
    assert [name for name, floor in floors().items() if floor is None] == []


@pytest.mark.slow
@pytest.mark.parametrize("end", ["floor", "newest"])
def test_the_main_job_runs_compiled(end, prefix, tmp_path):
    # uv's own `lowest-direct` may lift a dependency above its floor, to suit a newer indirect one.
    pins = [f"{name}=={floor}" for name, floor in floors().items()] if end == "floor" else []
    versions = install(prefix, pins)
    print(", ".join(f"{name} {versions[name]}" for name in floors()))
    model, data = models.mlp(), models.regression(2000)
    onnx.save(model, tmp_path / "model.onnx")
    columns = {f"x{at}": column for at, column in enumerate(data["X"].T)} | {"target": data["target"][:, 0]}
    pq.write_table(pa.table(columns), tmp_path / "data.parquet")

    train = ["train", "model.onnx", "data.parquet", "-o", "better.onnx", "--compile", "on", "--json"]
    settings = environment(cache_dir=tmp_path / "cache")
    settings.pop("PYTHONDONTWRITEBYTECODE", None)  # uv leaves none, so each process would compile torch anew
    job = json.loads(run(prefix / "bin" / "onnxfit", *train, cwd=tmp_path, env=settings))

    assert job["progress"]["compiled"], job["warnings"]
    better = onnx.load(tmp_path / "better.onnx")
    assert without_numbers(better) == without_numbers(model)
    unseen = models.regression(500, seed=1)
    before, after = (np.mean((predict(each, unseen) - unseen["target"]) ** 2) for each in (model, better))
    assert after < before / 10
