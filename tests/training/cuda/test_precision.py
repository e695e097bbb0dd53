import pytest
import torch

from onnxfit.errors import TrainingFailed
from onnxfit.runtime.ops.recurrent import cells, layers
from onnxfit.training.cuda.precision import require_precision, training_in
from tests import models
from tests.training import plain_torch
from tests.training.cuda import samples
from tests.training.cuda.samples import weights_of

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


@pytest.mark.parametrize(("low", "is_cast"), [(torch.bfloat16, False), (torch.float16, True)])
@pytest.mark.parametrize(("layer", "gates"), [(layers.rnn, 1), (layers.gru, 3), (layers.lstm, 4)])
def test_autocast_reaches_cudnns_recurrent_layers_only_in_fp16(monkeypatch, layer, gates, low, is_cast):
    """It would give them fp16 in either case."""
    seen = []

    def noting(x, state, *_, **__):
        seen.append(torch.is_autocast_enabled("cuda"))
        return x, *(state if isinstance(state, list) else [state])

    for kernel in ("rnn_tanh", "gru", "lstm"):
        monkeypatch.setattr(torch, kernel, noting)
    for module in (layers, cells):
        monkeypatch.setattr(module, "has_cudnn", lambda _: True)
    monkeypatch.setattr("torch.cuda.amp.common.amp_definitely_not_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda *_, **__: True)
    options = {3: {"linear_before_reset": 1}, 4: {"used": [True]}}.get(gates, {})
    with torch.autocast("cuda", low):
        layer(torch.ones(5, 3, 2), torch.ones(1, 2 * gates, 2), torch.ones(1, 2 * gates, 2), **options)

    assert seen == [is_cast]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
def test_a_recurrent_layer_in_bf16_keeps_gradients_that_fp16_would_lose(cuda, kind):
    spec = {"optimizer": {"kind": "sgd", "learning_rate": 1e8}, "losses": [{"kind": "mse", "weight": 1e-8}]}
    spec |= {"epochs": 2, "batch_size": 16}
    wanted = cuda.train_on_cpu(*samples.recurrent(kind), **spec)
    job = cuda.train(*samples.recurrent(kind), precision="bf16", **spec)

    plain_torch.assert_same(job, weights_of(wanted))
    assert "not_captured" not in job.warnings
