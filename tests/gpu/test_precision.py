import pytest
import torch

from onnxfit.errors import TrainingFailed
from onnxfit.training.cuda.precision import require_precision, training_in
from tests import models
from tests.gpu.samples import weights_of

CUDA = torch.device("cuda:0")


def allowed():
    return {torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32}


@pytest.mark.parametrize("precision", ["fp32", "tf32", "bf16"])
def test_tf32_holds_only_by_choice_and_only_while_training(precision):
    with training_in(CUDA, precision):
        assert allowed() == {precision == "tf32"}
    assert allowed() == {False}


def test_tf32_on_the_cpu_is_fp32(bench):
    spec = {"optimizer": {"kind": "sgd", "learning_rate": 0.05}, "epochs": 1, "device": "cpu"}
    full, asked = (bench.train(models.mlp(), models.regression(), precision=each, **spec) for each in ("fp32", "tf32"))

    assert weights_of(full)["W0"].tobytes() == weights_of(asked)["W0"].tobytes()


def test_bf16_is_refused_on_a_gpu_that_would_only_emulate_it(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla T4")
    require_precision(CUDA, "fp16")

    with pytest.raises(TrainingFailed, match=r"Tesla T4.*fp16 or fp32"):
        require_precision(CUDA, "bf16")
