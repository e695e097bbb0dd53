"""A job whose attempts differ in whether they can build the layer kernels."""

import pytest

from onnxfit.runtime.kernels import native
from tests import models
from tests.models import model_of, node, random

pytestmark = pytest.mark.skipif(not native.PANEL, reason="the layer kernels do not support this processor")
SPEC = {"optimizer": {"learning_rate": 0.01}, "batch_size": 512, "epochs": 6, "compile": "off"}


@pytest.mark.parametrize("first_has_them", [True, False])
def test_it_keeps_its_rounding_or_says_that_it_cannot(bench, tmp_path, monkeypatch, first_has_them):
    nodes = [node("MatMul", ["X", "W"], ["a"]), node("Gelu", ["a"], ["b"]), node("MatMul", ["b", "V"], ["Y"])]
    stored = {"W": random(0, 10, 1024), "V": random(1, 1024, 1, scale=0.02)}
    model, data = model_of(nodes, {"X": ["N", 10]}, {"Y": ["N", 1]}, stored, opset=20), models.regression(1024)
    usual_cache = bench.cache_dir

    def move_to_a_machine(has_compiler):
        bench.cache_dir = usual_cache if has_compiler else tmp_path / "empty"
        monkeypatch.setenv("CXX", "" if has_compiler else "no-such-compiler")

    move_to_a_machine(first_has_them)
    whole, job = bench.train(model, data, **SPEC), bench.train(model, data, stop_at=2, **SPEC)
    assert job.result is None
    move_to_a_machine(not first_has_them)
    job.stop_at = None
    bench.attempt(job)

    assert ("rounds_differently" in job.warnings) == first_has_them
    assert first_has_them or job.path.read_bytes() == whole.path.read_bytes()
