"""If, Loop, Scan and SequenceMap. Whatever follows from constants and shapes stays `Known`, so loops unroll."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from onnx import GraphProto, TensorProto, ValueInfoProto
from torch import Tensor

from onnxfit.graph.ir import Node
from onnxfit.graph.limits.declared import too_many_trips
from onnxfit.runtime.registry import (
    Ints,
    Kernel,
    Number,
    Operator,
    Raw,
    Reader,
    Subgraph,
    operator,
    read_number,
    read_raw,
    register,
)
from onnxfit.runtime.values import CPU, Known, Unsupported, Value, known, to_device, to_number, torch_dtype, untraced
from onnxfit.system.model_limits import granted_limits

_outer_trips = ContextVar("outer_trips", default=1)  # the product of the trips that the running loops are on


@operator("If")
def branch(condition: Number, *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Value, ...]:
    return tuple(then_branch() if condition else else_branch())


def loop(
    declared: GraphProto,
    trips: int | None = None,
    condition: bool | None = None,
    *carried: Value,
    body: Subgraph,
    device: torch.device,
) -> tuple[Value, ...]:
    """Run a Loop, whose body's signature is in `declared`.

    As in onnxruntime, the body's condition ends the loop even where the node has no condition of its own.
    """
    count = len(carried)
    still_true = _as_declared(True, declared.input[1])
    per_trip: list[list[Value]] = []
    keep_going = condition is None or condition
    while keep_going and (trips is None or len(per_trip) < trips):
        total_trips = _outer_trips.get() * (len(per_trip) + 1)
        if total_trips > granted_limits().max_loop_trips:
            raise too_many_trips("On these inputs, a loop of the model")
        token = _outer_trips.set(total_trips)
        try:
            body_condition, *results = body(_as_declared(len(per_trip), declared.input[0]), still_true, *carried)
        finally:
            _outer_trips.reset(token)
        carried = tuple(results[:count])
        per_trip.append(results[count:])
        keep_going = len(per_trip) != trips and to_number(body_condition)
    if not per_trip:
        return *carried, *(_empty_scan_output(output, device) for output in declared.output[1 + count :])
    return *carried, *(_stack(parts, 0, device) for parts in zip(*per_trip, strict=True))


def _fit_loop(node: Node) -> Kernel:
    """Build a Loop's kernel.

    Unlike other operators it needs the types that its body declares, which a `Subgraph` lacks.
    """
    if node.attributes.keys() != {"body"}:
        raise Unsupported("attributes other than one body")
    readers: list[Reader] = [read_number if position < 2 else read_raw for position in range(len(node.inputs))]
    return Kernel(partial(loop, node.attribute_protos[0].g), readers, frozenset({"device"}))


register(Operator("", "Loop", 1, _fit_loop))


def _as_declared(number: int, declared: ValueInfoProto) -> Known:
    """Shape the trip number or the condition as the body declares it: a scalar, or a vector of one."""
    return known([number] if declared.type.tensor_type.shape.dim else number)


def _empty_scan_output(declared: ValueInfoProto, device: torch.device) -> Tensor:
    """Make the scan output of a loop with no trips. As in onnxruntime, a dimension that the body leaves open is 0."""
    kind = declared.type.tensor_type
    shape = [0, *(max(dimension.dim_value, 0) for dimension in kind.shape.dim)]
    return torch.zeros(shape, dtype=torch_dtype(kind.elem_type or TensorProto.FLOAT), device=device)


@operator("Scan", since=9)
def scan(
    *inputs: Raw,
    body: Subgraph,
    num_scan_inputs: int,
    device: torch.device,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Value, ...]:
    count = len(inputs) - num_scan_inputs
    states, scanned = inputs[:count], inputs[count:]
    axes = [_setting_at(scan_input_axes, position) for position in range(num_scan_inputs)]
    slices = []
    for position, sequence in enumerate(scanned):
        steps = _split(sequence, partial(torch.unbind, dim=axes[position]))
        slices.append(_in_direction(steps, _setting_at(scan_input_directions, position)))
    per_step = []
    for step in zip(*slices, strict=True):
        results = body(*states, *step)
        states = tuple(results[:count])
        per_step.append(results[count:])
    outputs: list[Value] = []
    if not per_step:  # a step on zeros shows the shapes of the empty outputs
        empty = [to_device(sequence, device) for sequence in scanned]
        zeros = [sequence.sum(axis, dtype=sequence.dtype) for sequence, axis in zip(empty, axes, strict=True)]
        for position, sample in enumerate(body(*states, *zeros)[count:]):
            axis = _setting_at(scan_output_axes, position)
            outputs.append(to_device(sample, device).unsqueeze(axis).narrow(axis, 0, 0))
    for position, parts in enumerate(zip(*per_step, strict=True)):
        ordered = _in_direction(parts, _setting_at(scan_output_directions, position))
        outputs.append(_stack(ordered, _setting_at(scan_output_axes, position), device))
    return *states, *outputs


@operator("Scan", since=8)
def scan_each_row(
    lengths: Ints | None,
    *inputs: Tensor,
    body: Subgraph,
    num_scan_inputs: int,
    device: torch.device,
    directions: Sequence[int] = (),
) -> tuple[Value, ...]:
    """Run the Scan of opset 8, one row at a time.

    Every input and output has a batch axis, which the body does not see. Outputs past a row's length are zero.
    """
    count = len(inputs) - num_scan_inputs
    rows, steps = inputs[count].shape[:2]
    scan_row = partial(
        scan, body=body, num_scan_inputs=num_scan_inputs, device=device, scan_input_directions=directions
    )
    per_row = []
    for row, length in zip(range(rows), lengths or [steps] * rows, strict=True):
        states = [state[row] for state in inputs[:count]]
        sequences = [sequence[row].narrow(0, 0, length) for sequence in inputs[count:]]
        results = [to_device(result, device) for result in scan_row(*states, *sequences)]
        padded = [F.pad(output, [0, 0] * (output.dim() - 1) + [0, steps - length]) for output in results[count:]]
        per_row.append(results[:count] + padded)
    return tuple(torch.stack(output) for output in zip(*per_row, strict=True))


@operator("SequenceMap", since=17)
def sequence_map(
    sequence: Raw, *others: Raw, body: Subgraph, n_outputs: int, device: torch.device
) -> tuple[list[Tensor], ...]:
    """Run the body on each element. Further sequences are taken element by element, and further tensors whole."""
    first = _split(sequence, list)
    columns = [_split(other, list) if _is_sequence(other) else [other] * len(first) for other in others]
    results = [body(*arguments) for arguments in zip(first, *columns, strict=True)]
    return tuple([to_device(result[position], device) for result in results] for position in range(n_outputs))


def _is_sequence(value: Value) -> bool:
    return isinstance(value.value if isinstance(value, Known) else value, list)


def _setting_at(settings: Sequence[int], position: int) -> int:
    return settings[position] if settings else 0


def _in_direction(values: Sequence[Value], backwards: int) -> Sequence[Value]:
    return values[::-1] if backwards else values


def _split(whole: Value, split: Callable[[Any], Sequence[Tensor]]) -> Sequence[Value]:
    """Split a value into parts, which are `Known` if the whole is."""
    if not isinstance(whole, Known):
        return split(whole)
    with untraced():
        return [Known(part) for part in split(whole.on(CPU))]


def _stack(parts: Sequence[Value], axis: int, device: torch.device) -> Value:
    """Stack the parts. The result is `Known` if all of them are."""
    if not all(isinstance(part, Known) for part in parts):
        return torch.stack([to_device(part, device) for part in parts], axis)
    with untraced():
        return Known(torch.stack([to_device(part, CPU) for part in parts], axis))
