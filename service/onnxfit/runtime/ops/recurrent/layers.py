"""RNN, GRU and LSTM: their layouts, directions and sequence lengths. Half precision is computed in single."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from onnxfit.graph.ir import Node
from onnxfit.runtime.kernels.custom_ops import custom_ops_allowed, is_exporting
from onnxfit.runtime.ops.layout import reverse_sequence
from onnxfit.runtime.ops.recurrent.cells import (
    Cell,
    CellState,
    CellWeights,
    GateActivation,
    GruCell,
    LstmCell,
    RnnCell,
    activations_of,
    has_cudnn,
)
from onnxfit.runtime.registry import Raw, operator
from onnxfit.runtime.rows import is_mapped, on_all_rows
from onnxfit.runtime.values import Known, Unsupported, Value, to_device, widened
from onnxfit.torch_internals.dispatch import autocast_disabled

_BACKWARDS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}

_GATES: dict[type[Cell], int] = {RnnCell: 1, GruCell: 3, LstmCell: 4}
_DEFAULT_ACTIVATIONS = {"RNN": ["tanh"], "GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}


@operator("RNN", since=7)
def rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Raw = None,
    initial_h: Tensor | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> tuple[Tensor, ...]:
    names = activations[: len(_directions(direction))]  # the standard's default has two, whatever the direction
    cells = _cells(
        partial(RnnCell, clip=clip), direction, _DEFAULT_ACTIVATIONS["RNN"], names, activation_alpha, activation_beta
    )
    # Past a row's length the fused kernel would go on, and an unbounded state could overflow there.
    bounded = all(name.lower() == "tanh" for name in names)
    return _layer(cells, x, (w, r, bias, None), lengths, [initial_h], direction, layout, fuse_padded=bounded)


@operator("GRU", since=7)
def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Raw = None,
    initial_h: Tensor | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> tuple[Tensor, ...]:
    cell = partial(GruCell, clip=clip, linear_before_reset=bool(linear_before_reset))
    cells = _cells(cell, direction, _DEFAULT_ACTIVATIONS["GRU"], activations, activation_alpha, activation_beta)
    return _layer(cells, x, (w, r, bias, None), lengths, [initial_h], direction, layout, fuse_padded=True)


@operator("LSTM", since=7)
def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Raw = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
    used: list[bool],
) -> tuple[Tensor, ...]:
    cell = partial(LstmCell, clip=clip, input_forget=bool(input_forget))
    cells = _cells(cell, direction, _DEFAULT_ACTIVATIONS["LSTM"], activations, activation_alpha, activation_beta)
    # The fused kernel gives the cell state after the last step only, not at each row's own length.
    stored, initial = (w, r, bias, peepholes), [initial_h, initial_c]
    return _layer(cells, x, stored, lengths, initial, direction, layout, fuse_padded=not any(used[2:]))


def is_recurrent(node: Node) -> bool:
    return not node.domain and node.op_type in _DEFAULT_ACTIVATIONS


def _directions(direction: str) -> tuple[bool, ...]:
    """For each direction of a layer, whether it runs backwards."""
    if direction not in _BACKWARDS:
        raise Unsupported(f"the direction {direction!r}")
    return _BACKWARDS[direction]


def _cells(
    cell: Callable[[list[GateActivation]], Cell],
    direction: str,
    defaults: list[str],
    names: Sequence[str],
    alphas: Sequence[float],
    betas: Sequence[float],
) -> list[Cell]:
    """Make a cell for each direction, with its share of the node's activations."""
    count, size = len(_directions(direction)), len(defaults)
    functions = activations_of(names or defaults * count, alphas, betas)
    if len(functions) != size * count:
        raise Unsupported(f"{len(functions)} activations where {size * count} are needed")
    return [cell(functions[at * size : (at + 1) * size]) for at in range(count)]


def _layer(
    cells: Sequence[Cell],
    x: Tensor,
    stored: tuple[Tensor, Tensor, Tensor | None, Tensor | None],
    given_lengths: Value,
    initial: Sequence[Tensor | None],
    direction: str,
    layout: int,
    *,
    fuse_padded: bool,
) -> tuple[Tensor, ...]:
    """Run every direction, and return ONNX's outputs: all hidden states, then the last state.

    `stored` holds W, R, the biases and the peepholes. `fuse_padded` is whether the fused kernel may run past a row's
    length.
    """
    dtype = x.dtype
    x = widened(x)
    if layout:  # the batch comes first
        x = x.transpose(0, 1)
        initial = [None if each is None else each.transpose(0, 1) for each in initial]
    steps, rows = x.shape[:2]
    all_full = isinstance(given_lengths, Known) and set(given_lengths.python()) == {steps}
    lengths = None if given_lengths is None or all_full else to_device(given_lengths, x.device).long()
    per_direction = []
    for at, (cell, backwards) in enumerate(zip(cells, _directions(direction), strict=True)):
        weights = _weights(at, *stored)
        zeros = torch.zeros(rows, weights.hidden.shape[1], dtype=x.dtype, device=x.device)
        state = tuple(zeros if each is None else _of_direction(each, at) for each in initial)
        fuse = cell.fusable() and weights.peepholes is None and (lengths is None or fuse_padded)
        _check_fit(x, state, weights, _GATES[type(cell)])
        if backwards:
            y, *last = _run_direction(cell, _reversed(x, lengths), state, weights, lengths, fuse)
            y = _reversed(y, lengths)
        else:
            y, *last = _run_direction(cell, x, state, weights, lengths, fuse)
        per_direction.append((y, *last))
    y, *last = (_stacked(each).to(dtype) for each in zip(*per_direction, strict=True))
    if layout:
        return y.permute(2, 0, 1, 3), *(each.transpose(0, 1) for each in last)
    return y, *last


