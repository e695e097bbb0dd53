"""One direction of a recurrent layer: a single step of it, and the fused kernel for all steps where there is one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from onnxfit.runtime.kernels.products import linear
from onnxfit.runtime.ops.activations import ACTIVATIONS_BY_NAME
from onnxfit.runtime.ops.recurrent import onednn_lstm
from onnxfit.runtime.ops.recurrent.loops import GruLoop, LstmLoop, RnnLoop, is_native
from onnxfit.runtime.values import Unsupported
from onnxfit.torch_internals.dispatch import in_dispatch_mode

CellState = tuple[Tensor, ...]  # the hidden state, then an LSTM's cell state
# torch's gates, as their places in ONNX's order.
_TORCH_GRU_GATES = (1, 0, 2)
_TORCH_LSTM_GATES = (0, 2, 3, 1)

# The defaults of each activation's alpha and beta. None stands where the standard and onnxruntime agree on none.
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
class GateActivation:
    """An activation function of a cell, with its alpha and beta. A `clip` bounds its input."""

    name: str
    settings: tuple[float, ...] = ()

    def __call__(self, x: Tensor, clip: float | None = None) -> Tensor:
        return ACTIVATIONS_BY_NAME[self.name](x if clip is None else x.clamp(-clip, clip), *self.settings)


def activations_of(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[GateActivation]:
    """Make a node's activations. Those that take an alpha or a beta use up these lists in turn."""
    parameter_lists = iter(alphas), iter(betas)
    return [_activation(name, parameter_lists) for name in names]


def _activation(name: str, parameter_lists: Sequence[Iterator[float]]) -> GateActivation:
    if name.lower() not in _DEFAULTS:
        raise Unsupported(f"the activation {name!r}")
    settings = []
    for parameters, default in zip(parameter_lists, _DEFAULTS[name.lower()], strict=False):
        setting = next(parameters, default)
        if setting is None:
            raise Unsupported(f"the activation {name} with its alpha or beta left out")
        settings.append(setting)
    return GateActivation(name.lower(), tuple(settings))


class CellWeights(NamedTuple):
    """The weights of one direction, with the gates in ONNX's order."""

    input: Tensor
    hidden: Tensor
    input_bias: Tensor
    hidden_bias: Tensor
    peepholes: Tensor | None


@dataclass(frozen=True)
class Cell:
    """The arithmetic of one direction of a recurrent layer."""

    activations: Sequence[GateActivation]
    clip: float | None

    def step(self, projected: Tensor, state: CellState, weights: CellWeights) -> CellState:
        """Compute the next state. `projected` is this time step's input, through the input weights and their bias."""
        raise NotImplementedError

    def fusable(self) -> bool:
        """Whether `fused` computes this cell, given that it has no peepholes."""
        raise NotImplementedError

    def fused(self, x: Tensor, state: CellState, weights: CellWeights) -> tuple[Tensor, ...]:
        """Run all time steps in one kernel. Returns every step's hidden state, then the last state."""
        raise NotImplementedError

    def _is_plain(self, *names: str) -> bool:
        """Whether it has exactly these activations, and no clipping."""
        return self.clip is None and tuple(each.name for each in self.activations) == names


@dataclass(frozen=True)
class RnnCell(Cell):
    """The cell of ONNX's RNN."""

    def step(self, projected: Tensor, state: CellState, weights: CellWeights) -> CellState:
        return (self.activations[0](projected + F.linear(state[0], weights.hidden, weights.hidden_bias), self.clip),)

    def fusable(self) -> bool:
        return self._is_plain("tanh") or self._is_plain("relu")

    def fused(self, x: Tensor, state: CellState, weights: CellWeights) -> tuple[Tensor, ...]:
        rectified = self._is_plain("relu")
        if has_cudnn(x):
            kernel = torch.rnn_relu if rectified else torch.rnn_tanh
            return _run_torch_layer(kernel, x, _as_layer(state[0]), weights, (0,))
        projected = linear(x, weights.input.t(), weights.input_bias + weights.hidden_bias)
        states = RnnLoop.apply(projected, weights.hidden, state[0], rectified)
        return states[1:], states[-1]


