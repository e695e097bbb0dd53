"""Patterns in a tensor's values which show that it was computed or typed in. Learned values look like noise.

For a quantised tensor, `level` is the distance between two of the numbers that it can hold.
"""

import math
from collections.abc import Callable
from functools import lru_cache

import numpy as np

from onnxfit.graph.stored import Array

_MASKING = 1e4  # masks add numbers at least this large; weights are far smaller
_MOST_TYPED = 64  # numbers that someone would type in with all their digits
_SHORTEST_LINE, _LONGEST_LINE = 8, 512
_LINES_TRIED, _MOST_MISSES, _FEWEST_VALUES = 12, 4, 5
_MOST_TERMS = 12  # of a recurrence; a sine under a Hann window needs 7
# Of a typical value. Half precision rounds by less, and the smoothest trained tables miss by over ten times as much.
_FORMULA_ERROR = 2e-3
# Rounding to levels misses by 0.29 of one. That is allowed for where a typical value is this many levels.
_ROUNDING_ERROR, _FINE = 0.33, 16


def is_uniform(values: Array) -> bool:
    return _always(values, lambda part: part == values.flat[0])


def is_never_negative(values: Array) -> bool:
    return _always(values, lambda part: part >= 0)


def has_only_0_and_1(values: Array, level: float = 0.0) -> bool:
    return _always(values, lambda part: np.minimum(np.abs(part), np.abs(part - 1)) <= level)


def looks_initialised(values: Array) -> bool:
    """Whether it looks freshly initialised: one number throughout, or an identity matrix or kernel."""
    if is_uniform(values):
        return True
    if values.ndim < 2:
        return False
    if any(np.count_nonzero(part) > len(values) for part in (values.flat[: 2 * len(values)], values)):
        return False
    rows, columns, *taps = filled = np.nonzero(values)
    is_depthwise = bool(taps) and values.shape[1] == 1
    is_diagonal = is_depthwise or bool((rows == columns).all())
    return is_diagonal and all(map(is_uniform, taps)) and is_uniform(values[filled])


def looks_learned(bias: Array) -> bool:
    """Whether a bias is neither an initial value, nor typed in, nor the epsilon that guards a logarithm."""
    if not bias.shape or not bias.size:
        return False
    bias = bias.astype(np.float64)
    if bias.size > 1 and is_uniform(bias):
        return False
    return bool(np.abs(bias).max() > 1e-4) and not _has_short_decimals(bias)


def is_mask(values: Array) -> bool:
    """Whether it holds only zeros and hugely negative numbers, or anything that is not finite."""
    if not np.isfinite(values).all():
        return True
    return bool(values.min() <= -_MASKING and len(np.unique(values)) <= 3)


def is_round(values: Array) -> bool:
    """Whether it holds short decimals that are not all equal. Training does not produce those."""
    return _has_short_decimals(values) and not is_uniform(values)


def is_grid(values: Array, level: float = 0.0) -> bool:
    """Whether it repeats a few numbers. Zeros do not count, since a pruned weight repeats those."""
    if values.ndim > 1 and len(values) > 1 and (values == values[0]).all():  # a copy for each row of a fixed batch
        values = values[0]
    is_table = values.squeeze().ndim > 1
    filled = values[values != 0]
    if is_uniform(values) or (not is_table and filled.size < _SHORTEST_LINE):
        return False
    numbers = np.unique(filled)
    distinct = len(numbers)
    if level and distinct > 2 and np.median(np.diff(numbers)) < 1.5 * level:  # noise fills neighbouring levels
        return False
    if (filled.astype(np.float32).view(np.uint32) & 0xFF).any():  # half precision leaves these bits 0
        return distinct <= filled.size / 2
    # Weights that were once in half precision repeat their numbers too, and most of all gains that are near 1.
    return is_table and distinct <= min(filled.size / 4, 16)


def follows_a_formula(values: Array, level: float = 0.0) -> bool:
    """Whether, along some axis, each number follows from those before it, as in ramps, waves, windows and filters."""
    for axis, length in enumerate(values.shape):
        if length >= _SHORTEST_LINE and _lines_follow_a_formula(np.moveaxis(values, axis, -1), level):
            return True
    return False


