"""Where an image lies on a model's input, once it is resized, cropped, padded and perhaps moved at random.

An image, its boxes and its mask all follow one `Placement`. Sizes are (height, width).
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from onnxfit.data.lazy import Array

Size = tuple[int, int]
# A thin strip would grow to gigabytes. Above this size, only the part of an image that is kept is resized.
MOST_RESIZED_PIXELS = 2**26


class Span(NamedTuple):
    """Where an image lies along one axis of the input, in the input's pixels."""

    side: int  # of the input
    start: int  # negative if the image's beginning is cut off
    length: int  # of the whole resized image
    is_flipped: bool = False  # the visible part is mirrored where it lies, so any padding stays on its side

    @property
    def on_input(self) -> slice:
        """The input's pixels that show the image. All others are padding."""
        return slice(max(self.start, 0), min(self.start + self.length, self.side))

    @property
    def of_image(self) -> slice:
        """The resized image's pixels that are visible."""
        return slice(self.on_input.start - self.start, self.on_input.stop - self.start)

    def moved(self, edges: Array) -> Array:
        """Turn pairs of edges from fractions of the image into fractions of the input, clipped to what is visible."""
        first, last = self.on_input.start, self.on_input.stop
        pixels = (self.start + edges * self.length).clip(first, last)
        if self.is_flipped:
            pixels = (first + last - pixels)[:, ::-1]
        return np.asarray(pixels / self.side)

    def scaled_and_shifted(self, factor: float, shift: float) -> "Span":
        """Scale the image around the middle of its visible part, and shift it by a fraction of the input's side."""
        middle = (self.on_input.start + self.on_input.stop) / 2
        start = middle + (self.start - middle) * factor + shift * self.side
        return self._replace(start=round(start), length=max(1, round(self.length * factor))).in_view()

    def in_view(self) -> "Span":
        """Move the image as little as it takes for one pixel to be visible."""
        return self._replace(start=min(max(self.start, 1 - self.length), self.side - 1))


class Placement(NamedTuple):
    """Where one image lies on the model's input."""

    down: Span
    across: Span

    @property
    def on_input(self) -> tuple[slice, slice]:
        return self.down.on_input, self.across.on_input

    def visible(self, image: Image.Image, resampling: Image.Resampling) -> Array:
        """Return the pixels that go `on_input`, from the whole image at any size."""
        rows, columns = self.down.of_image, self.across.of_image
        left, top, right, bottom = columns.start, rows.start, columns.stop, rows.stop
        if image.size == (self.across.length, self.down.length):
            part = image.crop((left, top, right, bottom))
        else:
            across, down = image.width / self.across.length, image.height / self.down.length
            box = left * across, top * down, min(right * across, image.width), min(bottom * down, image.height)
            part = image.resize((right - left, bottom - top), resampling, box)
        pixels = np.asarray(part)
        if self.across.is_flipped:
            pixels = pixels[:, ::-1]
        if self.down.is_flipped:
            pixels = pixels[::-1]
        return pixels


@dataclass(frozen=True)
class Geometry:
    """The fields of the spec's `Image` that move pixels, with every choice made."""

    resize: int | Size
    crop: Size
    crop_rounding: str
    fit: str | None
    pad_position: str | None
    flip: str | None
    random_crop: bool
    random_scale: tuple[float, float] | None
    random_shift: float | None

    @property
    def moves(self) -> bool:
        """Whether an image's place differs from epoch to epoch."""
        return bool(self.flip or self.random_crop or self.random_scale or self.random_shift)

    def resized(self, size: Size) -> Size:
        """The size that `resize` and `fit` give an image. A shorter side is rounded as in torchvision."""
        height, width = size
        if isinstance(self.resize, int):
            return self.resize * height // min(size), self.resize * width // min(size)
        if self.fit == "line":  # rounded up, as in PaddleOCR
            return self.resize[0], min(-(-self.resize[0] * width // height), self.resize[1])
        if self.fit != "letterbox":
            return self.resize
        factor = min(self.resize[0] / height, self.resize[1] / width)
        return max(1, round(height * factor)), max(1, round(width * factor))

    def place(self, size: Size, rng: np.random.Generator | None) -> Placement:
        """Place an image of this size. Without an `rng`, nothing is random and the crop is central.

        Stored jobs repeat their results by the order of the draws, so any new one must come last.
        """
        resized = self.resized(size)
        frame = resized if isinstance(self.resize, int) else self.resize  # the image with its letterbox
        down, across = (self._cropped(*sides, rng) for sides in zip(self.crop, resized, frame, strict=True))
        if rng is None:
            return Placement(down, across)

        if self.flip in ("horizontal", "both"):
            across = across._replace(is_flipped=rng.random() < 0.5)
        if self.flip in ("vertical", "both"):
            down = down._replace(is_flipped=rng.random() < 0.5)
        if self.random_scale or self.random_shift:
            factor = rng.uniform(*(self.random_scale or (1, 1)))
            shifts = rng.uniform(-1, 1, 2) * (self.random_shift or 0)
            down = down.scaled_and_shifted(factor, shifts[0])
            across = across.scaled_and_shifted(factor, shifts[1])
        return Placement(down, across)

    def _cropped(self, side: int, length: int, frame: int, rng: np.random.Generator | None) -> Span:
        """Along one axis, put the image in its frame, and cut the input's `side` out of that."""
        padding = 0
        if self.pad_position == "around":
            padding = (frame - length) // 2
        if rng and self.random_crop:
            cut = int(rng.integers(frame - side + 1))
        elif self.crop_rounding == "down":
            cut = (frame - side) // 2
        else:
            cut = round((frame - side) / 2)
        return Span(side, padding - cut, length).in_view()
