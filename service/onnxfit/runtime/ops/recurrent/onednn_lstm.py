"""oneDNN's LSTM, in a form that a trace can hold. torch's own fake kernel gives the workspace the wrong size."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from onnxfit.runtime.kernels.custom_ops import define_custom_op
from onnxfit.runtime.values import untraced

aten = torch.ops.aten
_DISTINCT = (0, 1, 2, 3, 5, 6)  # the inputs with a gradient of their own: the two biases share one
_ONE_LAYER = {
    "reverse": False,
    "batch_sizes": [],
    "mode": 2,  # LSTM
    "num_layers": 1,
    "has_biases": True,
    "bidirectional": False,
    "batch_first": False,
    "train": True,
}


def takes(x: Tensor) -> bool:
    return x.is_cpu and x.dtype == torch.float32 and x.numel() > 0 and torch.backends.mkldnn.is_available()


class OneDnnLstm(torch.autograd.Function):
    """One LSTM layer on oneDNN.

    It takes the input, torch's four weights and the two initial states, and gives the outputs and the last states.
    """

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs = [tensor.contiguous() for tensor in tensors]
        *results, workspace = _FORWARD(inputs)
        ctx.save_for_backward(*inputs, *results, workspace)
        return tuple(results)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        *tensors, workspace = ctx.saved_tensors
        grad_x, grad_input_weight, grad_hidden_weight, grad_bias, *grad_states = _BACKWARD(
            [*tensors, *gradients], workspace
        )
        return grad_x, grad_input_weight, grad_hidden_weight, grad_bias, grad_bias, *grad_states


def _forward(inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    detached = [tensor.detach().contiguous() for tensor in inputs]
    with torch.enable_grad():  # it makes no workspace otherwise
        return aten.mkldnn_rnn_layer(*detached, hidden_size=inputs[-1].shape[-1], **_ONE_LAYER)


def _backward(tensors: Sequence[Tensor], workspace: Tensor) -> list[Tensor]:
    grads = aten.mkldnn_rnn_layer_backward(
        *(tensor.contiguous() for tensor in tensors),
        hidden_size=tensors[-1].shape[-1],
        workspace=workspace,
        **_ONE_LAYER,
    )
    return [grads[position].view(tensors[position].shape) for position in _DISTINCT]


def _fake_forward(inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    x, state = inputs[0], inputs[-1]
    workspace = x.new_empty(_workspace_size(tuple(tensor.shape for tensor in inputs)), dtype=torch.uint8)
    return x.new_empty(len(x), *state.shape), x.new_empty(state.shape), x.new_empty(state.shape), workspace


def _fake_backward(tensors: Sequence[Tensor], _workspace: Tensor) -> list[Tensor]:
    return [tensors[position].new_empty(tensors[position].shape) for position in _DISTINCT]


@lru_cache(maxsize=64)
def _workspace_size(shapes: tuple[torch.Size, ...]) -> torch.Size:
    """Find the size of oneDNN's workspace for these input shapes, which only a real call tells."""
    with untraced():
        return _forward([torch.zeros(shape) for shape in shapes])[-1].shape


_FORWARD = define_custom_op("onednn_lstm", _forward, _fake_forward)
_BACKWARD = define_custom_op("onednn_lstm_backward", _backward, _fake_backward)