def is_sinusoid(values: Array, level: float = 0.0) -> bool:
    """Whether it is a sinusoidal position encoding.

    It lies within -1 to 1, and its first rows have the sine and cosine of 0 and of 1.
    """
    table = values.squeeze()
    if table.ndim < 2 or is_uniform(table):
        return False
    first, second = table.reshape(-1, table.shape[-1])[:2]
    if not has_only_0_and_1(first, level):
        return False
    has_position_one = np.isclose(second[:, None], [np.sin(1), np.cos(1)], atol=1e-3 + level).any()
    return bool(has_position_one and not np.abs(table).max() > 1.001 + level)


def is_falling(values: Array) -> bool:
    """Whether it is a vector of positive numbers that strictly decrease."""
    values = values.squeeze()
    return bool(values.ndim == 1 and (values > 0).all() and (np.diff(values) < 0).all())


def is_sorted(values: Array) -> bool:
    """Whether it is a list of too many numbers to be in order by chance."""
    values = values.squeeze()
    if values.ndim != 1 or len(np.unique(values)) < _SHORTEST_LINE:
        return False
    steps = np.diff(values)
    return bool((steps >= 0).all() or (steps <= 0).all())


def is_filter_bank(values: Array) -> bool:
    """Whether it is never negative, and each filter covers the next band. Pruning leaves its zeros anywhere."""
    bank = values.squeeze()
    if bank.ndim != 2 or not is_never_negative(bank):
        return False
    return _has_bands(bank > 0) or _has_bands(bank.T > 0)


def is_symmetric(values: Array) -> bool:
    """Whether it equals its transpose, as a Laplacian or a whitening matrix does.

    A 2 by 2 matrix does not count, since an orthogonal initialisation of that size may be symmetric too.
    """
    square = values.squeeze()
    if square.ndim != 2 or not 2 < len(square) == square.shape[1]:
        return False
    tolerance = 1e-6 * np.abs(square[0]).max()
    for size in (2, len(square)):  # the corner settles it for nearly every weight
        if not np.allclose(square[:size, :size], square[:size, :size].T, atol=tolerance):
            return False
    return not is_uniform(square) and bool(np.count_nonzero(square) > np.count_nonzero(square.diagonal()))


def is_adjacency(values: Array, on_the_left: bool) -> bool:
    """Whether it holds the edges of a graph, or of several. `on_the_left` says that it mixes the data's rows."""
    values = values.squeeze()
    if values.ndim not in (2, 3) or not 2 < values.shape[-1] == values.shape[-2] or not is_never_negative(values):
        return False
    square = values.sum(axis=0) if values.ndim == 3 else values
    edges = square > 0
    loops = edges.diagonal()
    if is_uniform(square) or edges.sum() == loops.sum():
        return False
    if any(np.allclose(square.sum(axis), 1, atol=1e-3) for axis in (0, 1)):
        return True
    # Pruning spares neither the diagonal nor the mirror image of what it keeps.
    is_regular = (edges == edges.T).all() or loops.all() or (on_the_left and not loops.any())
    return bool(is_regular and not edges.all())


def is_projection(values: Array) -> bool:
    """Whether its columns are orthogonal, as principal components are."""
    if values.ndim != 2 or not 1 < values.shape[1] <= values.shape[0]:
        return False
    lengths = np.linalg.norm(values, axis=0)
    if not lengths.all():
        return False
    return np.allclose((values / lengths).T @ (values / lengths), np.eye(len(lengths)), atol=1e-4)


def is_symmetric_kernel(kernel: Array) -> bool:
    """Whether each filter, turned back to front, is itself or its negative."""
    filters = _filters_of(kernel)
    if filters.shape[1] == 1:
        return False
    tolerance = 1e-5 * np.abs(filters).max(axis=1)
    even = np.abs(filters - filters[:, ::-1]).max(axis=1) <= tolerance
    odd = np.abs(filters + filters[:, ::-1]).max(axis=1) <= tolerance
    return bool((even | odd).all())


def repeats_its_filters(kernel: Array) -> bool:
    """Whether at most half of its non-zero filters are distinct."""
    filters = _filters_of(kernel)
    filters = filters[filters.any(axis=1)]
    return len(np.unique(filters, axis=0)) <= len(filters) / 2


def is_average(kernel: Array) -> bool:
    """Whether it takes the mean over a window, in each channel by itself."""
    taps = _filters_of(kernel).shape[1]
    return kernel.ndim > 2 and kernel.shape[1] == 1 and taps > 1 and np.allclose(kernel, 1 / taps)


def scales_each_channel(kernel: Array) -> bool:
    """Whether it multiplies each channel by one number, and mixes nothing."""
    if kernel.ndim < 3 or _filters_of(kernel).shape[1] > 1 or len(kernel) != kernel.shape[1]:
        return False
    square = kernel.reshape(len(kernel), -1)
    return bool(square.diagonal().all()) and np.count_nonzero(square) == len(square)


