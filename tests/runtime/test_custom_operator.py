"""The package in examples/custom_operator, as an installed distribution in a fresh interpreter."""

import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.models import initializers, model_of, node, random, regression

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "custom_operator"
RETRAIN = """
import json
from pathlib import Path
from tests.jobs import Bench

folder = Path.cwd()
bench, model, data = Bench(folder, folder / "cache"), folder / "model.onnx", folder / "data.npz"
trainable = bench.inspect(model).description.trainable
job = bench.train(model, data, epochs=5)
print(json.dumps({"trainable": trainable, "warnings": job.warnings, "curves": job.curves, "path": str(job.path)}))
"""
EPSILON = 0.25  # far from the default, so that losing the attribute would show


def snake_between_layers():
    nodes = [
        node("Gemm", ["X", "W0", "b0"], ["hidden"]),
        node("Snake", ["hidden", "frequency"], ["activated"], domain="example.audio", epsilon=EPSILON),
        node("Gemm", ["activated", "W1", "b1"], ["output"]),
    ]
    stored = {"W0": random(0, 10, 6), "b0": random(1, 6), "W1": random(2, 6, 1), "b1": random(3, 1)}
    stored["frequency"] = 1 + random(4, 6, scale=0.1)
    return model_of(nodes, {"X": ["rows", 10]}, {"output": ["rows", 1]}, stored, domains={"example.audio": 1})


def write_distribution(site):
    """What an installer would make of the example's pyproject.toml."""
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    folder = site / f"{project['name'].replace('-', '_')}-{project['version']}.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: {project['version']}\n")
    ((group, entries),) = project["entry-points"].items()
    (folder / "entry_points.txt").write_text(f"[{group}]\n" + "".join(f"{k} = {v}\n" for k, v in entries.items()))


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    folder = tmp_path_factory.mktemp("custom_operator")
    write_distribution(folder)
    onnx.save(snake_between_layers(), folder / "model.onnx")
    np.savez(folder / "data.npz", **regression())
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [folder, EXAMPLE, ROOT, ROOT / "service"]))}
    finished = subprocess.run([sys.executable, "-c", RETRAIN], cwd=folder, env=environment, capture_output=True)
    assert finished.returncode == 0, finished.stderr.decode()
    return json.loads(finished.stdout)


def test_model_with_the_operator_is_described_as_trainable(outcome):
    assert outcome["trainable"]


def test_weights_before_inside_and_after_the_operator_move_and_the_loss_falls(outcome):
    before, after = initializers(snake_between_layers()), initializers(onnx.load(outcome["path"], format="protobuf"))
    assert [name for name in before if np.array_equal(before[name], after[name])] == []
    assert outcome["curves"]["train/loss"][-1] < outcome["curves"]["train/loss"][0]


def test_job_warns_that_the_reference_evaluator_judged_it(outcome):
    assert "judged_by_reference" in outcome["warnings"]
