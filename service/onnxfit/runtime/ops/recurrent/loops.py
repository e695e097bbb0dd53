"""Runs the plain RNN, GRU and LSTM cells over all time steps, with their backward passes written out.

A loop holds only what one step needs from the step before. The rest (the input's product, the derivatives of the gates,
the weights' gradients) is computed for all steps at once. The gates are in ONNX's order, and a trace holds each loop as
one call; the `_*_outputs` functions allocate the results, which also gives a trace their shapes.

`projected` is the input through its weights and bias. `states` has the initial state, then one for each step. `grad_*`
is a gradient of the loss, and `d_*` a local derivative.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from onnxfit.runtime.kernels import native
from onnxfit.runtime.kernels.custom_ops import define_custom_op
from onnxfit.runtime.kernels.products import linear

aten = torch.ops.aten
_WORTH_BUILDING = 2**22  # multiplications. A smaller layer should not make a job wait for the compiler.


def is_native(sequence: Tensor, weight: Tensor) -> bool:
    """Whether the loops over these steps and rows, with this hidden weight, run in C++."""
    is_large = sequence.shape[:2].numel() * weight.numel() >= _WORTH_BUILDING
    return is_large and native.takes("recurrent", sequence, weight.shape[1])


class RnnLoop(torch.autograd.Function):
    """An RNN with tanh or ReLU. It gives the hidden states."""

    @staticmethod
    def forward(ctx: Any, projected: Tensor, weight: Tensor, initial: Tensor, use_relu: bool) -> Tensor:
        states = _RNN(projected, weight, initial, use_relu)
        ctx.save_for_backward(weight, states)
        ctx.use_relu = use_relu
        return states

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        weight, states = ctx.saved_tensors
        derivatives = (states[1:] > 0).to(states.dtype) if ctx.use_relu else 1 - states[1:].square()
        grad_gates, grad_states = _BACKWARD(grad_output, derivatives, None, weight)
        return grad_gates, _weight_gradient(ctx, grad_gates, states), grad_states[0], None


class GruLoop(torch.autograd.Function):
    """A GRU with `linear_before_reset`. It gives the hidden states."""

    @staticmethod
    def forward(ctx: Any, projected: Tensor, weight: Tensor, initial: Tensor, bias: Tensor) -> Tensor:
        states, gates, candidates = _GRU(projected, weight, initial, bias)
        ctx.save_for_backward(weight, states, gates, candidates)
        return states

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        weight, states, gates, candidates = ctx.saved_tensors
        update, reset, hidden_part = gates.chunk(3, 2)
        d_candidate = aten.tanh_backward(1 - update, candidates)
        d_update = aten.sigmoid_backward(states[:-1] - candidates, update)
        d_reset = aten.sigmoid_backward(d_candidate * hidden_part, reset)
        grad_gates, grad_states = _BACKWARD(
            grad_output, torch.cat([d_update, d_reset, d_candidate * reset], 2), update, weight
        )
        grad_projected = torch.cat([grad_gates[:, :, : 2 * states.shape[2]], d_candidate * grad_states[1:]], 2)
        return grad_projected, _weight_gradient(ctx, grad_gates, states), grad_states[0], grad_gates.sum((0, 1))


class LstmLoop(torch.autograd.Function):
    """An LSTM. It gives the hidden states, and the last cell state."""

    @staticmethod
    def forward(ctx: Any, projected: Tensor, weight: Tensor, initial: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
        states, cells, gates, tanh_cells = _LSTM(projected, weight, initial, cell)
        ctx.save_for_backward(weight, states, cells, gates, tanh_cells)
        return states, cells[-1].clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor, grad_cell: Tensor) -> tuple[Tensor | None, ...]:
        weight, states, *saved = ctx.saved_tensors
        grad_gates, grad_initial, grad_cell = _LSTM_BACKWARD(grad_output, grad_cell, weight, *saved)
        return grad_gates, _weight_gradient(ctx, grad_gates, states), grad_initial, grad_cell


def _weight_gradient(ctx: Any, grad_gates: Tensor, states: Tensor) -> Tensor | None:
    if not ctx.needs_input_grad[1]:
        return None
    return linear(grad_gates.flatten(0, 1).t(), states[:-1].flatten(0, 1))


def _rnn(projected: Tensor, weight: Tensor, initial: Tensor, use_relu: bool) -> Tensor:
    states = _empty_states(projected, initial)
    states[0] = initial
    if is_native(projected, weight):
        native.call("rnn", *projected.shape, use_relu, projected.contiguous(), native.panels(weight.t()), states)
        return states
    states[1:] = projected
    weight_t = weight.t().contiguous()
    activate = torch.relu_ if use_relu else torch.tanh_
    state = states[0]
    for next_state in states[1:]:
        state = activate(next_state.addmm_(state, weight_t))
    return states


def _gru(projected: Tensor, weight: Tensor, initial: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Run a GRU forward.

    Returns the states, gates and candidates. The third part of `gates` is what the reset gate multiplies.
    """
    states, gates, candidates = results = _gru_outputs(projected, weight, initial, bias)
    state = states[0].copy_(initial)
    if is_native(projected, weight):
        gates.copy_(bias)
        native.call("gru", *candidates.shape, projected.contiguous(), native.panels(weight.t()), *results)
        return results
    size = initial.shape[1]
    weight_t = weight.t().contiguous()
    update_and_reset, hidden_part = gates.split(2 * size, 2)
    torch.add(projected[:, :, : 2 * size], bias[: 2 * size], out=update_and_reset)
    hidden_part.copy_(bias[2 * size :])
    steps = zip(
        gates, update_and_reset, *gates.chunk(3, 2), projected[:, :, 2 * size :], candidates, states[1:], strict=True
    )
    for step_gates, sigmoids, update, reset, from_state, from_input, candidate, next_state in steps:
        step_gates.addmm_(state, weight_t)
        sigmoids.sigmoid_()
        torch.addcmul(from_input, reset, from_state, out=candidate).tanh_()
        state = torch.lerp(candidate, state, update, out=next_state)
    return results


