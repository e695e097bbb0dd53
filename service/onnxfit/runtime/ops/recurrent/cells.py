"""One direction of a recurrent layer: a single step of it, and the fused kernel for all steps where there is one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from onnxfit.runtime.kernels.products import linear
from onnxfit.runtime.ops.activations import BY_NAME
from onnxfit.runtime.ops.recurrent import onednn_lstm
from onnxfit.runtime.ops.recurrent.loops import GruLoop, LstmLoop, RnnLoop, is_native
from onnxfit.runtime.values import Unsupported

State = tuple[Tensor, ...]  # the hidden state, then an LSTM's cell state
_KERNELS: Any = torch._VF
_TORCH_LSTM_GATES = (0, 2, 3, 1)  # their places in ONNX's order

# Of each activation's alpha and beta. None stands where the standard and onnxruntime agree on none.
_DEFAULTS: dict[str, tuple[float | None, ...]] = {
    **dict.fromkeys(("relu", "tanh", "sigmoid", "softsign", "softplus"), ()),
    "leakyrelu": (0.01,),
    "elu": (1.0,),
    "thresholdedrelu": (None,),
    "affine": (None, None),
    "scaledtanh": (None, None),
    "hardsigmoid": (0.2, 0.5),
}


@dataclass(frozen=True)
class Activation:
    name: str
    settings: tuple[float, ...] = ()

    def __call__(self, x: Tensor, clip: float | None = None) -> Tensor:
        return BY_NAME[self.name](x if clip is None else x.clamp(-clip, clip), *self.settings)


def activations_of(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[Activation]:
    """The functions that take an alpha or a beta use up those lists in turn."""
    supplies = iter(alphas), iter(betas)
    return [_activation(name, supplies) for name in names]


def _activation(name: str, supplies: Sequence[Iterator[float]]) -> Activation:
    if name.lower() not in _DEFAULTS:
        raise Unsupported(f"the activation {name!r}")
    settings = []
    for supply, default in zip(supplies, _DEFAULTS[name.lower()], strict=False):
        if (setting := next(supply, default)) is None:
            raise Unsupported(f"the activation {name} with its alpha or beta left out")
        settings.append(setting)
    return Activation(name.lower(), tuple(settings))


class Weights(NamedTuple):
    """Those of one direction, with the gates in ONNX's order."""

    input: Tensor
    hidden: Tensor
    input_bias: Tensor
    hidden_bias: Tensor
    peepholes: Tensor | None


@dataclass(frozen=True)
class Cell:
    activations: Sequence[Activation]
    clip: float | None

    def step(self, projected: Tensor, state: State, weights: Weights) -> State:
        """`projected` is this step's input, through the input weights and their bias."""
        raise NotImplementedError

    def fusable(self) -> bool:
        """Whether `fused` computes this cell, given that it has no peepholes."""
        raise NotImplementedError

    def fused(self, x: Tensor, state: State, weights: Weights) -> tuple[Tensor, ...]:
        """Every step's hidden state, then the last state."""
        raise NotImplementedError

    def _is_plain(self, *names: str) -> bool:
        return self.clip is None and tuple(each.name for each in self.activations) == names


@dataclass(frozen=True)
class RnnCell(Cell):
    def step(self, projected: Tensor, state: State, weights: Weights) -> State:
        return (self.activations[0](projected + F.linear(state[0], weights.hidden, weights.hidden_bias), self.clip),)

    def fusable(self) -> bool:
        return self._is_plain("tanh") or self._is_plain("relu")

    def fused(self, x: Tensor, state: State, weights: Weights) -> tuple[Tensor, ...]:
        rectified = self._is_plain("relu")
        if has_cudnn(x):
            return _run(_KERNELS.rnn_relu if rectified else _KERNELS.rnn_tanh, x, _as_layer(state[0]), weights, (0,))
        projected = linear(x, weights.input.t(), weights.input_bias + weights.hidden_bias)
        states = RnnLoop.apply(projected, weights.hidden, state[0], rectified)
        return states[1:], states[-1]