@dataclass(frozen=True)
class GruCell(Cell):
    """The cell of ONNX's GRU. Only the form with `linear_before_reset`, which is torch's, has a fused kernel."""

    linear_before_reset: bool

    def step(self, projected: Tensor, state: CellState, weights: CellWeights) -> CellState:
        (hidden,) = state
        gate_activation, candidate_activation = self.activations
        sizes = [2 * hidden.shape[-1], hidden.shape[-1]]
        gates, candidate = projected.split(sizes, -1)
        if self.linear_before_reset:
            from_hidden, recurrent = F.linear(hidden, weights.hidden, weights.hidden_bias).split(sizes, -1)
            update, reset = gate_activation(gates + from_hidden, self.clip).chunk(2, -1)
            recurrent = reset * recurrent
        else:
            for_gates, for_candidate = zip(weights.hidden.split(sizes), weights.hidden_bias.split(sizes), strict=True)
            update, reset = gate_activation(gates + F.linear(hidden, *for_gates), self.clip).chunk(2, -1)
            recurrent = F.linear(reset * hidden, *for_candidate)
        return ((1 - update) * candidate_activation(candidate + recurrent, self.clip) + update * hidden,)

    def fusable(self) -> bool:
        return self.linear_before_reset and self._is_plain("sigmoid", "tanh")

    def fused(self, x: Tensor, state: CellState, weights: CellWeights) -> tuple[Tensor, ...]:
        if has_cudnn(x):
            return _run_torch_layer(torch.gru, x, _as_layer(state[0]), weights, _TORCH_GRU_GATES)
        projected = linear(x, weights.input.t(), weights.input_bias)
        states = GruLoop.apply(projected, weights.hidden, state[0], weights.hidden_bias)
        return states[1:], states[-1]


@dataclass(frozen=True)
class LstmCell(Cell):
    """The cell of ONNX's LSTM. With `input_forget`, the forget gate is 1 minus the input gate."""

    input_forget: bool

    def step(self, projected: Tensor, state: CellState, weights: CellWeights) -> CellState:
        hidden, memory = state
        gate_activation, candidate_activation, output_activation = self.activations
        gates = projected + F.linear(hidden, weights.hidden, weights.hidden_bias)
        input_gate, output_gate, forget_gate, candidate = gates.chunk(4, -1)
        peepholes = None if weights.peepholes is None else weights.peepholes.chunk(3)
        if peepholes:
            input_gate = input_gate + peepholes[0] * memory
            forget_gate = forget_gate + peepholes[2] * memory
        input_gate = gate_activation(input_gate, self.clip)
        forget_gate = 1 - input_gate if self.input_forget else gate_activation(forget_gate, self.clip)
        memory = forget_gate * memory + input_gate * candidate_activation(candidate, self.clip)
        if peepholes:
            output_gate = output_gate + peepholes[1] * memory
        # onnxruntime does not clip the cell state.
        return gate_activation(output_gate, self.clip) * output_activation(memory), memory

    def fusable(self) -> bool:
        return not self.input_forget and self._is_plain("sigmoid", "tanh", "tanh")

    def fused(self, x: Tensor, state: CellState, weights: CellWeights) -> tuple[Tensor, ...]:
        by_onednn = onednn_lstm.takes(x) and not is_native(x, weights.hidden)
        if by_onednn and in_dispatch_mode():
            return onednn_lstm.OneDnnLstm.apply(x, *_reordered(weights, _TORCH_LSTM_GATES), *state)
        if has_cudnn(x) or by_onednn:
            return _run_torch_layer(torch.lstm, x, [_as_layer(each) for each in state], weights, _TORCH_LSTM_GATES)
        projected = linear(x, weights.input.t(), weights.input_bias + weights.hidden_bias)
        states, memory = LstmLoop.apply(projected, weights.hidden, *state)
        return states[1:], states[-1], memory


def has_cudnn(x: Tensor) -> bool:
    """Whether cuDNN runs this layer. In a trace it cannot, as the compiler cannot size its kernels' workspace."""
    return x.is_cuda and not in_dispatch_mode()


def _as_layer(state: Tensor) -> Tensor:
    return state.unsqueeze(0).contiguous()


def _run_torch_layer(
    kernel: Any, x: Tensor, state: Any, weights: CellWeights, gate_order: Sequence[int]
) -> tuple[Tensor, ...]:
    """Call the function behind `nn.RNN`, `nn.GRU` or `nn.LSTM`, for one layer and one direction."""
    # cuDNN and oneDNN keep what their backward passes need only in training mode.
    options = {"has_biases": True, "num_layers": 1, "dropout": 0.0, "bidirectional": False, "batch_first": False}
    y, *last = kernel(x, state, _reordered(weights, gate_order), train=torch.is_grad_enabled(), **options)
    return y, *(each.squeeze(0) for each in last)


def _reordered(weights: CellWeights, gate_order: Sequence[int]) -> list[Tensor]:
    """The weights and biases with their gates in torch's order."""
    tensors = weights.input, weights.hidden, weights.input_bias, weights.hidden_bias
    # cuDNN wants the weights in one block of memory. It would otherwise warn, and copy them again.
    gates = [each.reshape(len(gate_order), -1).unbind() for each in tensors]
    block = torch.cat([each[position] for each in gates for position in gate_order])
    parts = block.split([each.numel() for each in tensors])
    return [part.view(each.shape) for part, each in zip(parts, tensors, strict=True)]
