"""Turns a job's float weights and ranges into the levels, scales and zero points that its file stores."""

from collections.abc import Mapping

import numpy as np

from onnxfit.graph.quantised.grids import Quantised
from onnxfit.graph.quantised.ownership import TiedBias
from onnxfit.graph.quantised.tensors import StoredQuantised
from onnxfit.graph.stored import Array
from onnxfit.planning.plan import Plan
from onnxfit.planning.weights.quantised import FloatCopy
from onnxfit.runtime.quantised.weights import WeightRounding

_LARGEST_BIAS = 2**30  # in levels. A kernel adds its sums to it, in 32 bits.


class QuantisedValues:
    """The quantised tensors that a job has changed. `parts` has each by its name."""

    def __init__(self, plan: Plan, tensors: Mapping[str, Array]) -> None:
        """`tensors` are the module's."""
        self._plan, self._tensors = plan, tensors
        stored = plan.model.program.stored
        self._stored = {name: each for name, each in stored.items() if isinstance(each, StoredQuantised)}
        self.parts = self._trained_weights() | self._adapted_matrices()
        self._follow_with_biases()

    def in_file(self) -> dict[str, Array]:
        """Return the file's tensors, by name."""
        encoded: dict[str, Array] = {}
        for each in self._plan.following.ranges:
            encoded |= each.encoded(*(self._tensors[name] for name in each.names))
        for name, parts in self.parts.items():
            encoded |= self._stored[name].encoded(parts)
            if name in self._plan.rounding and self._stored[name].source.dtype == np.float32:
                encoded[name] = self._unrounded(name)
        return encoded

    def biases(self) -> dict[str, Array]:
        """Return the integer biases, as the floats that they have been rounded to."""
        integers = [name for name in self.parts if self._stored[name].source.dtype == np.int32]
        return {name: self._stored[name].grid.dequantised(self.parts[name]) for name in integers}

    def _trained_weights(self) -> dict[str, Quantised]:
        parts = {}
        for name in (name for name in self._plan.trained if name in self._stored):
            stored, values = self._stored[name], self._tensors[name]
            if rules := self._plan.rounding.get(name):
                parts[name] = rules.quantised(values, *stored.scale_and_zero())
            else:
                parts[name] = _bias(stored, values, stored.scale_and_zero()[0])
        return parts

    def _adapted_matrices(self) -> dict[str, Quantised]:
        """Merge each LoRA update into its matrix.

        An update is mostly far smaller than a level, so rounding to the nearest one would drop it. Added to a float
        copy, it moves each weight to the next level with a chance in proportion to its size, which keeps it on average.
        """
        parts = {}
        for adapter in (adapter for adapter in self._plan.adapters if adapter.matrix in self._stored):
            base = self._stored[adapter.matrix]
            start = FloatCopy(base, self._plan.spec.seed).read()
            if adapter.keeps_zeros:
                start *= base.centred_levels() != 0
            merged = adapter.merged(start, self._tensors)
            parts[adapter.matrix] = WeightRounding.of(base).quantised(merged, *base.scale_and_zero())
        return parts

    def _follow_with_biases(self) -> None:
        """Round each tied bias again, if it trained or if a scale that it depends on may have changed."""
        plan = self._plan
        ties = plan.model.float_form.ties_to(self.parts, plan.following.ranges)
        # Layers may share a matrix, so all of them have their say on its scales first.
        for tie in ties:
            if tie.matrix.name in self.parts and tie.matrix.scale.may_change:
                self._make_room_for(tie)
        for tie in ties:
            self.parts[tie.bias.name] = _bias(tie.bias, self._real_values(tie.bias), self._scale_for(tie))

    def _real_values(self, bias: StoredQuantised) -> Array:
        return self._tensors[bias.name] if bias.name in self._plan.trained else bias.read()

    def _scale_for(self, tie: TiedBias) -> Array:
        """Return a bias's new scale, which grows as those of its layer's input and matrix have."""
        scale, _ = tie.bias.scale_and_zero()
        if tie.input and tie.input in self._plan.following.ranges:
            scale = scale * (float(self._tensors[tie.input.names[0]]) / float(tie.input.scale.values.item()))
        if matrix := self.parts.get(tie.matrix.name):
            scale = scale * tie.bias.grid.spread(matrix.scale / tie.matrix.scale_and_zero()[0])
        return scale

    def _make_room_for(self, tie: TiedBias) -> None:
        """Raise a matrix's scales wherever its bias would overflow, as it may in a channel with hardly any weights."""
        grid, (levels, scale, zero) = tie.matrix.grid, self.parts[tie.matrix.name]
        needed = np.abs(self._real_values(tie.bias)) / (self._scale_for(tie) * _LARGEST_BIAS)
        factor = grid.spread(needed.max(axis=tie.bias.grid.shared_axes).clip(1))
        if (factor != 1).any():
            levels = grid.ungrouped(np.rint((grid.grouped(levels) - zero) / factor + zero))
            self.parts[tie.matrix.name] = Quantised(levels, scale * factor, zero)

    def _unrounded(self, name: str) -> Array:
        """Return the floats of a weight that the graph rounds. They stay exact, unless the job has cut them off."""
        grid, parts = self._stored[name].grid, self.parts[name]
        exact, rounded = grid.grouped(self._tensors[name]), grid.grouped(grid.dequantised(parts))
        is_near = np.abs(exact - rounded) < np.abs(parts.scale) / 2
        return np.asarray(grid.ungrouped(np.where(is_near, exact, rounded)))


def _bias(bias: StoredQuantised, values: Array, scale: Array) -> Quantised:
    """Round a bias of 32 bits."""
    _, zero = bias.scale_and_zero()
    scale = scale.astype(bias.scale.values.dtype).astype(np.float32)
    return Quantised(np.rint(values.astype(np.float64) / scale + zero).clip(*bias.limits), scale, zero)