@dataclass(frozen=True)
class GruCell(Cell):
    linear_before_reset: bool

    def step(self, projected: Tensor, state: State, weights: Weights) -> State:
        (hidden,), (gate, squash) = state, self.activations
        sizes = [2 * hidden.shape[-1], hidden.shape[-1]]
        gates, candidate = projected.split(sizes, -1)
        if self.linear_before_reset:
            from_hidden, recalled = F.linear(hidden, weights.hidden, weights.hidden_bias).split(sizes, -1)
            update, reset = gate(gates + from_hidden, self.clip).chunk(2, -1)
            recalled = reset * recalled
        else:
            for_gates, for_candidate = zip(weights.hidden.split(sizes), weights.hidden_bias.split(sizes), strict=True)
            update, reset = gate(gates + F.linear(hidden, *for_gates), self.clip).chunk(2, -1)
            recalled = F.linear(reset * hidden, *for_candidate)
        return ((1 - update) * squash(candidate + recalled, self.clip) + update * hidden,)

    def fusable(self) -> bool:
        return self.linear_before_reset and self._is_plain("sigmoid", "tanh")

    def fused(self, x: Tensor, state: State, weights: Weights) -> tuple[Tensor, ...]:
        if has_cudnn(x):
            return _run(_KERNELS.gru, x, _as_layer(state[0]), weights, (1, 0, 2))
        projected = linear(x, weights.input.t(), weights.input_bias)
        states = GruLoop.apply(projected, weights.hidden, state[0], weights.hidden_bias)
        return states[1:], states[-1]


@dataclass(frozen=True)
class LstmCell(Cell):
    input_forget: bool

    def step(self, projected: Tensor, state: State, weights: Weights) -> State:
        (hidden, memory), (gate, squash, squash_memory) = state, self.activations
        admit, emit, keep, candidate = (projected + F.linear(hidden, weights.hidden, weights.hidden_bias)).chunk(4, -1)
        peepholes = None if weights.peepholes is None else weights.peepholes.chunk(3)
        if peepholes:
            admit, keep = admit + peepholes[0] * memory, keep + peepholes[2] * memory
        admit = gate(admit, self.clip)
        keep = 1 - admit if self.input_forget else gate(keep, self.clip)
        memory = keep * memory + admit * squash(candidate, self.clip)
        if peepholes:
            emit = emit + peepholes[1] * memory
        return gate(emit, self.clip) * squash_memory(memory), memory  # onnxruntime does not clip the cell state

    def fusable(self) -> bool:
        return not self.input_forget and self._is_plain("sigmoid", "tanh", "tanh")

    def fused(self, x: Tensor, state: State, weights: Weights) -> tuple[Tensor, ...]:
        by_onednn = onednn_lstm.takes(x) and not is_native(x, weights.hidden)
        if by_onednn and is_in_torch_dispatch_mode():
            return onednn_lstm.OneDnnLstm.apply(x, *_reordered(weights, _TORCH_LSTM_GATES), *state)
        if has_cudnn(x) or by_onednn:
            return _run(_KERNELS.lstm, x, [_as_layer(each) for each in state], weights, _TORCH_LSTM_GATES)
        projected = linear(x, weights.input.t(), weights.input_bias + weights.hidden_bias)
        states, memory = LstmLoop.apply(projected, weights.hidden, *state)
        return states[1:], states[-1], memory


def has_cudnn(x: Tensor) -> bool:
    """Traced, its kernels need a workspace that the compiler cannot size."""
    return x.is_cuda and not is_in_torch_dispatch_mode()


def _as_layer(state: Tensor) -> Tensor:
    return state.unsqueeze(0).contiguous()


def _run(kernel: Any, x: Tensor, state: Any, weights: Weights, gate_order: Sequence[int]) -> tuple[Tensor, ...]:
    # cuDNN and oneDNN keep what their backward passes need only in training mode.
    options = {"has_biases": True, "num_layers": 1, "dropout": 0.0, "bidirectional": False, "batch_first": False}
    y, *last = kernel(x, state, _reordered(weights, gate_order), train=torch.is_grad_enabled(), **options)
    return y, *(each.squeeze(0) for each in last)


def _reordered(weights: Weights, gate_order: Sequence[int]) -> list[Tensor]:
    tensors = weights.input, weights.hidden, weights.input_bias, weights.hidden_bias
    # cuDNN wants the weights in one block of memory. It would otherwise warn, and copy them again.
    gates = [each.reshape(len(gate_order), -1).unbind() for each in tensors]
    block = torch.cat([each[position] for each in gates for position in gate_order])
    parts = block.split([each.numel() for each in tensors])
    return [part.view(each.shape) for part, each in zip(parts, tensors, strict=True)]
