"""Steps are traced on fake CUDA tensors, and compiled for a GPU that is made up. No kernel runs."""

import re
import shlex
import sys
from pathlib import Path

import pytest
import torch

from onnxfit.cpp.code_cache import CodeCache
from onnxfit.training.compiling.compilation import Compilation
from onnxfit.training.compiling.request import WRAPPER
from onnxfit.training.compiling.tracing import trace
from onnxfit.training.objective.module import build_module
from onnxfit.training.step.step import Step
from tests import models
from tests.models import model_of, node, random
from tests.quantised import quantised, rows_for
from tests.toolchains import ODD
from tests.training.cuda import samples
from tests.training.cuda.dry_run import plan_for, upload
from tests.training.cuda.fake_cuda import CUDA, fake_cuda

pytest.importorskip("triton", reason="compiling for a GPU needs torch's CUDA build, which brings Triton")

STAND_IN = Path(__file__).with_name("made_up_gpu.py")
LONGEST_FILE_NAME = 150  # Triton cuts a kernel's name there
SGD, ADAM = {"optimizer": {"kind": "sgd"}}, {"optimizer": {"kind": "adam"}}


def dense():
    return models.mlp(), models.regression()


def linear():
    return models.mlp((10, 1)), models.regression()


def convolution():
    nodes = [
        node("Conv", ["X", "filters", "bias"], ["a"]),
        node("Relu", ["a"], ["b"]),
        node("MaxPool", ["b"], ["c"], kernel_shape=[2, 2], strides=[2, 2]),
        node("Flatten", ["c"], ["d"]),
        node("MatMul", ["d", "W"], ["Y"]),
    ]
    stored = {"filters": random(0, 8, 3, 3, 3), "bias": random(1, 8), "W": random(2, 72, 1)}
    model = model_of(nodes, {"X": ["N", 3, 8, 8]}, {"Y": ["N", 1]}, stored)
    return model, {"X": random(3, 20, 3, 8, 8), "target": random(4, 20, 1)}


def attention():
    return samples.attending(tokens=16)


def quantised_layers():
    model = quantised("pairs, unsigned")
    return model, rows_for(model)


def efficient_attention(query, key, value, bias, dropout, causal, scale):
    """The kernel that torch takes on a GPU. With no driver to ask, it would take plain products."""
    kernel = torch.ops.aten._scaled_dot_product_efficient_attention
    return kernel(query, key, value, bias, True, dropout, causal, scale=scale)[0]


def slow(name, sample, spec, *calls):
    return pytest.param(sample, spec, calls, id=name, marks=pytest.mark.slow)


@pytest.fixture
def made_up_gpu(tmp_path, monkeypatch):
    """The compiler's process starts as `made_up_gpu.py`. Its third argument is its folder."""
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, str(STAND_IN)])} "$3"')
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "made up")
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", efficient_attention)


@pytest.mark.usefixtures("made_up_gpu")
@pytest.mark.parametrize(
    ("sample", "spec", "calls"),
    [
        pytest.param(linear, SGD, ["mm("], id="linear, sgd"),
        slow("dense, adam", dense, ADAM, "mm("),
        slow("dense, fp16, clipped", dense, ADAM | {"precision": "fp16", "clip_norm": 1}, "float16"),
        slow("convolution, sgd", convolution, SGD, "convolution(", "convolution_backward"),
        slow("convolution, adam, bf16", convolution, ADAM | {"precision": "bf16"}, "convolution_backward", "bfloat16"),
        slow("attention, sgd", attention, SGD, "efficient_attention_backward"),
        slow("attention, adam", attention, ADAM, "efficient_attention_backward"),
        slow("embedding, sgd", samples.looked_up, SGD),
        slow("embedding, adam", samples.looked_up, ADAM),
        slow("embedding, sparse adam", samples.looked_up, {"optimizer": {"kind": "adam", "sparse": True}}),
        slow("quantised", quantised_layers, ADAM),
        slow("dropout and batch statistics", samples.noisy, ADAM),
    ],
)
def test_a_step_becomes_triton_kernels_and_their_machine_code(bench, tmp_path, sample, spec, calls):
    plan = plan_for(bench, upload(bench, *sample()), spec)
    with fake_cuda():
        traced = trace(plan, Step(plan, build_module(plan, CUDA)))
    (folder := tmp_path / ODD).mkdir()
    cache = CodeCache(folder / "cache", 2**30)

    compilation = Compilation(traced, cache, folder)
    compilation.start()
    assert compilation.wait(600)

    source = cache.get(traced.key)[WRAPPER].decode()
    kernels = {each[:LONGEST_FILE_NAME] for each in re.findall(r"@triton\.jit\ndef (triton_\w+)", source)}
    assert kernels
    assert {each.stem for each in cache.inductor_folder.rglob("*.cubin")} == kernels
    assert [each for each in calls if each not in source] == []
    assert "cpp_pybinding" not in source  # work on the host, which a CUDA graph would leave out
    assert "tl.atomic_add" not in source  # its sums have no fixed order