def _backward(grad_output: Tensor, derivatives: Tensor, carry: Tensor | None, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Backpropagate through the steps of an RNN or a GRU. Returns the gradients of the gates and of the states.

    `derivatives` are those of a new state by its gates, and `carry` is its direct derivative by the old state.
    """
    grad_gates, grad_states = _backward_outputs(grad_output, derivatives, carry, weight)
    grad_states.copy_(grad_output)
    if is_native(derivatives, weight):
        sizes = *derivatives.shape[:2], grad_output.shape[2], derivatives.shape[2] // grad_output.shape[2]
        inputs = derivatives.contiguous(), None if carry is None else carry.contiguous(), native.panels(weight)
        native.call("recurrent_backward", *sizes, *inputs, grad_gates, grad_states)
        return grad_gates, grad_states
    by_gate = (-1, grad_output.shape[2])
    step_grads, broadcast_grads = grad_states.unbind(), grad_states.unsqueeze(2).unbind()
    factors = derivatives.unflatten(2, by_gate).unbind()
    products = grad_gates.unflatten(2, by_gate).unbind()
    flat = grad_gates.unbind()
    for step in reversed(range(len(derivatives))):
        torch.mul(factors[step], broadcast_grads[step + 1], out=products[step])
        step_grads[step].addmm_(flat[step], weight)
        if carry is not None:
            step_grads[step].addcmul_(carry[step], step_grads[step + 1])
    return grad_gates, grad_states


def _lstm(projected: Tensor, weight: Tensor, initial: Tensor, cell: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Run an LSTM forward.

    Returns the hidden states, the cell states, the gates, and the tanh of the new cell states.
    """
    states, cells, gates, tanh_cells = results = _lstm_outputs(projected, weight, initial, cell)
    state, cell = states[0].copy_(initial), cells[0].copy_(cell)
    if is_native(projected, weight):
        native.call("lstm", *tanh_cells.shape, projected.contiguous(), native.panels(weight.t()), *results)
        return results
    weight_t = weight.t().contiguous()
    sigmoids = gates[:, :, : 3 * initial.shape[1]]
    gate_steps = zip(*gates.chunk(4, 2), strict=True)
    steps = zip(projected, gates, sigmoids, gate_steps, cells[1:], tanh_cells, states[1:], strict=True)
    for from_input, step_gates, step_sigmoids, each_gate, next_cell, tanh_cell, next_state in steps:
        input_gate, output_gate, forget_gate, candidate = each_gate
        torch.addmm(from_input, state, weight_t, out=step_gates)
        step_sigmoids.sigmoid_()
        cell = torch.mul(forget_gate, cell, out=next_cell).addcmul_(input_gate, candidate.tanh_())
        state = torch.mul(output_gate, torch.tanh(cell, out=tanh_cell), out=next_state)
    return results


def _lstm_backward(
    grad_output: Tensor, grad_last_cell: Tensor, weight: Tensor, cells: Tensor, gates: Tensor, tanh_cells: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Backpropagate through the steps of an LSTM. Returns the gradients of the gates and of both initial states."""
    grad_gates, grad_state, grad_cell = results = _lstm_backward_outputs(
        grad_output, grad_last_cell, weight, cells, gates, tanh_cells
    )
    grad_state.copy_(grad_output[-1])
    grad_cell.copy_(grad_last_cell)
    if is_native(gates, weight):
        saved = (tensor.contiguous() for tensor in (cells, gates, tanh_cells))
        native.call(
            "lstm_backward", *tanh_cells.shape, grad_output.contiguous(), native.panels(weight), *saved, *results
        )
        return results
    # `grad_gates` first gets the local derivatives of all steps. The loop then multiplies each step's gradient in.
    input_gate, output_gate, forget_gate, candidate = gates.chunk(4, 2)
    d_input, d_output, d_forget, d_candidate = grad_gates.chunk(4, 2)
    aten.sigmoid_backward(candidate, input_gate, grad_input=d_input)
    aten.sigmoid_backward(tanh_cells, output_gate, grad_input=d_output)
    aten.sigmoid_backward(cells[:-1], forget_gate, grad_input=d_forget)
    aten.tanh_backward(input_gate, candidate, grad_input=d_candidate)
    last_two = grad_gates.unflatten(2, (4, -1))[:, :, 2:]  # the forget gate and the candidate
    for_both = grad_cell.unsqueeze(1)  # a view, so it follows the updates in the loop
    d_cells = aten.tanh_backward(output_gate, tanh_cells)
    steps = zip(grad_output[:-1], grad_gates, d_input, d_output, last_two, forget_gate, d_cells, strict=True)
    for direct, step_gates, grad_input_gate, grad_output_gate, grad_last_two, forget, d_cell in reversed(list(steps)):
        grad_input_gate.mul_(grad_cell.addcmul_(grad_state, d_cell))
        grad_output_gate.mul_(grad_state)
        grad_last_two.mul_(for_both)
        grad_cell.mul_(forget)
        torch.addmm(direct, step_gates, weight, out=grad_state)
    return results


def _empty_states(projected: Tensor, initial: Tensor) -> Tensor:
    return projected.new_empty(len(projected) + 1, *initial.shape)


def _empty(*like: Tensor) -> Any:
    return tuple(tensor.new_empty(tensor.shape) for tensor in like)


def _gru_outputs(projected: Tensor, _weight: Tensor, initial: Tensor, _bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    states = _empty_states(projected, initial)
    return _empty(states, projected, states[1:])


def _backward_outputs(grad_output: Tensor, derivatives: Tensor, *_: Tensor | None) -> tuple[Tensor, Tensor]:
    return _empty(derivatives, grad_output)


def _lstm_outputs(
    projected: Tensor, _weight: Tensor, initial: Tensor, _cell: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    states = _empty_states(projected, initial)
    return _empty(states, states, projected, states[1:])


def _lstm_backward_outputs(
    _grad_output: Tensor, grad_cell: Tensor, _weight: Tensor, _cells: Tensor, gates: Tensor, _tanh_cells: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    return _empty(gates, grad_cell, grad_cell)


_RNN = define_custom_op("rnn", _rnn, lambda projected, _weight, initial, _use_relu: _empty_states(projected, initial))
_GRU = define_custom_op("gru", _gru, _gru_outputs)
_BACKWARD = define_custom_op("recurrent_backward", _backward, _backward_outputs)
_LSTM = define_custom_op("lstm", _lstm, _lstm_outputs)
_LSTM_BACKWARD = define_custom_op("lstm_backward", _lstm_backward, _lstm_backward_outputs)
