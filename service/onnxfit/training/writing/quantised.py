"""Turns a job's float weights and ranges into the levels, scales and zero points that its file stores."""

from collections.abc import Mapping

import numpy as np

from onnxfit.graph.quantised.grids import Quantised
from onnxfit.graph.quantised.ownership import TiedBias
from onnxfit.graph.quantised.tensors import StoredQuantised
from onnxfit.graph.stored import Array
from onnxfit.planning.plan import Plan
from onnxfit.planning.weights.lora import Adapter
from onnxfit.planning.weights.quantised import FloatCopy
from onnxfit.runtime.quantised.weights import WeightRounding

_LARGEST_BIAS = 2**30  # in levels. A kernel adds its sums to it, in 32 bits.


def merged(plan: Plan, adapter: Adapter, base: StoredQuantised, tensors: Mapping[str, Array]) -> Quantised:
    """Add a LoRA update to a quantised matrix.

    An update is mostly far smaller than a level, so rounding to the nearest one would drop it. Added to a float copy,
    it moves each weight to the next level with a chance in proportion to its size, which keeps it on average.
    """
    start = FloatCopy(base, plan.spec.seed).read()
    if adapter.keeps_zeros:
        start = start * (base.centred_levels() != 0)
    return WeightRounding.of(base).quantised(adapter.merged(start, tensors), *base.scale_and_zero())


def encoded(plan: Plan, tensors: Mapping[str, Array], adapted: Mapping[str, Quantised]) -> dict[str, Array]:
    """Return the file's quantised tensors that have changed, by name.

    `tensors` are the module's, and `adapted` has the matrices into which an update was merged.
    """
    stored, trained = plan.model.program.stored, set(plan.trained)
    parts = dict(adapted)
    for name in plan.trained:
        if isinstance(tensor := stored.get(name), StoredQuantised):
            if rules := plan.rounding.get(name):
                parts[name] = rules.quantised(tensors[name], *tensor.scale_and_zero())
            else:
                parts[name] = _bias(tensor, tensors[name])

    in_file: dict[str, Array] = {}
    for each in plan.following.ranges:
        in_file |= each.encoded(*(tensors[name] for name in each.names))
    changing = []
    for tie in plan.model.float_form.biases:
        growth = 1.0
        if tie.input and tie.input in plan.following.ranges:
            growth = float(tensors[tie.input.names[0]]) / float(tie.input.scale.values.item())
        if growth != 1 or tie.bias.name in trained or tie.matrix.name in parts:
            changing.append((tie, growth, tensors[tie.bias.name] if tie.bias.name in trained else tie.bias.read()))
    for tie, growth, values in changing:
        if tie.matrix.name in parts and tie.matrix.scale.may_change:
            parts[tie.matrix.name] = _with_room_for(tie, values, growth * _growth_of_matrix(tie, parts), parts)
    for tie, growth, values in changing:
        parts[tie.bias.name] = _bias(tie.bias, values, growth * _growth_of_matrix(tie, parts))
    for name, new in parts.items():
        tensor = stored[name]
        assert isinstance(tensor, StoredQuantised)
        in_file |= tensor.encoded(new)
        if name in trained and tensor.source.dtype == np.float32:  # the graph rounds it, so it can stay exact
            in_file[name] = tensors[name]
    return in_file


def _growth_of_matrix(tie: TiedBias, parts: Mapping[str, Quantised]) -> Array:
    """Return the factor by which the matrix's scales have changed, in the shape of the bias's."""
    old, _ = tie.matrix.scale_and_zero()
    new = parts[tie.matrix.name].scale if tie.matrix.name in parts else old
    return tie.bias.grid.spread(new / old)


def _with_room_for(tie: TiedBias, values: Array, growth: Array, parts: Mapping[str, Quantised]) -> Quantised:
    """Raise a matrix's scales wherever its bias would overflow. That happens in channels with hardly any weights."""
    grid, (levels, scale, zero) = tie.matrix.grid, parts[tie.matrix.name]
    needed = np.abs(values) / (tie.bias.scale_and_zero()[0] * growth * _LARGEST_BIAS)
    factor = grid.spread(needed.max(axis=tie.bias.grid.shared_axes).clip(1))
    if (factor == 1).all():
        return parts[tie.matrix.name]
    return Quantised(grid.ungrouped(np.rint((grid.grouped(levels) - zero) / factor + zero)), scale * factor, zero)


def _bias(bias: StoredQuantised, values: Array, growth: Array | float = 1.0) -> Quantised:
    """Round a bias of 32 bits, whose scale has grown by this factor."""
    scale, zero = bias.scale_and_zero()
    scale = (scale * growth).astype(bias.scale.values.dtype).astype(np.float32)
    levels = np.rint(values.astype(np.float64) / scale + zero).clip(*bias.limits)
    return Quantised(levels, scale, zero)
