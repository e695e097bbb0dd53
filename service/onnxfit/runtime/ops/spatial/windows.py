"""Where the sliding windows of a convolution or a pool lie."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from onnxfit.graph.stored import Array
from onnxfit.runtime.values import Unsupported

SAME = ("SAME_UPPER", "SAME_LOWER")


@dataclass(frozen=True)
class Window:
    """A window that slides along one spatial axis."""

    length: int  # of the axis, before padding
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int
    ceil_mode: bool = False

    @property
    def extent(self) -> int:
        """The length that the dilated kernel spans."""
        return (self.kernel - 1) * self.dilation + 1

    @property
    def count(self) -> int:
        """How many positions the window takes, which is the length of the output."""
        room = self.before + self.length + self.after - self.extent
        if not self.ceil_mode:
            return room // self.stride + 1
        count = -(-room // self.stride) + 1
        last_starts_outside = (count - 1) * self.stride >= self.before + self.length
        return count - 1 if last_starts_outside else count

    @property
    def overhang(self) -> int:
        """How far the last window reaches beyond the axis. Negative if the axis has elements to spare."""
        return (self.count - 1) * self.stride + self.extent - self.before - self.length

    def positions(self) -> Array:
        """Return, for each output and each element of the kernel, the position on the unpadded axis."""
        starts = np.arange(self.count) * self.stride - self.before
        return starts[:, None] + np.arange(self.kernel) * self.dilation

    def fits_even_padding(self, ceil_mode: bool = False) -> bool:
        """Whether the windows stay the same with both ends padded like the first, which is all that torch offers."""
        return self.before >= 0 and replace(self, after=self.before, ceil_mode=ceil_mode).count == self.count


def sliding(
    lengths: Sequence[int],
    kernel: Sequence[int],
    strides: Sequence[int] | None,
    dilations: Sequence[int] | None,
    pads: Sequence[int] | None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> list[Window]:
    """Build a window for each spatial axis, from a node's attributes."""
    rank = len(lengths)
    if auto_pad not in ("", "NOTSET", "VALID", *SAME):
        raise Unsupported(f"auto_pad {auto_pad!r}")
    if not pads or auto_pad == "VALID":
        pads = [0] * (2 * rank)
    axes = zip(lengths, kernel, strides or [1] * rank, dilations or [1] * rank, pads[:rank], pads[rank:], strict=True)
    windows = [replace(Window(*axis), ceil_mode=bool(ceil_mode)) for axis in axes]
    if auto_pad in SAME:
        return [_padded_to_same(window, auto_pad) for window in windows]
    return windows


def _padded_to_same(window: Window, auto_pad: str) -> Window:
    last_start = (window.length - 1) // window.stride * window.stride
    before, after = split_padding(max(0, last_start + window.extent - window.length), auto_pad)
    return replace(window, before=before, after=after)


def split_padding(total: int, auto_pad: str) -> tuple[int, int]:
    """Split padding between the two ends. The odd element goes last for SAME_UPPER, and otherwise first."""
    half = total // 2
    return (half, total - half) if auto_pad == "SAME_UPPER" else (total - half, half)


def padded(x: Tensor, margins: Sequence[tuple[int, int]], value: float = 0) -> Tensor:
    """Pads the last axes of `x`, given in their own order. A negative margin crops."""
    amounts = [amount for margin in reversed(margins) for amount in margin]
    if amounts and min(amounts) < 0 < max(amounts):  # a crop may reach into the padding of the other end
        x = torch.constant_pad_nd(x, [max(amount, 0) for amount in amounts], value)
        amounts = [min(amount, 0) for amount in amounts]
    return torch.constant_pad_nd(x, amounts, value) if any(amounts) else x


def spatial_rank(x: Tensor) -> int:
    if not 1 <= x.ndim - 2 <= 3:
        raise Unsupported(f"{x.ndim - 2} spatial axes")
    return x.ndim - 2
