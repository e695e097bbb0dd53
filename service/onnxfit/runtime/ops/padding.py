"""Padding and cropping."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from onnxfit.runtime.ops.common import table
from onnxfit.runtime.ops.spatial.windows import padded
from onnxfit.runtime.registry import Ints, Raw, operator
from onnxfit.runtime.values import Known, Unsupported

Margins = list[tuple[int, int]]  # for each axis, what is added before and after it; a negative amount crops
# "wrap" is left out: torch's "circular" has no kernel of its own, and is made of in-place copies.
_TORCH_MODES = {"reflect": "reflect", "edge": "replicate"}


@operator("Pad", since=11)
def pad(x: Tensor, pads: Ints, value: Raw = None, axes: Ints | None = None, *, mode: str = "constant") -> Tensor:
    margins = [(0, 0)] * x.ndim
    if axes is None:
        axes = list(range(x.ndim))
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        margins[axis] = (before, after)
    if mode != "constant":
        return _pad_with_own_values(x, margins, mode)
    if isinstance(value, Tensor) and value.numel():  # the graph computes it, so it may need a gradient
        inside = padded(torch.ones(x.shape, dtype=torch.bool, device=x.device), margins)
        return torch.where(inside, padded(x, margins), value.reshape(()))
    constant = np.ravel(value.python()).tolist() if isinstance(value, Known) else []
    return padded(x, margins, *constant)


@operator("Pad", since=2)
def pad_by_attributes(x: Tensor, *, pads: list[int], mode: str = "constant", value: float = 0.0) -> Tensor:
    margins = list(zip(pads[: x.ndim], pads[x.ndim :], strict=True))
    if mode != "constant":
        return _pad_with_own_values(x, margins, mode)
    return padded(x, margins, value)


def _pad_with_own_values(x: Tensor, margins: Margins, mode: str) -> Tensor:
    """Pad by reflecting, repeating the edge or wrapping around: with torch's kernel if it fits, or else by indexing."""
    if mode not in ("reflect", "edge", "wrap"):
        raise Unsupported(f"the padding mode {mode!r}")
    # As in onnxruntime, cropping comes first: what is cropped is not reflected or wrapped.
    x = padded(x, [(min(before, 0), min(after, 0)) for before, after in margins])
    margins = [(max(before, 0), max(after, 0)) for before, after in margins]

    only_spatial = 3 <= x.ndim <= 5 and margins[:2] == [(0, 0), (0, 0)]
    short = all(max(margin) < length for margin, length in zip(margins, x.shape, strict=True))
    if only_spatial and short and x.is_floating_point() and mode in _TORCH_MODES:
        return F.pad(x, [amount for margin in reversed(margins[2:]) for amount in margin], _TORCH_MODES[mode])
    for axis, margin in enumerate(margins):
        if any(margin):
            sources = np.pad(np.arange(x.shape[axis]), margin, mode)  # type: ignore[call-overload]
            x = x.index_select(axis, table(sources, x))
    return x


@operator("CenterCropPad", since=18)
def center_crop_pad(x: Tensor, shape: Ints, *, axes: list[int] | None = None) -> Tensor:
    margins = [(0, 0)] * x.ndim
    for axis, length in zip(axes or range(x.ndim), shape, strict=True):
        change = length - x.shape[axis]
        before = int(change / 2)  # the odd element is added, or cropped, at the far end
        margins[axis] = (before, change - before)
    return padded(x, margins)
