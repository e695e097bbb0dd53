"""Axes: which range they cover, where their ticks are, and how those are written."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

Numbers = NDArray[np.float64]

# Values are held within these sizes, so that no range or tick overflows.
_TINY, _HUGE = 1e-300, 1e300
_LEAST_LOG_RATIO = 3  # below it, round numbers at equal distances make better ticks than 1, 2, 5


@dataclass(frozen=True)
class Axis:
    """The range and the ticks of one axis of a plot."""

    low: float
    high: float
    ticks: dict[float, str]  # with their labels
    log: bool = False

    def share(self, values: ArrayLike) -> Numbers:
        """How far along the axis the values lie, from 0 to 1."""
        held = np.clip(np.asarray(values, np.float64), self.low, self.high)
        if self.log:
            return (np.log10(held) - math.log10(self.low)) / (math.log10(self.high) - math.log10(self.low))
        return (held - self.low) / (self.high - self.low)


def counting_axis(low: float, high: float, intervals: int) -> Axis:
    """Make an axis for whole numbers, such as epochs, with about `intervals` gaps between its ticks."""
    if low == high:
        return Axis(low - 1, high + 1, {low: f"{low:,.0f}"})
    step = max(1, _round_step((high - low) / intervals))
    if 0 < low <= (high - low) / 20:
        low = 0
    ticks = [count * step for count in range(math.ceil(low / step), math.floor(high / step) + 1)]
    return Axis(low, high, {tick: f"{tick:,.0f}" for tick in ticks})


def value_axis(low: float, high: float, intervals: int, log: bool) -> Axis:
    """Make an axis that starts and ends on a tick. `log` applies only if all values are positive."""
    log = log and low > 0
    low, high = (min(max(end, _TINY if log else -_HUGE), _HUGE) for end in (low, high))
    if log and high / low >= _LEAST_LOG_RATIO:
        ticks = _log_ticks(low, high, intervals)
        labels = [_label(tick, 1) for tick in ticks]
    else:
        ticks = _even_ticks(low, high, intervals)
        digits = 2 + math.ceil(math.log10(max(-ticks[0], ticks[-1]) / (ticks[1] - ticks[0])))
        labels = [_label(tick, digits) for tick in ticks]
    return Axis(ticks[0], ticks[-1], dict(zip(ticks, labels, strict=True)), log and ticks[0] > 0)


def _even_ticks(low: float, high: float, intervals: int) -> list[float]:
    size = max(abs(low), abs(high))
    if high - low <= max(size * 1e-5, _TINY):
        margin = size / 10 if size > _TINY else 1
        low, high = low - margin, high + margin
    step = _round_step((high - low) / intervals)
    # The slack keeps a rounding error from adding a tick.
    return [count * step for count in range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)]


def _log_ticks(low: float, high: float, intervals: int) -> list[float]:
    first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
    if 3 * math.log10(high / low) > intervals:
        stride = math.ceil((last - first) / (intervals + 2))
        return [10.0 ** min(power, 308) for power in range(first, last + stride, stride)]
    ticks = [factor * 10.0**power for power in range(first - 1, last + 1) for factor in (1, 2, 5)]
    start, end = max(tick for tick in ticks if tick <= low), min(tick for tick in ticks if tick >= high)
    return [tick for tick in ticks if start <= tick <= end]


def _round_step(least: float) -> float:
    """The smallest step of 1, 2 or 5 times a power of ten that is at least `least`."""
    unit = 10.0 ** math.floor(math.log10(least))
    return next(factor * unit for factor in (1, 2, 5, 10) if factor * unit >= least * (1 - 1e-9))


def _label(value: float, digits: int) -> str:
    if value == 0 or 0.99e-4 <= abs(value) < 1e6:
        return f"{float(f'{value:.{digits}g}'):,.12g}"
    mantissa, power = f"{value:.{digits}e}".split("e")
    return f"{float(mantissa):.{digits}g}e{int(power)}"
