"""Pools over regions of interest. The regions stay on the device, so no shape may depend on their sizes."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from onnxfit.runtime.registry import operator
from onnxfit.runtime.values import Unsupported, widened


class _Taps(NamedTuple):
    """What linear sampling reads along one axis, by region, bin and tap. A bin's weights average its samples."""

    positions: Tensor
    weights: Tensor


@operator("RoiAlign", since=16)
def roi_align(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    if mode not in ("avg", "max") or (mode == "max" and not sampling_ratio):
        raise Unsupported(f"the mode {mode!r} with a sampling_ratio of {sampling_ratio}")
    image = widened(x)
    corners = rois.to(image.dtype) * spatial_scale
    if coordinate_transformation_mode == "half_pixel":
        corners = corners - 0.5
    starts, extents = corners[:, :2], corners[:, 2:] - corners[:, :2]
    if coordinate_transformation_mode != "half_pixel":
        extents = extents.clamp(min=1)
    rows = _taps(starts[:, 1], extents[:, 1], output_height, sampling_ratio, x.shape[2])
    columns = _taps(starts[:, 0], extents[:, 0], output_width, sampling_ratio, x.shape[3])
    if not sampling_ratio:
        return _average_by_matrices(image, batch_indices, rows, columns).to(x.dtype)

    # Axes: region, bin down, bin across, tap down, tap across, channel.
    down, across = rows.positions[:, :, None, :, None], columns.positions[:, None, :, None, :]
    weights = rows.weights[:, :, None, :, None, None] * columns.weights[:, None, :, None, :, None]
    terms = image.movedim(1, -1)[batch_indices.reshape(-1, 1, 1, 1, 1), down, across] * weights
    # The standard's maximum is over the weighted corners of the samples, not over the interpolated samples.
    y = terms.sum((3, 4)) if mode == "avg" else terms.amax((3, 4)) * sampling_ratio**2
    return y.movedim(-1, 1).to(x.dtype)


@operator("RoiAlign", since=10)
def roi_align_unshifted(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    return roi_align(
        x,
        rois,
        batch_indices,
        coordinate_transformation_mode="output_half_pixel",
        mode=mode,
        output_height=output_height,
        output_width=output_width,
        sampling_ratio=sampling_ratio,
        spatial_scale=spatial_scale,
    )


def _taps(starts: Tensor, extents: Tensor, bins: int, sampling_ratio: int, length: int) -> _Taps:
    """Find the positions and weights that RoiAlign's samples read along one axis."""
    bin_size = (extents / bins).reshape(-1, 1, 1)
    bin_starts = starts.reshape(-1, 1, 1) + torch.arange(bins, device=starts.device).unsqueeze(1) * bin_size
    if sampling_ratio:
        count = torch.full_like(bin_size, sampling_ratio)
        samples = torch.arange(sampling_ratio, device=starts.device)
    else:
        # A bin has as many samples as pixels, so they lie over half a pixel apart, and only so many can hit the image.
        count = bin_size.detach().ceil()
        skipped = ((-1 - bin_starts) * count / bin_size.clamp(min=0.5)).detach().floor().clamp(min=1) - 1
        samples = skipped + torch.arange(2 * length + 6, device=starts.device)
    divisor = count.clamp(min=1)
    coordinates = bin_starts + (samples + 0.5) * bin_size / divisor
    sample_weight = ((samples < count) & (coordinates >= -1) & (coordinates <= length)) / divisor

    coordinates = coordinates.clamp(0, length - 1)
    low = coordinates.detach().floor()
    positions = torch.cat([low, (low + 1).clamp(max=length - 1)], dim=-1).long()
    fraction = coordinates - low
    return _Taps(positions, torch.cat([(1 - fraction) * sample_weight, fraction * sample_weight], dim=-1))


def _average_by_matrices(image: Tensor, batch_indices: Tensor, rows: _Taps, columns: _Taps) -> Tensor:
    """Average the bins by two matrix products.

    With the many taps of adaptive sampling, it is cheaper to weigh every row and column.
    """
    images, _, height, width = image.shape
    stacked_rows = rows._replace(positions=rows.positions + batch_indices.reshape(-1, 1, 1) * height)
    down = _matrix(stacked_rows, images * height).unflatten(2, (images, height))
    strips = torch.einsum("rinh,nchw->ricw", down, image)
    return torch.einsum("ricw,rjw->rcij", strips, _matrix(columns, width))


def _matrix(taps: _Taps, length: int) -> Tensor:
    return taps.weights.new_zeros(*taps.weights.shape[:2], length).scatter_add(2, taps.positions, taps.weights)


@operator("MaxRoiPool")
def max_roi_pool(x: Tensor, rois: Tensor, *, pooled_shape: list[int], spatial_scale: float = 1.0) -> Tensor:
    scaled = rois[:, 1:].detach().float() * spatial_scale
    left, top, right, bottom = (scaled.sign() * (scaled.abs() + 0.5).floor()).unbind(1)  # halves round away from zero
    rows = _bin_masks(top, bottom, pooled_shape[0], x.shape[2])
    columns = _bin_masks(left, right, pooled_shape[1], x.shape[3])
    strips = _bin_maxima(x.index_select(0, rois[:, 0].long()), rows)
    y = _bin_maxima(strips.mT, columns).mT
    filled = rows.any(2)[:, None, :, None] & columns.any(2)[:, None, None, :]
    return torch.where(filled, y, 0)


def _bin_masks(first: Tensor, last: Tensor, bins: int, length: int) -> Tensor:
    """Tell, by region, bin and position along one axis, whether the bin covers the position."""
    bin_size = (last - first + 1).clamp(min=1).reshape(-1, 1, 1) / bins
    edges = torch.arange(bins + 1, device=first.device).unsqueeze(1) * bin_size
    positions = torch.arange(length, device=first.device) - first.reshape(-1, 1, 1)
    return (positions >= edges[:, :-1].floor()) & (positions < edges[:, 1:].ceil())


def _bin_maxima(images: Tensor, masks: Tensor) -> Tensor:
    """Pool the rows of each region's image.

    To spare memory it takes one bin at a time, and uses `max`, which saves only indices.
    """
    maxima = [torch.where(mask[:, None, :, None], images, -math.inf).max(2).values for mask in masks.unbind(1)]
    return torch.stack(maxima, dim=2)
