"""On a GPU a job repeats to the byte, or names the operators that keep it from that."""

import warnings
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from onnxfit.runtime.ops.attention.common import dot_product_attention
from onnxfit.training.determinism import use_deterministic_kernels
from tests.models import model_of, node, random
from tests.training.cuda import samples

aten = torch.ops.aten
SPEC = {"optimizer": {"kind": "sgd", "learning_rate": 0.01}, "epochs": 1, "batch_size": 4}
# CUDA's kernels, called as `scaled_dot_product_attention` calls them.
ATTENTION = {
    "_scaled_dot_product_efficient_attention": lambda x: aten._scaled_dot_product_efficient_attention(
        x, x, x, None, True
    ),
    "_scaled_dot_product_flash_attention": lambda x: aten._scaled_dot_product_flash_attention(x, x, x),
}


@pytest.fixture
def as_in_a_job():
    use_deterministic_kernels(True)
    yield
    use_deterministic_kernels(False)


def is_strict():
    return torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled()


@contextmanager
def standing_in_for(name):
    """Gives the CPU a kernel of this name, and one for its gradients. Yields whether torch was strict in the latter."""
    strict = []

    def forward(*arguments, **options):
        shapes = [each.to("meta") if isinstance(each, torch.Tensor) else each for each in arguments]
        outline = getattr(aten, name)(*shapes, **options)
        return tuple(torch.zeros(x.shape, dtype=x.dtype) if isinstance(x, torch.Tensor) else x for x in outline)

    def backward(gradient, *_, **__):
        strict.append(is_strict())
        for_bias = [None] if "efficient" in name else []
        return gradient.clone(), gradient.clone(), gradient.clone(), *for_bias

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(name, forward, "CPU")
        library.impl(f"{name}_backward", backward, "CPU")
        yield strict


@pytest.mark.parametrize("is_traced", [False, True])
@pytest.mark.parametrize("name", ATTENTION)
def test_attention_gets_its_gradients_with_torch_strict(as_in_a_job, name, is_traced):
    def gradient(x):
        leaf = x.detach().requires_grad_()
        return torch.autograd.grad(ATTENTION[name](leaf)[0].sum(), leaf)[0]

    x = torch.ones(2, 2, 8, 8)
    step = make_fx(gradient, tracing_mode="fake")(x) if is_traced else gradient
    with standing_in_for(name) as strict:
        found = step(x)

    assert strict == [True]
    assert not is_strict()
    assert torch.equal(found, 3 * x)


def test_attention_is_chosen_with_torch_strict_which_ends_with_a_failure_too(as_in_a_job, monkeypatch):
    def failing(*_, **__):
        raise torch.OutOfMemoryError(f"strict: {is_strict()}")

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", failing)
    with pytest.raises(torch.OutOfMemoryError, match="strict: True"):
        dot_product_attention(*torch.ones(3, 1, 1, 2, 2), None, None)

    assert torch.are_deterministic_algorithms_enabled()
    assert not is_strict()


@pytest.mark.gpu
@pytest.mark.parametrize(("compile", "precision"), [("off", "fp32"), ("off", "bf16"), ("on", "fp32"), ("on", "bf16")])
def test_attention_over_long_rows_repeats_to_the_byte(cuda, compile, precision):
    spec = SPEC | {"compile": compile, "precision": precision}
    job, again = (cuda.train(*samples.attending(), **spec) for _ in range(2))

    assert job.progress.compiled == (compile == "on"), job.warnings
    assert again.path.read_bytes() == job.path.read_bytes()
    assert not job.warnings.keys() & {"not_repeatable", "not_captured"}


def around(op_type, shape, result, inputs=None, is_trained_before=True, **attributes):
    """One operator on rows of this shape, with a weight before or after it."""
    stored = {f"given_{at}": each for at, each in enumerate(inputs or [])}
    names = ["" if each is None else name for name, each in stored.items()]
    stored = {name: each for name, each in stored.items() if each is not None}
    if is_trained_before:
        nodes = [node("MatMul", ["X", "W"], ["a"]), node(op_type, ["a", *names], ["Y"], **attributes)]
    else:
        nodes = [node(op_type, ["X", *names], ["a"], **attributes), node("MatMul", ["a", "W"], ["Y"])]
    width = (shape if is_trained_before else result)[-1]
    model = model_of(nodes, {"X": [4, *shape]}, {"Y": [4, *result]}, stored | {"W": random(0, width, width)}, opset=19)
    return model, {"X": random(1, 8, *shape), "target": random(2, 8, *result)}


IMAGE, PADS, SCALES = (2, 4, 4), np.int64([0, 0, 1, 1] * 2), np.float32([1, 1, 2, 2])
GRID, OFFSETS = random(3, 4, 3, 3, 2), random(4, 4, 8, 3, 3)
CASES = {
    "grid": ("GridSample", around("GridSample", IMAGE, (2, 3, 3), [GRID])),
    "aligned grid": ("GridSample", around("GridSample", IMAGE, (2, 3, 3), [GRID], align_corners=1)),
    "deformed": ("DeformConv", around("DeformConv", IMAGE, (2, 3, 3), [random(5, 2, 2, 2, 2), OFFSETS])),
    "3-D pool": ("AveragePool", around("AveragePool", (2, 4, 4, 4), (2, 3, 3, 3), kernel_shape=[2, 2, 2])),
    "cubic": ("Resize", around("Resize", IMAGE, (2, 8, 8), [None, SCALES], mode="cubic")),
    "1-D linear": ("Resize", around("Resize", (2, 4), (2, 8), [None, SCALES[:3]], mode="linear")),
    "reflected": ("Pad", around("Pad", IMAGE, (2, 6, 6), [PADS], mode="reflect")),
    "2-D pool": (None, around("AveragePool", IMAGE, (2, 3, 3), kernel_shape=[2, 2])),
    "bilinear": (None, around("Resize", IMAGE, (2, 8, 8), [None, SCALES], mode="linear")),
    "nearest": (None, around("Resize", IMAGE, (2, 8, 8), [None, SCALES])),
    "edges": (None, around("Pad", IMAGE, (2, 6, 6), [PADS], mode="edge")),
    "no gradient": (None, around("Pad", IMAGE, (2, 6, 6), [PADS], is_trained_before=False, mode="reflect")),
}


@pytest.mark.parametrize("case", CASES)
def test_a_job_names_the_operators_that_cannot_repeat(device, case):
    named, sample = CASES[case]
    warning = device.train(*sample, **SPEC).warnings.get("not_repeatable")

    assert f"for '{named}'." in warning if named else warning is None


def test_a_job_on_the_cpu_names_none(bench):
    assert "not_repeatable" not in bench.train(*CASES["grid"][1], device="cpu", **SPEC).warnings


@pytest.mark.gpu
@pytest.mark.parametrize("case", [case for case, (named, _) in CASES.items() if not named])
def test_torch_itself_warns_of_no_kernel_in_a_job_that_names_none(cuda, monkeypatch, case):
    monkeypatch.setattr(cuda.recorder, "warm_up", lambda _, work: work() or "a warm-up would hide the warnings")
    with warnings.catch_warnings(record=True, action="always") as heard:
        cuda.train(*CASES[case][1], **SPEC)

    assert not [each.message for each in heard if "deterministic" in str(each.message)]
