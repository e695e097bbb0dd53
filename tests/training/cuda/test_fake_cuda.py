"""Steps and operators on fake CUDA tensors: each on the device, and none waiting for it."""

from fnmatch import fnmatch

import pytest
import torch
from onnx import TensorProto

from onnxfit.runtime.interpreter import NodeFailed, RunOptions
from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.quantised import compact
from onnxfit.runtime.values import Known
from tests import models
from tests.quantised import quantised, rows_for
from tests.runtime.ops.forms.node_cases import as_value, node_cases
from tests.training.cuda import samples
from tests.training.cuda.dry_run import VARIANTS, dry_run, plan_for, upload
from tests.training.cuda.fake_cuda import CUDA, fake_cuda

pytestmark = pytest.mark.skipif(not torch.version.cuda, reason="fake CUDA tensors need a torch that is built for CUDA")

# Their results' sizes follow from the values in a tensor.
SIZED_BY_VALUES = {"Compress", "Unique"}
# The standard's cases give them a setting, such as a ratio or scales, as an input. Models give a constant.
SET_BY_INPUTS = {"Dropout", "MelWeightMatrix", "OneHot", "Range", "Resize", "Upsample"}
# Each row's values decide its way through a tree.
WALKING_TREES = {"TreeEnsemble"}


def waits_of(bench, model, data, **spec):
    return dry_run(plan_for(bench, upload(bench, model, data), spec))


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_step_with_a_table_could_be_captured(bench, variant):
    assert waits_of(bench, *samples.looked_up(), **VARIANTS[variant]) == []


@pytest.mark.parametrize("sample", [samples.noisy, samples.looping])
def test_steps_with_dropout_statistics_and_loops_could_be_captured(bench, sample):
    assert waits_of(bench, *sample()) == []


@pytest.mark.parametrize("form", ["pairs", "dynamic table", "4 bits with zero points"])
@pytest.mark.parametrize("spec", [{}, {"lora": {"match": ["[VW]*"]}}], ids=["all weights", "lora"])
def test_a_quantised_step_could_be_captured(bench, monkeypatch, form, spec):
    monkeypatch.setattr(compact, "FEWEST_NUMBERS", 1)
    model = quantised(form)

    assert waits_of(bench, model, rows_for(model), **spec) == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
def test_a_shared_constant_keeps_its_numbers(dtype):
    constant = torch.tensor([[0, 1.5], [-2, 7]]).to(dtype).t()

    assert torch.equal(Known(constant).on(torch.device("cpu:0")), constant)  # a device of another name


def test_a_weighted_classification_could_be_captured(bench):
    losses = [{"kind": "cross_entropy", "class_weights": [1, 2, 3], "label_smoothing": 0.1}]

    assert waits_of(bench, models.mlp((10, 3), "Softmax"), models.classification(), losses=losses) == []


@pytest.mark.parametrize("size_first", [True, False])
def test_a_size_from_the_host_joins_a_weight_on_the_device(bench, size_first):
    nodes = [
        models.node("Shape", ["X"], ["size"], start=1),
        models.node("Cast", ["size"], ["number"], to=TensorProto.FLOAT),
        models.node("Concat", ["number", "w"] if size_first else ["w", "number"], ["row"], axis=0),
        models.node("MatMul", ["X", "W"], ["product"]),
        models.node("Tanh", ["product"], ["hidden"]),
        models.node("Mul", ["hidden", "row"], ["Y"]),
    ]
    stored = {"W": models.random(0, 10, 3), "w": models.random(1, 2)}
    model = models.model_of(nodes, {"X": ["N", 10]}, {"Y": ["N", 3]}, stored)
    plan = plan_for(bench, upload(bench, model, models.regression() | {"target": models.random(2, 100, 3)}), {})

    assert sorted(plan.trained) == ["W", "w"]
    assert dry_run(plan) == []


def test_a_branch_on_the_batch_is_found(bench):
    assert "reads the device's values" in waits_of(bench, *samples.branching())[0]


def test_a_constant_is_copied_to_the_device_only_once():
    constant = Known(torch.ones(100))
    with fake_cuda() as watch:
        constant.on(CUDA)
        constant.on(CUDA)

    (wait,) = watch.waits
    assert "takes a tensor from the host" in wait


def waits_in(case):
    """Forward and backward, with the floating-point inputs on the device. The others are as a model's constants."""
    feeds = {name: as_value(fed) for name, fed in case.feeds.items()}
    with fake_cuda() as watch:
        module = OnnxModule(case.program, options=RunOptions(CUDA))
        leaves = {
            name: each.to(CUDA).requires_grad_()
            for name, each in feeds.items()
            if isinstance(each, torch.Tensor) and each.is_floating_point()
        }
        inputs = {name: each if each is None else Known(each) for name, each in feeds.items()} | leaves
        try:
            for _ in range(2):
                watch.waits.clear()
                outputs = [each for each in module(inputs).values() if isinstance(each, torch.Tensor)]
                assert all(each.device == CUDA for each in outputs)
                if moved := [each.sum() for each in outputs if each.requires_grad]:
                    torch.autograd.grad(sum(moved), list(leaves.values()))
        except NodeFailed as failure:
            if "in a traced step" in str(failure):  # it saw that the tensor has no values, and did not try to read them
                return [str(failure)]
            if not any("reads" in each for each in watch.waits):
                raise
        return watch.waits


@pytest.mark.slow
def test_only_operators_that_must_read_values_wait_for_the_device():
    waiting, checked = {}, 0
    for case in node_cases():
        # cuDNN takes this form of GridSample, and torch has no fake of its kernel.
        is_left_out = "expanded" in case.name or fnmatch(case.name, "gridsample*align*corners_[t1]*")
        if not is_left_out and case.is_covered() and case.counts():
            if waits := waits_in(case):
                waiting.setdefault(case.program.graph.nodes[0].op_type, []).append((case.name, waits[-1]))
            checked += 1

    assert checked > 1000
    assert waiting.keys() == SIZED_BY_VALUES | SET_BY_INPUTS | WALKING_TREES, waiting
