"""Holds out the latest windows of each series, and keeps their targets out of training."""

import numpy as np

from onnxfit.data.lazy import Array
from onnxfit.data.splits import Split
from onnxfit.data.windows.columns import Windows
from onnxfit.errors import InvalidSpec

_LATEST_SHARE = 0.4  # of each series, which its folds divide among them
_UNITS_WANTED, _FEWEST_UNITS = 16, 4


def latest_of_each_series(windows: Windows, rows: Array, fraction: float) -> list[Split]:
    """Hold out the last windows of each series, as places in `rows`. The list is empty if none can be spared."""
    return _splits(windows, rows, [fraction])


def folds_in_time(windows: Windows, rows: Array, count: int) -> list[Split]:
    """Make folds that each train on every series' past and hold out what follows it, the latest fold first."""
    return _splits(windows, rows, [_LATEST_SHARE * (fold + 1) / count for fold in range(count)])


def sharing_no_target(windows: Windows, rows: Array, split: Split) -> Split:
    """Drop the training windows of any split that have a target of a held-out one."""
    kept, held = split
    held_origins = np.r_[-windows.horizon, windows.origins(rows[held]), np.iinfo(np.int64).max]
    origins = windows.origins(rows[kept])
    following = np.searchsorted(held_origins, origins)
    distances = np.minimum(held_origins[following] - origins, origins - held_origins[following - 1])
    if not (distances >= windows.horizon).any():
        raise InvalidSpec("Every training window shares a target with a held-out one. Leave `validation.group_by` out.")
    return kept[distances >= windows.horizon], held


def units_of_evidence(windows: Windows, rows: Array) -> Array:
    """Number the stretches of a series that these windows lie in. Windows that overlap are no separate evidence.

    A stretch is as long as a window. It is shorter where that would leave too few for any gain to show, and then as
    long as the horizon if it can be, since it is mostly shared targets that make errors alike.
    """
    steps = len(rows) * windows.stride
    stretch = min(
        windows.length + windows.horizon, max(windows.horizon, steps // _UNITS_WANTED), steps // _FEWEST_UNITS
    )
    series = np.searchsorted(windows.series_bounds, rows, "right") - 1
    firsts = np.full(len(windows.series_bounds), len(windows))
    np.minimum.at(firsts, series, rows)
    per_unit = -(-max(stretch, 1) // windows.stride)
    return np.asarray(rows - (rows - firsts[series]) % per_unit)


def _splits(windows: Windows, rows: Array, shares: list[float]) -> list[Split]:
    """For each of these growing shares, hold out that part of each series, less what an earlier one holds."""
    bounds = np.unique(np.searchsorted(rows, windows.series_bounds))
    starts, ends = bounds[:-1], bounds[1:]
    splits, held_until = [], ends
    for share in shares:
        held_from = ends - np.round(share * (ends - starts)).astype(np.int64).clip(1)
        kept_until = _before_the_same_targets(windows, rows, starts, held_from)
        is_too_short = kept_until == starts  # such a series only trains
        kept_until[is_too_short], held_from[is_too_short] = ends[is_too_short], held_until[is_too_short]
        if (held_from < held_until).any():
            splits.append((_ranges(starts, kept_until), _ranges(held_from, held_until)))
        held_until = held_from
    if not splits and len(starts) > 1:  # no series has windows to spare, so the last ones are held out whole
        first_held = starts[min(len(starts) - 1, max(1, round((1 - shares[0]) * len(starts))))]
        return [(np.arange(first_held), np.arange(first_held, len(rows)))]
    return splits


def _before_the_same_targets(windows: Windows, rows: Array, starts: Array, held_from: Array) -> Array:
    """For each series, the place of its first window that has a target of the one at `held_from`."""
    overlapping = (windows.horizon - 1) // windows.stride
    first_of_the_run = windows.first_of_the_run(rows[held_from])
    return np.maximum(np.searchsorted(rows, np.maximum(rows[held_from] - overlapping, first_of_the_run)), starts)


def _ranges(starts: Array, ends: Array) -> Array:
    """All numbers from each start up to its end."""
    sizes = ends - starts
    numbers = np.repeat(starts - (sizes.cumsum() - sizes), sizes)
    numbers += np.arange(len(numbers))
    return numbers
