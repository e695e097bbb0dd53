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
    """As in onnxruntime, the body's condition ends the loop even where the node has no condition of its own."""
    count = len(carried)
    still_true = _as_declared(True, declared.input[1])
    per_trip: list[list[Value]] = []
    going_on = condition is None or condition
    while going_on and (trips is None or len(per_trip) < trips):
        if (made := _outer_trips.get() * (len(per_trip) + 1)) > granted_limits().max_loop_trips:
            raise too_many_trips("On these inputs, a loop of the model")
        outside = _outer_trips.set(made)
        try:
            verdict, *results = body(_as_declared(len(per_trip), declared.input[0]), still_true, *carried)
        finally:
            _outer_trips.reset(outside)
        carried = tuple(results[:count])
        per_trip.append(results[count:])
        going_on = len(per_trip) != trips and to_number(verdict)
    if not per_trip:
        return *carried, *(_without_trips(each, device) for each in declared.output[1 + count :])
    return *carried, *(_stacked(each, 0, device) for each in zip(*per_trip, strict=True))


def _fit_loop(node: Node) -> Kernel:
    """Loop alone needs the types that its body declares, which a `Subgraph` does not have."""
    if node.attributes.keys() != {"body"}:
        raise Unsupported("attributes other than one body")
    readers: list[Reader] = [read_number if position < 2 else read_raw for position in range(len(node.inputs))]
    return Kernel(partial(loop, node.attribute_protos[0].g), readers, frozenset({"device"}))


register(Operator("", "Loop", 1, _fit_loop))


def _as_declared(number: int, declared: ValueInfoProto) -> Known:
    """A body may take its trip number and its condition as scalars, or as vectors of one."""
    return known([number] if declared.type.tensor_type.shape.dim else number)


def _without_trips(declared: ValueInfoProto, device: torch.device) -> Tensor:
    """An empty scan output. As in onnxruntime, a dimension that the body leaves open is 0."""
    kind = declared.type.tensor_type
    shape = [0, *(max(each.dim_value, 0) for each in kind.shape.dim)]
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
    axes = [_entry(scan_input_axes, at) for at in range(num_scan_inputs)]
    slices = [
        _directed(_parts(each, partial(torch.unbind, dim=axes[at])), _entry(scan_input_directions, at))
        for at, each in enumerate(scanned)
    ]
    per_step = []
    for step in zip(*slices, strict=True):
        results = body(*states, *step)
        states = tuple(results[:count])
        per_step.append(results[count:])
    if not per_step:  # a step on zeros shows the shapes of the empty outputs
        zeros = [to_device(each, device) for each in scanned]
        zeros = [each.sum(axis, dtype=each.dtype) for each, axis in zip(zeros, axes, strict=True)]
        samples = [
            (to_device(each, device), _entry(scan_output_axes, at))
            for at, each in enumerate(body(*states, *zeros)[count:])
        ]
        return *states, *(each.unsqueeze(axis).narrow(axis, 0, 0) for each, axis in samples)
    return *states, *(
        _stacked(_directed(each, _entry(scan_output_directions, at)), _entry(scan_output_axes, at), device)
        for at, each in enumerate(zip(*per_step, strict=True))
    )


@operator("Scan", since=8)
def scan_each_row(
    lengths: Ints | None,
    *inputs: Tensor,
    body: Subgraph,
    num_scan_inputs: int,
    device: torch.device,
    directions: Sequence[int] = (),
) -> tuple[Value, ...]:
    """Every input and output has a batch axis, which the body does not see. Outputs past a row's length are zero."""
    count = len(inputs) - num_scan_inputs
    rows, steps = inputs[count].shape[:2]
    scan_row = partial(
        scan, body=body, num_scan_inputs=num_scan_inputs, device=device, scan_input_directions=directions
    )
    per_row = []
    for row, length in zip(range(rows), lengths or [steps] * rows, strict=True):
        found = scan_row(
            *(each[row] for each in inputs[:count]), *(each[row].narrow(0, 0, length) for each in inputs[count:])
        )
        results = [to_device(each, device) for each in found]
        padded = [F.pad(each, [0, 0] * (each.dim() - 1) + [0, steps - length]) for each in results[count:]]
        per_row.append(results[:count] + padded)
    return tuple(torch.stack(each) for each in zip(*per_row, strict=True))


@operator("SequenceMap", since=17)
def sequence_map(
    sequence: Raw, *others: Raw, body: Subgraph, n_outputs: int, device: torch.device
) -> tuple[list[Tensor], ...]:
    """Further sequences are taken element by element, and further tensors whole."""
    first = _parts(sequence, list)
    columns = [_parts(each, list) if _is_sequence(each) else [each] * len(first) for each in others]
    results = [body(*arguments) for arguments in zip(first, *columns, strict=True)]
    return tuple([to_device(each[at], device) for each in results] for at in range(n_outputs))


def _is_sequence(value: Value) -> bool:
    return isinstance(value.value if isinstance(value, Known) else value, list)


def _entry(settings: Sequence[int], position: int) -> int:
    return settings[position] if settings else 0


def _directed(values: Sequence[Value], backwards: int) -> Sequence[Value]:
    return values[::-1] if backwards else values


def _parts(whole: Value, split: Callable[[Any], Sequence[Tensor]]) -> Sequence[Value]:
    if not isinstance(whole, Known):
        return split(whole)
    with untraced():
        return [Known(each) for each in split(whole.on(CPU))]


def _stacked(parts: Sequence[Value], axis: int, device: torch.device) -> Value:
    if not all(isinstance(each, Known) for each in parts):
        return torch.stack([to_device(each, device) for each in parts], axis)
    with untraced():
        return Known(torch.stack([to_device(each, CPU) for each in parts], axis))
