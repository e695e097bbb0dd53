"""The plain cells over all time steps, with their backward passes written out.

A loop holds only what one step needs from the step before. The rest (the input's product, the slopes of the gates, the
weights' gradients) is computed for all steps at once. The gates are in ONNX's order, and a trace holds each loop as one
call. `projected` is the input through its weights and bias; `states` has the first state, then one for each step.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from onnxfit.runtime.kernels import native
from onnxfit.runtime.kernels.custom_ops import whole_kernel
from onnxfit.runtime.kernels.products import linear

aten = torch.ops.aten
_WORTH_BUILDING = 2**22  # multiplications. A smaller layer should not make a job wait for the compiler.


def is_native(sequence: Tensor, weight: Tensor) -> bool:
    """Whether the loops over these steps and rows, with this hidden weight, run in C++."""
    return sequence.shape[:2].numel() * weight.numel() >= _WORTH_BUILDING and native.takes(sequence, weight.shape[1])


class RnnLoop(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, projected: Tensor, weight: Tensor, first: Tensor, rectified: bool) -> Tensor:
        states = _RNN(projected, weight, first, rectified)
        ctx.save_for_backward(weight, states)
        ctx.rectified = rectified
        return states

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, given: Tensor) -> tuple[Tensor | None, ...]:
        weight, states = ctx.saved_tensors
        gains = (states[1:] > 0).to(states.dtype) if ctx.rectified else 1 - states[1:].square()
        of_gates, of_states = _BACK(given, gains, None, weight)
        return of_gates, _of_weight(ctx, of_gates, states), of_states[0], None


class GruLoop(torch.autograd.Function):
    """With `linear_before_reset`."""

    @staticmethod
    def forward(ctx: Any, projected: Tensor, weight: Tensor, first: Tensor, bias: Tensor) -> Tensor:
        states, gates, candidates = _GRU(projected, weight, first, bias)
        ctx.save_for_backward(weight, states, gates, candidates)
        return states

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, given: Tensor) -> tuple[Tensor | None, ...]:
        weight, states, gates, candidates = ctx.saved_tensors
        update, reset, recalled = gates.chunk(3, 2)
        to_candidate = aten.tanh_backward(1 - update, candidates)
        to_update = aten.sigmoid_backward(states[:-1] - candidates, update)
        to_reset = aten.sigmoid_backward(to_candidate * recalled, reset)
        of_gates, of_states = _BACK(given, torch.cat([to_update, to_reset, to_candidate * reset], 2), update, weight)
        of_projected = torch.cat([of_gates[:, :, : 2 * states.shape[2]], to_candidate * of_states[1:]], 2)
        return of_projected, _of_weight(ctx, of_gates, states), of_states[0], of_gates.sum((0, 1))


class LstmLoop(torch.autograd.Function):
    """It gives the hidden states, and the last cell state."""

    @staticmethod
    def forward(ctx: Any, projected: Tensor, weight: Tensor, first: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        states, memories, gates, squashed = _LSTM(projected, weight, first, memory)
        ctx.save_for_backward(weight, states, memories, gates, squashed)
        return states, memories[-1].clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, given: Tensor, of_memory: Tensor) -> tuple[Tensor | None, ...]:
        weight, states, *kept = ctx.saved_tensors
        of_gates, of_first, of_memory = _LSTM_BACK(given, of_memory, weight, *kept)
        return of_gates, _of_weight(ctx, of_gates, states), of_first, of_memory


def _of_weight(ctx: Any, of_gates: Tensor, states: Tensor) -> Tensor | None:
    return linear(of_gates.flatten(0, 1).t(), states[:-1].flatten(0, 1)) if ctx.needs_input_grad[1] else None


def _rnn(projected: Tensor, weight: Tensor, first: Tensor, rectified: bool) -> Tensor:
    states = _empty_states(projected, first)
    states[0] = first
    if is_native(projected, weight):
        native.call("rnn", *projected.shape, rectified, projected.contiguous(), native.panels(weight.t()), states)
        return states
    states[1:] = projected
    across, activate, state = weight.t().contiguous(), torch.relu_ if rectified else torch.tanh_, states[0]
    for following in states[1:]:
        state = activate(following.addmm_(state, across))
    return states


def _gru(projected: Tensor, weight: Tensor, first: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The third part of `gates` is what the reset gate multiplies."""
    states, gates, candidates = results = _gru_outline(projected, weight, first, bias)
    state = states[0].copy_(first)
    if is_native(projected, weight):
        gates.copy_(bias)
        native.call("gru", *candidates.shape, projected.contiguous(), native.panels(weight.t()), *results)
        return results
    size, across = first.shape[1], weight.t().contiguous()
    both, recalled = gates.split(2 * size, 2)
    torch.add(projected[:, :, : 2 * size], bias[: 2 * size], out=both)
    recalled.copy_(bias[2 * size :])
    steps = zip(gates, both, *gates.chunk(3, 2), projected[:, :, 2 * size :], candidates, states[1:], strict=True)
    for every, sigmoids, update, reset, from_state, from_input, candidate, following in steps:
        every.addmm_(state, across)
        sigmoids.sigmoid_()
        torch.addcmul(from_input, reset, from_state, out=candidate).tanh_()
        state = torch.lerp(candidate, state, update, out=following)
    return results


