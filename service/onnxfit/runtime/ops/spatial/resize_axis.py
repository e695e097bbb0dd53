"""Which input positions each output position of a Resize reads, and with what weights, along one axis.

Coordinates are worked out in single precision and in onnxruntime's order of operations, because the last bit decides
which neighbour is the nearest.
"""

import math
from dataclasses import dataclass

import numpy as np

from onnxfit.graph.stored import Array
from onnxfit.runtime.values import Unsupported

_TIE = 1e-6  # onnxruntime counts a coordinate this close to a half as exactly between two neighbours


@dataclass(frozen=True)
class Interpolation:
    """The filter of a linear or cubic Resize."""

    cubic: bool  # or else linear
    coefficient: float
    antialias: bool
    exclude_outside: bool

    def at(self, distance: Array) -> Array:
        """Return the weight of a tap at each distance."""
        if not self.cubic:
            return np.maximum(1 - distance, 0)
        near = (distance - 1) * ((self.coefficient + 2) * distance**2 - distance - 1)
        far = self.coefficient * (distance - 1) * (distance - 2) ** 2
        return np.select([distance <= 1, distance < 2], [near, far], 0)


@dataclass(frozen=True)
class ResizedAxis:
    """One axis of a Resize, which goes from `length` to `resized` positions."""

    length: int
    resized: int
    scale: np.float32
    transformation: str
    crop: tuple[float, float] = (0.0, 1.0)

    @property
    def is_kept(self) -> bool:
        """Whether the axis is unchanged. onnxruntime leaves one of scale 1 alone, whatever the transformation says."""
        return bool(self.scale == 1)

    def coordinates(self) -> Array:
        """Where each output position lies on the input axis."""
        positions = np.arange(self.resized, dtype=np.float32)
        if self.is_kept:
            return positions
        match self.transformation:
            case "pytorch_half_pixel" | "align_corners" if self.resized == 1:
                return positions
            case "half_pixel" | "pytorch_half_pixel":
                return (positions + 0.5) / self.scale - 0.5
            case "half_pixel_symmetric":
                offset = self.length / 2 * (1 - self.resized / (self.scale * self.length))
                return (offset + (positions.astype(np.float64) + 0.5) / self.scale - 0.5).astype(np.float32)
            case "align_corners":
                return positions * (self.length - 1) / (self.resized - 1)
            case "asymmetric":
                return positions / self.scale
            case "tf_half_pixel_for_nn":
                return (positions + 0.5) / self.scale
            case "tf_crop_and_resize":
                start, end = np.array(self.crop, np.float32)
                if self.resized == 1:
                    return positions + 0.5 * (start + end) * (self.length - 1)
                return start * (self.length - 1) + positions * (end - start) * (self.length - 1) / (self.resized - 1)
        raise Unsupported(f"the coordinate transformation {self.transformation!r}")

    def outside(self) -> Array:
        """Whether each output position lies outside the input."""
        coordinates = self.coordinates()
        return (coordinates < 0) | (coordinates > self.length - 1)

    def nearest(self, rounding: str) -> Array:
        """Return the input position that is nearest to each output position."""
        coordinates = self.coordinates().astype(np.float64)
        match rounding:
            case "round_prefer_floor":
                rounded = np.ceil(coordinates - 0.5 - _TIE)
            case "round_prefer_ceil":
                rounded = np.floor(coordinates + 0.5 + _TIE)
            case "floor":
                rounded = np.floor(coordinates)
            case "ceil":
                rounded = np.ceil(coordinates)
            case "simple":  # onnxruntime's name for what it does before opset 11
                rounded = np.ceil(coordinates) if self.scale < 1 else np.floor(coordinates)
            case _:
                raise Unsupported(f"the nearest mode {rounding!r}")
        return self._clipped(rounded)

    def taps(self, interpolation: Interpolation) -> tuple[Array, Array]:
        """Return the input positions and their weights, both as [tap, output position]."""
        coordinates = self.coordinates().astype(np.float64)
        squeeze = min(float(self.scale), 1.0) if interpolation.antialias else 1.0
        radius = 2 if interpolation.cubic else 1
        reach = math.ceil(radius / squeeze)
        positions = np.floor(coordinates) + np.arange(1 - reach, reach + 1)[:, None]
        weights = interpolation.at(np.abs(positions - coordinates) * squeeze)
        # Two taps come to the edge's value anyway.
        if interpolation.exclude_outside and (interpolation.cubic or interpolation.antialias):
            weights = np.where((positions >= 0) & (positions < self.length), weights, 0)
        totals = weights.sum(axis=0)
        return self._clipped(positions), weights / np.where(totals == 0, 1, totals)

    def _clipped(self, positions: Array) -> Array:
        return positions.clip(0, self.length - 1).astype(np.int64)
