"""Settles which of a file's levels, scales and zero points may change, and which biases depend on them.

Exporters store equal tensors once, so one zero point may serve a whole model. A number may change only if everything
that reads it would follow.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from onnxfit.graph.ir import SHAPE_READERS, Node, Program
from onnxfit.graph.quantised.grids import are_powers_of_two
from onnxfit.graph.quantised.rounding import Range
from onnxfit.graph.quantised.tensors import StoredQuantised
from onnxfit.graph.roles import CARRIERS

_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


@dataclass(frozen=True)
class TiedBias:
    """An integer bias whose scale is that of its layer's input times that of its matrix, as integer kernels need."""

    bias: StoredQuantised
    input: Range | None  # None for a scale that never changes
    matrix: StoredQuantised


def settle(program: Program, ranges: list[Range], range_of: Mapping[str, Range]) -> list[TiedBias]:
    """Clear `writable` and `may_change` wherever they do not hold in this float form. Returns the tied biases."""
    tensors = {name: each for name, each in program.stored.items() if isinstance(each, StoredQuantised)}
    owners: list[Range | StoredQuantised] = [*tensors.values(), *ranges]
    claims = Counter(name for owner in owners for name in owner.zero.copies)
    claims.update(name for tensor in tensors.values() for name in tensor.scale.copies)
    for sharing in {id(each.sharing): each.sharing for each in ranges}.values():
        claims.update({name for each in sharing for name in each.scale.copies})
    claims.update(tensor.name for tensor in tensors.values())
    pinned = {name for name, count in claims.items() if count > 1} | _read_directly(program)

    biases = []
    for name, tensor in tensors.items():
        tensor.writable = tensor.writable and tensor.name not in pinned
        if tensor.source.dtype == np.int32:
            layers = [_tie(program, range_of, tensor, *use) for use in program.consumers.get(name, ())]
            biases += _tied(tensor, layers, pinned)

    for owner in owners:
        is_frozen = isinstance(owner, StoredQuantised) and not owner.writable
        owner.scale.may_change &= not is_frozen and pinned.isdisjoint(owner.scale.copies) and not _is_a_shift(owner)
        owner.zero.may_change &= owner.scale.may_change and pinned.isdisjoint(owner.zero.copies)
        owner.zero.may_change &= _has_one_for_each_scale(owner)
    return biases


def _read_directly(program: Program) -> set[str]:
    """Return the names that nodes of the float form read as they are in the file."""
    nodes = [node for node in program.graph.walk() if node.op_type not in SHAPE_READERS]
    return {*(name for node in nodes for name in node.inputs), *program.graph.outputs, *program.returned_by}


def _tie(
    program: Program, range_of: Mapping[str, Range], bias: StoredQuantised, node: Node, position: int
) -> TiedBias | None:
    """Find the layer that a node adds this bias to."""
    layer: Node | None = node
    if node.op_type == "Add":
        layer = program.producers.get(node.inputs[1 - position])
    elif position != 2:
        return None
    if layer is None or layer.op_type not in _PRODUCTS:
        return None
    matrix = program.stored.get(program.origin(layer.inputs[1], CARRIERS))
    if not isinstance(matrix, StoredQuantised):
        return None
    name = layer.inputs[0]
    while name not in range_of and (maker := program.producers.get(name)) and maker.op_type in CARRIERS:
        name = maker.inputs[0]
    return TiedBias(bias, range_of.get(name), matrix)


def _tied(bias: StoredQuantised, layers: list[TiedBias | None], pinned: set[str]) -> list[TiedBias]:
    """Return the bias's one tie. Where it cannot follow the scales that it depends on, pin those."""
    first = layers[0] if layers else None
    can_follow = bias.writable and bias.scale.may_change and pinned.isdisjoint(bias.scale.copies)
    if first and can_follow and all(each == first for each in layers) and _is_their_product(first):
        return [first]
    bias.scale.may_change = False
    if bias.source.read().any() or bias.scale.copies:
        pinned.update(bias.implied_by, _scales_of(each for each in layers if each and _is_their_product(each)))
    elif bias.implied_by:  # zeros suit every scale, for as long as they stay zeros
        bias.writable = False
    return []


def _is_their_product(tie: TiedBias) -> bool:
    own, of_matrix = (each.scale.values.astype(np.float64).reshape(-1) for each in (tie.bias, tie.matrix))
    if own.size != of_matrix.size or (tie.input and tie.input.scale.values.size > 1):
        return False
    if tie.input is None:  # then any one factor will do
        return bool(own.all() and of_matrix.all()) and np.allclose(own / of_matrix, own[0] / of_matrix[0], 1e-3, 0)
    return np.allclose(own, of_matrix * tie.input.scale.values.astype(np.float64).item(), 1e-3, 0)


def _scales_of(ties: Iterable[TiedBias]) -> list[str]:
    return [name for tie in ties for owner in (tie.input, tie.matrix) if owner for name in owner.scale.copies]


def _is_a_shift(owner: Range | StoredQuantised) -> bool:
    """Whether its scales are all powers of two. Quantisers also give 1 to a tensor of zeros, which means nothing."""
    if not are_powers_of_two(owner.scale.values):
        return False
    return isinstance(owner, Range) or (owner.source.dtype != np.int32 and bool(owner.centred_levels().any()))


def _has_one_for_each_scale(owner: Range | StoredQuantised) -> bool:
    is_packed = isinstance(owner, StoredQuantised) and owner.packing is not None
    return is_packed or owner.zero.values.size == owner.scale.values.size
