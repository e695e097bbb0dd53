"""Resize and Upsample: by torch's own interpolation where that is the same maths, and otherwise one axis at a time."""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from onnxfit.graph.stored import Array
from onnxfit.runtime.ops.common import table, table_along
from onnxfit.runtime.ops.spatial.resize_axis import Interpolation, ResizedAxis
from onnxfit.runtime.registry import Floats, Ints, operator
from onnxfit.runtime.rows import on_all_rows
from onnxfit.runtime.values import Unsupported, widened

_TORCH_LINEAR_MODES = {3: "linear", 4: "bilinear", 5: "trilinear"}  # by the rank of the tensor
_TORCH_CUBIC_COEFFICIENT = -0.75


@operator("Resize", since=11)
def resize(
    x: Tensor,
    roi: Floats | None = None,
    scales: Floats | None = None,
    sizes: Ints | None = None,
    *,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    chosen = axes or list(range(x.ndim))
    lengths = np.array([x.shape[axis] for axis in chosen], np.float32)
    resized, factors = _sizes_and_scales(lengths, scales, sizes, keep_aspect_ratio_policy)
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    plan = [ResizedAxis(length, length, np.float32(1), coordinate_transformation_mode) for length in x.shape]
    for entry, axis in enumerate(chosen):
        plan[axis] = replace(plan[axis], resized=int(resized[entry]), scale=factors[entry])
        if crops and roi:
            plan[axis] = replace(plan[axis], crop=(roi[entry], roi[len(chosen) + entry]))
    if all(planned.resized == planned.length for planned in plan):
        return x  # as in onnxruntime, even if a scale is not quite 1

    if mode == "nearest":
        y = _nearest(x, plan, nearest_mode)
    elif mode in ("linear", "cubic"):
        interpolation = Interpolation(mode == "cubic", cubic_coeff_a, bool(antialias), bool(exclude_outside))
        y = _interpolated(x, plan, interpolation)
    else:
        raise Unsupported(f"the mode {mode!r}")
    for axis, planned in enumerate(plan):
        if crops and planned.outside().any():
            y = y.masked_fill(table_along(planned.outside(), axis, y), extrapolation_value)
    return y


@operator("Resize", since=10)
@operator("Upsample", since=9)
def resize_asymmetrically(x: Tensor, scales: Floats, *, mode: str = "nearest") -> Tensor:
    """The early Resize and Upsample, whose coordinates the standard leaves open. These are onnxruntime's."""
    if mode == "bilinear":
        mode = "linear"
    return resize(x, None, scales, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode="simple")


@operator("Upsample", since=7)
def upsample_by_attribute(x: Tensor, *, scales: list[float], mode: str = "nearest") -> Tensor:
    return resize_asymmetrically(x, scales, mode=mode)


def _sizes_and_scales(
    lengths: Array, scales: list[float] | None, sizes: list[int] | None, policy: str
) -> tuple[Array, Array]:
    """Work out the output length and the scale of each axis, from whichever of the two the node gives."""
    if bool(scales) == bool(sizes) or len(scales or sizes or ()) != len(lengths):
        raise ValueError(f"Either scales or sizes must be given, with one entry for each of {len(lengths)} axes.")
    if scales:
        factors = np.array(scales, np.float32)
        return np.floor(factors * lengths), factors
    wanted = np.array(sizes, np.float32)
    factors = np.divide(wanted, lengths, out=np.ones_like(wanted), where=lengths > 0)
    if policy == "stretch":
        return np.array(sizes), factors
    if policy not in ("not_larger", "not_smaller"):
        raise Unsupported(f"the aspect ratio policy {policy!r}")
    common = factors.min() if policy == "not_larger" else factors.max()
    return np.floor(common * lengths + 0.5), np.full_like(factors, common)


def _nearest(x: Tensor, plan: list[ResizedAxis], rounding: str) -> Tensor:
    sources = {axis: planned.nearest(rounding) for axis, planned in enumerate(plan) if not planned.is_kept}
    if _is_image(x, plan) and all(_torch_picks_same(picked, plan[axis]) for axis, picked in sources.items()):
        sizes = [planned.resized for planned in plan[2:]]
        # vmap's own rule would lose the channels-last order.
        return on_all_rows(lambda images: F.interpolate(images, sizes, mode="nearest"), [x], [0], 0)
    for axis, picked in sources.items():
        x = x.index_select(axis, table(picked, x))
    return x


def _torch_picks_same(sources: Array, axis: ResizedAxis) -> bool:
    """Whether torch picks these positions too, in whichever precision its kernel works."""
    positions = np.arange(axis.resized)
    step = axis.length / axis.resized
    in_single = positions.astype(np.float32) * np.float32(step)
    return np.array_equal(sources, np.floor(positions * step)) and np.array_equal(sources, np.floor(in_single))


def _interpolated(x: Tensor, plan: list[ResizedAxis], interpolation: Interpolation) -> Tensor:
    if not x.is_floating_point():
        raise Unsupported("linear or cubic resizing of integers")
    if _is_image(x, plan) and (mode := _torch_mode(plan, interpolation)):
        aligned = plan[0].transformation == "align_corners"
        if all(_torch_samples_same(planned, aligned) for planned in plan[2:]):
            return F.interpolate(x, [planned.resized for planned in plan[2:]], mode=mode, align_corners=aligned)
    y = widened(x)
    for axis, planned in enumerate(plan):
        # With antialiasing, onnxruntime skips every axis that keeps its length.
        if not (planned.is_kept or (interpolation.antialias and planned.resized == planned.length)):
            y = _weighted_taps(y, axis, *planned.taps(interpolation))
    return y.to(x.dtype)


def _torch_mode(plan: list[ResizedAxis], interpolation: Interpolation) -> str | None:
    """Name the mode of `F.interpolate` that has the same weights. Returns None if there is none."""
    if interpolation.antialias and any(planned.scale < 1 for planned in plan):
        return None
    if not interpolation.cubic:
        return _TORCH_LINEAR_MODES[len(plan)]
    same_weights = interpolation.coefficient == _TORCH_CUBIC_COEFFICIENT and not interpolation.exclude_outside
    return "bicubic" if same_weights and len(plan) == 4 else None


def _torch_samples_same(axis: ResizedAxis, aligned: bool) -> bool:
    """Whether torch, given only the two lengths, samples at the same coordinates but for rounding."""
    transformation = "align_corners" if aligned else "half_pixel"
    by_lengths = ResizedAxis(axis.length, axis.resized, np.float32(axis.resized / axis.length), transformation)
    return np.allclose(axis.coordinates(), by_lengths.coordinates(), rtol=1e-6, atol=1e-6)


def _weighted_taps(x: Tensor, axis: int, positions: Array, weights: Array) -> Tensor:
    y = x.index_select(axis, table(positions[0], x)) * table_along(weights[0], axis, x)
    for tap_positions, tap_weights in zip(positions[1:], weights[1:], strict=True):
        y = torch.addcmul(y, x.index_select(axis, table(tap_positions, x)), table_along(tap_weights, axis, x))
    return y


def _is_image(x: Tensor, plan: list[ResizedAxis]) -> bool:
    """Whether only spatial axes change, in a tensor that torch can interpolate."""
    filled = all(planned.length and planned.resized for planned in plan)
    return 3 <= x.ndim <= 5 and x.is_floating_point() and plan[0].is_kept and plan[1].is_kept and filled
