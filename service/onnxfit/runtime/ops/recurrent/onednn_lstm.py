"""oneDNN's LSTM, in a form that a trace can hold. torch's own outline of it gives its workspace the wrong size."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from onnxfit.runtime.kernels.custom_ops import whole_kernel
from onnxfit.runtime.values import untraced

aten = torch.ops.aten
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
    """It takes the input, torch's four weights and the two first states, and gives the outputs and the last states."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs = [each.contiguous() for each in tensors]
        *results, workspace = _FORWARD(inputs)
        ctx.save_for_backward(*inputs, *results, workspace)
        return tuple(results)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *slopes: Tensor) -> tuple[Tensor, ...]:
        *tensors, workspace = ctx.saved_tensors
        of_x, of_input, of_hidden, of_bias, *of_states = _BACKWARD([*tensors, *slopes], workspace)
        return of_x, of_input, of_hidden, of_bias, of_bias, *of_states


def _forward(inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    detached = [each.detach().contiguous() for each in inputs]
    with torch.enable_grad():  # it makes no workspace otherwise
        return aten.mkldnn_rnn_layer(*detached, hidden_size=inputs[-1].shape[-1], **_ONE_LAYER)


def _backward(tensors: Sequence[Tensor], workspace: Tensor) -> list[Tensor]:
    found = aten.mkldnn_rnn_layer_backward(
        *(each.contiguous() for each in tensors), hidden_size=tensors[-1].shape[-1], workspace=workspace, **_ONE_LAYER
    )
    return [found[at].view(tensors[at].shape) for at in _DISTINCT]


def _forward_outline(inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    x, state = inputs[0], inputs[-1]
    workspace = x.new_empty(_workspace_size(tuple(each.shape for each in inputs)), dtype=torch.uint8)
    return x.new_empty(len(x), *state.shape), x.new_empty(state.shape), x.new_empty(state.shape), workspace


def _backward_outline(tensors: Sequence[Tensor], _workspace: Tensor) -> list[Tensor]:
    return [tensors[at].new_empty(tensors[at].shape) for at in _DISTINCT]


@lru_cache(maxsize=64)
def _workspace_size(shapes: tuple[torch.Size, ...]) -> torch.Size:
    """Only a real call tells."""
    with untraced():
        return _forward([torch.zeros(shape) for shape in shapes])[-1].shape


_DISTINCT = (0, 1, 2, 3, 5, 6)  # the two biases have one gradient
_FORWARD = whole_kernel("onednn_lstm", _forward, _forward_outline)
_BACKWARD = whole_kernel("onednn_lstm_backward", _backward, _backward_outline)