def _back(given: Tensor, gains: Tensor, kept: Tensor | None, weight: Tensor) -> tuple[Tensor, Tensor]:
    """For RNN and GRU. `gains` are a new state's slopes by its gates, and `kept` its direct slope by the old state."""
    of_gates, of_states = _back_outline(given, gains, kept, weight)
    of_states.copy_(given)
    if is_native(gains, weight):
        sizes = *gains.shape[:2], given.shape[2], gains.shape[2] // given.shape[2]
        inputs = gains.contiguous(), None if kept is None else kept.contiguous(), native.panels(weight)
        native.call("recurrent_backward", *sizes, *inputs, of_gates, of_states)
        return of_gates, of_states
    by_gate = (-1, given.shape[2])
    slopes, widened = of_states.unbind(), of_states.unsqueeze(2).unbind()
    factors, products, flat = (
        each.unbind() for each in (gains.unflatten(2, by_gate), of_gates.unflatten(2, by_gate), of_gates)
    )
    for at in reversed(range(len(gains))):
        torch.mul(factors[at], widened[at + 1], out=products[at])
        slopes[at].addmm_(flat[at], weight)
        if kept is not None:
            slopes[at].addcmul_(kept[at], slopes[at + 1])
    return of_gates, of_states


def _lstm(projected: Tensor, weight: Tensor, first: Tensor, memory: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    states, memories, gates, squashed = results = _lstm_outline(projected, weight, first, memory)
    state, memory = states[0].copy_(first), memories[0].copy_(memory)
    if is_native(projected, weight):
        native.call("lstm", *squashed.shape, projected.contiguous(), native.panels(weight.t()), *results)
        return results
    across, sigmoids = weight.t().contiguous(), gates[:, :, : 3 * first.shape[1]]
    steps = zip(projected, gates, sigmoids, *gates.chunk(4, 2), memories[1:], squashed, states[1:], strict=True)
    for from_input, every, three, admit, emit, keep, candidate, next_memory, shown, following in steps:
        torch.addmm(from_input, state, across, out=every)
        three.sigmoid_()
        memory = torch.mul(keep, memory, out=next_memory).addcmul_(admit, candidate.tanh_())
        state = torch.mul(emit, torch.tanh(memory, out=shown), out=following)
    return results


def _lstm_back(
    given: Tensor, of_last_memory: Tensor, weight: Tensor, memories: Tensor, gates: Tensor, squashed: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    of_gates, of_state, of_memory = results = _lstm_back_outline(
        given, of_last_memory, weight, memories, gates, squashed
    )
    of_state.copy_(given[-1])
    of_memory.copy_(of_last_memory)
    if is_native(gates, weight):
        saved = (each.contiguous() for each in (memories, gates, squashed))
        native.call("lstm_backward", *squashed.shape, given.contiguous(), native.panels(weight), *saved, *results)
        return results
    admit, emit, keep, candidate = gates.chunk(4, 2)
    to_admit, to_emit, to_keep, to_candidate = of_gates.chunk(4, 2)
    aten.sigmoid_backward(candidate, admit, grad_input=to_admit)
    aten.sigmoid_backward(squashed, emit, grad_input=to_emit)
    aten.sigmoid_backward(memories[:-1], keep, grad_input=to_keep)
    aten.tanh_backward(admit, candidate, grad_input=to_candidate)
    last_two, for_both = of_gates.unflatten(2, (4, -1))[:, :, 2:], of_memory.unsqueeze(1)
    steps = zip(
        given[:-1], of_gates, to_admit, to_emit, last_two, keep, aten.tanh_backward(emit, squashed), strict=True
    )
    for direct, every, of_admit, of_emit, of_last_two, kept, to_memory in reversed(list(steps)):
        of_admit.mul_(of_memory.addcmul_(of_state, to_memory))
        of_emit.mul_(of_state)
        of_last_two.mul_(for_both)
        of_memory.mul_(kept)
        torch.addmm(direct, every, weight, out=of_state)
    return results


def _empty_states(projected: Tensor, first: Tensor) -> Tensor:
    return projected.new_empty(len(projected) + 1, *first.shape)


def _empty(*like: Tensor) -> Any:
    return tuple(each.new_empty(each.shape) for each in like)


def _gru_outline(projected: Tensor, _weight: Tensor, first: Tensor, _bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    states = _empty_states(projected, first)
    return _empty(states, projected, states[1:])


def _back_outline(given: Tensor, gains: Tensor, *_: Tensor | None) -> tuple[Tensor, Tensor]:
    return _empty(gains, given)


def _lstm_outline(
    projected: Tensor, _weight: Tensor, first: Tensor, _memory: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    states = _empty_states(projected, first)
    return _empty(states, states, projected, states[1:])


def _lstm_back_outline(
    _given: Tensor, of_memory: Tensor, _weight: Tensor, _memories: Tensor, gates: Tensor, _squashed: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    return _empty(gates, of_memory, of_memory)


_RNN = whole_kernel("rnn", _rnn, lambda projected, _weight, first, _rectified: _empty_states(projected, first))
_GRU = whole_kernel("gru", _gru, _gru_outline)
_BACK = whole_kernel("recurrent_backward", _back, _back_outline)
_LSTM = whole_kernel("lstm", _lstm, _lstm_outline)
_LSTM_BACK = whole_kernel("lstm_backward", _lstm_back, _lstm_back_outline)