def _stacked(directions: Sequence[Tensor]) -> Tensor:
    return torch.stack(list(directions), -3) if len(directions) > 1 else directions[0].unsqueeze(-3)


def _of_direction(stacked: Tensor, direction: int) -> Tensor:
    """One direction's part of a weight or a state."""
    if (len(stacked), direction) == (1, 0):
        return widened(stacked.squeeze(0))  # indexing would cost a copy in the backward pass
    return widened(stacked[direction])


def _weights(direction: int, w: Tensor, r: Tensor, bias: Tensor | None, peepholes: Tensor | None) -> CellWeights:
    w, r = _of_direction(w, direction), _of_direction(r, direction)
    biases = torch.zeros(2 * len(w), dtype=w.dtype, device=w.device) if bias is None else _of_direction(bias, direction)
    input_bias, hidden_bias = biases.chunk(2)
    if peepholes is not None:
        peepholes = _of_direction(peepholes, direction)
    return CellWeights(w, r, input_bias, hidden_bias, peepholes)


def _check_fit(x: Tensor, state: CellState, weights: CellWeights, gates: int) -> None:
    """Check that shapes and types agree, since the fused kernels do not."""
    size = weights.hidden.shape[-1]
    wanted = [(gates * size, x.shape[2]), (gates * size, size), (gates * size,), (gates * size,)]
    tensors = [*weights[:4], *state]
    if x.ndim != 3 or [each.shape for each in tensors] != wanted + [(x.shape[1], size)] * len(state):
        raise ValueError("the shapes of the input, the weights and the first state do not fit together")
    if any(each.dtype != x.dtype for each in tensors):
        raise ValueError("the types of the input, the weights and the first state do not fit together")


def _reversed(x: Tensor, lengths: Tensor | None) -> Tensor:
    """Reverse each row in time, up to its length. Its padding stays at the end."""
    return x.flip(0) if lengths is None else reverse_sequence(x, lengths)


def _run_direction(
    cell: Cell, x: Tensor, state: CellState, weights: CellWeights, lengths: Tensor | None, fuse: bool
) -> CellState:
    """Run one direction. Returns all hidden states, then the last state.

    As in onnxruntime, the last state of a row of length 0 is zero.
    """
    fuse = fuse and not is_exporting() and not any(map(is_mapped, weights))
    fuse = fuse and (custom_ops_allowed() or any(map(is_mapped, (x, *state))))  # `_fused` then leaves the vmap
    if fuse and is_mapped(x) and len(x) == 1:  # a streaming model's single step is quicker as plain arithmetic
        fuse = False
    if lengths is None:
        if fuse:
            return _fused(cell, x, state, weights)
        return _step_by_step(cell, x, state, weights, None)
    in_length = (torch.arange(len(x), device=x.device).unsqueeze(1) < lengths).unsqueeze(2)
    x = torch.where(in_length, x, 0)
    if fuse:
        y, *last = _fused(cell, x, state, weights)
        # The kernel has run to the end of the padding, so take each row's hidden state at its own length.
        last[0] = y.gather(0, (lengths - 1).clamp(min=0).reshape(1, -1, 1).expand(1, *y.shape[1:]))[0]
    else:
        y, *last = _step_by_step(cell, x, state, weights, in_length)
    return torch.where(in_length, y, 0), *(torch.where(in_length[0], each, 0) for each in last)


def _fused(cell: Cell, x: Tensor, state: CellState, weights: CellWeights) -> CellState:
    def run(x: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        # Autocast gives cuDNN's layers fp16 whichever type it is set to, and only a job in fp16 scales its loss.
        may_cast = has_cudnn(x) and torch.get_autocast_dtype("cuda") == torch.float16
        with nullcontext() if may_cast else autocast_disabled():
            return cell.fused(x, state, weights)

    axes = [1] + [0] * len(state)
    return on_all_rows(run, [x, *state], axes, axes)


def _step_by_step(cell: Cell, x: Tensor, state: CellState, weights: CellWeights, in_length: Tensor | None) -> CellState:
    """Loop over the time steps. A row keeps its state wherever `in_length` is false."""
    hidden = []
    for at, projected in enumerate(F.linear(x, weights.input, weights.input_bias).unbind()):
        new = cell.step(projected, state, weights)
        if in_length is not None:
            new = tuple(torch.where(in_length[at], *pair) for pair in zip(new, state, strict=True))
        state = new
        hidden.append(state[0])
    return torch.stack(hidden), *state
