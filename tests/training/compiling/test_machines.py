"""The compiled step with each compiler, where every path has odd characters."""

import os
import sys

import numpy as np
import pytest
import torch

from onnxfit.cpp.code_cache import CodeCache
from onnxfit.runtime.values import CPU
from onnxfit.training.compiling.compilation import Compilation
from onnxfit.training.compiling.tracing import trace
from onnxfit.training.objective.module import build_module
from onnxfit.training.step.step import Step
from tests import models
from tests.toolchains import ODD, installed
from tests.training.cuda.dry_run import plan_for, upload


@pytest.fixture
def odd(tmp_path, monkeypatch):
    """A folder that holds the temporary files and, for a new process, the virtual environment with torch."""
    (folder := tmp_path / ODD).mkdir()
    (folder / "venv").symlink_to(sys.prefix)
    monkeypatch.setattr(sys, "executable", str(folder / "venv" / "bin" / "python"))
    monkeypatch.setenv("TMPDIR", str(folder))
    return folder


@pytest.fixture
def every_core():
    """On these, Inductor leaves the number of threads to OpenMP."""
    before = torch.get_num_threads()
    torch.set_num_threads(os.cpu_count())
    yield
    torch.set_num_threads(before)


@pytest.mark.usefixtures("every_core")
@pytest.mark.slow
@pytest.mark.parametrize("name", ["clang++", "g++"])
def test_a_step_compiles_and_its_threads_add_up_as_torch_does(bench, odd, monkeypatch, name):
    (odd / name).write_text(f'#!/bin/sh\nexec {installed(name)} "$@"')
    (odd / name).chmod(0o755)
    monkeypatch.setenv("CXX", str(odd / name))
    rows = 2**17  # so many that the threads share the sum of the loss
    ids = upload(bench, models.mlp((2, 1)), models.regression(rows, features=2))
    plan = plan_for(bench, ids, {"batch_size": rows, "optimizer": {"kind": "sgd"}, "validation": None})
    step = Step(plan, build_module(plan, CPU))
    traced = trace(plan, step)

    compilation = Compilation(traced, CodeCache(odd / "cache", 2**30), odd)
    compilation.start()
    assert compilation.wait(600)

    def taken(function):
        state = [each.clone() for each in step.state()]
        arguments = [*traced.constants, *state, *step.batch(np.arange(rows)), step.factors(np.full((1, 1), 0.1))[0]]
        return [*function(arguments), *state]

    if os.cpu_count() > 1:
        assert b"omp_get_thread_num" in compilation.entry["kernels.cpp"]
    found, expected = taken(compilation.load().function), taken(lambda flat: traced.graph(*flat))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
