"""Fits the ranges of a quantised model's activations to its present weights, on a few training rows.

Each fit starts from the uploaded file's ranges, so it follows from the weights alone, and a resumed job repeats it.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from onnxfit.graph.ir import Node
from onnxfit.graph.outputs.ranges import range_of
from onnxfit.graph.quantised.rounding import Range
from onnxfit.graph.stored import Array
from onnxfit.planning.plan import Plan
from onnxfit.planning.sizes import one_call
from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.values import Value
from onnxfit.system import liveness

_FEWEST_ROWS, _MOST_ROWS, _MOST_CALLS = 64, 1024, 64
_WEIGHTS_TIMES_ROWS = 2**26  # so a small model is tried on more rows
_WIDENING = 1.1  # the factor between the ends that are tried
_HEADROOM = 1.1  # for the rows that were not tried
_TOO_WIDE, _WIDE_ENOUGH = 4, 2  # times what the values need. A range is narrowed only once it wastes two bits.


class _Fit:
    """One range, as it is being fitted. It writes to the module's tensors, so that the rest of a pass uses it."""

    def __init__(self, found: Range, module: OnnxModule, ceiling: float) -> None:
        """`ceiling` is the most that its values can ever be, such as 1 for probabilities."""
        self._range, self._ceiling = found, ceiling
        self._tensors = [module.weights[name] for name in found.names]
        self._lowest, self._highest = found.limits
        self._scale, self._zero = (float(each.values.item()) for each in (found.scale, found.zero))
        # A zero point in the middle or at the bottom is there by design, for a symmetric kernel or a ReLU.
        is_by_design = self._zero in (self._lowest, (self._lowest + self._highest + 1) // 2)
        self._moves_zero = found.zero.may_change and not is_by_design and len(found.sharing) == 1
        self.sharing = [self]  # the fits of all ranges with the same stored scale
        self._least = self._most = 0.0
        self._store()

    def see(self, values: Tensor) -> None:
        """Widen the range until cutting these values off costs no more than rounding them does."""
        least, most = (float(each) for each in torch.aminmax(values))
        if not math.isfinite(most - least):
            return
        self._least, self._most = min(self._least, least), max(self._most, most)
        low, high = self._ends
        new_low = -self._widened(-values, -low) if least < low < 0 else low
        new_high = min(self._widened(values, high), max(self._ceiling, most)) if most > high > 0 else high
        if (new_low, new_high) != (low, high):
            self._cover(new_low, new_high)

    def finish(self) -> None:
        """Narrow a range of which the values use little, as a new head's may."""
        low, high = self._ends
        used = max(self._least / low if low else 0, self._most / high if high else 0)
        if 0 < used < 1 / _TOO_WIDE and len(self.sharing) == 1:
            self._cover(low * used * _WIDE_ENOUGH, high * used * _WIDE_ENOUGH)

    @property
    def _ends(self) -> tuple[float, float]:
        return (self._lowest - self._zero) * self._scale, (self._highest - self._zero) * self._scale

    def _widened(self, values: Tensor, end: float) -> float:
        beyond, rounding_error, wider = values[values > end].double(), self._scale**2 / 12, end
        while (
            float((beyond - wider).clamp_min(0).square().sum()) / values.numel() > rounding_error * (wider / end) ** 2
        ):
            wider *= _WIDENING
        return wider if wider == end else wider * _HEADROOM

    def _cover(self, low: float, high: float) -> None:
        if self._moves_zero:
            scale = (high - low) / (self._highest - self._lowest)
            # One level stays on each side, or the range would cut all of that side off from now on.
            self._zero = float(np.clip(round(self._lowest - low / scale), self._lowest + 1, self._highest - 1))
        below, above = self._lowest - self._zero, self._highest - self._zero
        scale = max(low / below if below else 0, high / above if above else 0)
        with np.errstate(over="ignore"):
            in_file = float(np.asarray(scale).astype(self._range.scale.values.dtype))
        if 0 < in_file < math.inf:
            for fit in self.sharing:
                fit._scale = in_file
        for fit in self.sharing:
            fit._store()

    def _store(self) -> None:
        for tensor, number in zip(self._tensors, (self._scale, self._zero), strict=True):
            tensor.fill_(number)


class _Watch:
    """Shows each value of a pass to the ranges that round it, before they do. It keeps those that are `wanted`."""

    def __init__(self, plan: Plan, module: OnnxModule, wanted: Collection[str]) -> None:
        self.fits: list[_Fit] = []
        self.kept: dict[str, Value] = {}
        self._wanted, self._by_value = wanted, defaultdict(list)
        whole = plan.model.program
        for each in plan.following.ranges:
            values = [node.inputs[0] for node, _ in whole.consumers[each.names[0]]]
            self.fits.append(_Fit(each, module, max(range_of(whole, name).high for name in values)))
            for name in values:
                self._by_value[name].append(self.fits[-1])
        fits = dict(zip(plan.following.ranges, self.fits, strict=True))
        for each, fit in fits.items():
            fit.sharing = [fits[other] for other in each.sharing if other in fits]

    def __call__(self, node: Node, results: Sequence[Value]) -> Mapping[str, Value]:
        self.see(dict(zip(node.outputs, results, strict=False)))
        return {}

    def see(self, values: Mapping[str, Value]) -> None:
        for name, value in values.items():
            if name in self._wanted:
                self.kept[name] = value
            if isinstance(value, Tensor) and value.numel():
                for fit in self._by_value.get(name, ()):
                    fit.see(value)


@torch.no_grad()
def fit_ranges(plan: Plan, module: OnnxModule) -> None:
    """Set the ranges that follow their activations, in the module's tensors."""
    if not plan.following.ranges:
        return
    tail = OnnxModule(plan.following.tail, options=module.options) if plan.following.tail else None
    watch = _Watch(plan, module, set(tail.input_names if tail else ()))
    watch.see(module.weights)
    was_training = module.training
    for rows in _calls(plan):
        liveness.tick()
        _, inputs = one_call(replace(plan.train, rows=rows), module, plan.train.binding.fixed_rows or len(rows))
        watch.see(inputs)
        module.eval()(inputs, watch=watch)
        if tail:
            tail(watch.kept, module.weights, watch)
    module.train(was_training)
    for fit in watch.fits:
        fit.finish()


def _calls(plan: Plan) -> list[Array]:
    """Pick the rows of each call of the model."""
    size = plan.train.binding.fixed_rows or plan.spec.batch_size
    count = min(max(_WEIGHTS_TIMES_ROWS // (1 + plan.program.size), _FEWEST_ROWS), _MOST_ROWS, _MOST_CALLS * size)
    if plan.train.are_annotated:  # each image has many labels, and is slow to run
        count = 2 * plan.spec.batch_size
    rows = plan.train.sample(count, plan.spec.seed).rows
    return np.split(rows, range(size, len(rows), size))