def _filters_of(kernel: Array) -> Array:
    """Reshape a kernel to a row for each pair of channels.

    One that is stored without channel axes is a single filter.
    """
    count = kernel.shape[0] * kernel.shape[1] if kernel.ndim > 2 else 1
    return kernel.reshape(count, -1)


def _has_short_decimals(values: Array) -> bool:
    if values.size <= _MOST_TYPED and all(np.float32(float(f"{each:.4g}")) == np.float32(each) for each in values.flat):
        return True
    return _always(
        values, lambda part: np.round(part.astype(np.float64), 2).astype(np.float32) == part.astype(np.float32)
    )


def _always(values: Array, holds: Callable[[Array], Array]) -> bool:
    """Whether something holds of every number. The first few settle it for nearly every weight, and spare the rest."""
    return all(holds(part).all() for part in (values.flat[:_MOST_TYPED], values))


def _has_bands(filled: Array) -> bool:
    """Whether each row is one run of True, which begins within the run of the row above or right after it."""
    filled = filled[filled.any(axis=1)]
    if len(filled) < 3:
        return False
    starts = filled.argmax(axis=1)
    ends = filled.shape[1] - filled[:, ::-1].argmax(axis=1)
    if (filled.sum(axis=1) != ends - starts).any() or (ends - starts).max() == 1:
        return False
    rises = (np.diff(starts) >= 0).all() and (np.diff(ends) >= 0).all() and starts[0] < starts[-1]
    return bool(rises and (starts[1:] <= ends[:-1]).all())


def _lines_follow_a_formula(values: Array, level: float) -> bool:
    """Whether most of a few evenly spaced lines along the last axis follow a formula."""
    lines = [values[place] for place in _places_of_lines(values.shape[:-1])]
    if _are_plainly_noise(np.array([line[:_LONGEST_LINE] for line in lines[: _MOST_MISSES + 1]], np.float64), level):
        return False
    hits = misses = 0
    for whole in lines:
        line = np.trim_zeros(whole)[:_LONGEST_LINE].astype(np.float64)
        if len(np.unique(line)) < _FEWEST_VALUES:
            continue  # padding, a pruned unit or copies, which show nothing
        if _is_predictable(line, level):
            hits += 1
        else:
            misses += 1
        if misses > _MOST_MISSES:
            break
    return hits > 2 * misses


@lru_cache(maxsize=256)
def _places_of_lines(shape: tuple[int, ...]) -> list[tuple[np.intp, ...]]:
    numbers = np.unique(np.linspace(0, math.prod(shape) - 1, _LINES_TRIED).astype(int))
    return [np.unravel_index(number, shape) for number in numbers]


def _are_plainly_noise(lines: Array, level: float) -> bool:
    """Whether each of these lines is sure to count as a miss. That settles nearly every weight in a few calls."""
    if not (np.isfinite(lines).all() and lines[:, 0].all() and lines[:, -1].all()):
        return False
    ordered = np.sort(lines)
    distinct = 1 + (ordered[:, 1:] != ordered[:, :-1]).sum(axis=1)
    spreads = ordered[:, -1] - ordered[:, 0]  # which are wider than a typical deviation
    allowed = np.maximum(_FORMULA_ERROR * spreads, _ROUNDING_ERROR * level)
    return bool(distinct.min() >= _FEWEST_VALUES and (_recurrence_error(lines) >= allowed).all())


def _is_predictable(line: Array, level: float) -> bool:
    if len(line) < _SHORTEST_LINE or not np.isfinite(line).all():
        return False
    typical = np.median(np.abs(line - np.median(line)))  # a mean would let one huge weight dwarf the others' noise
    rounding = _ROUNDING_ERROR * level if typical > _FINE * level else 0
    return bool(_recurrence_error(line) < max(_FORMULA_ERROR * typical, rounding))


def _recurrence_error(lines: Array) -> Array:
    """How far each line is from obeying a short linear recurrence, which would make its windows linearly dependent."""
    terms = min(lines.shape[-1] // 3 + 1, _MOST_TERMS)
    count = lines.shape[-1] - terms + 1
    windows = lines[..., np.arange(count)[:, None] + np.arange(terms)]
    centred = windows - windows.mean(axis=-2, keepdims=True)
    return np.asarray(np.linalg.svd(centred, compute_uv=False)[..., -1] / np.sqrt(count))
