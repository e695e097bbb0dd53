"""Turns images and masks into small pictures for a gallery, and gives each class its colour."""

import base64
import colorsys
import io
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageColor

from onnxfit.schemas.galleries import Box, LegendEntry

_LONGEST_SIDE = 640
_LONGEST_LOSSLESS_SIDE = 128  # smaller images are shown enlarged, and JPEG's blocks would be too
# All are bright, so that they stand out on a photograph and black text can be read on them.
_COLOURS = ("#ffb000", "#00d5ff", "#4cf06a", "#ff5fc8", "#ff5c47", "#a98bff", "#f3f33a", "#5c9dff", "#20d6b0")
_GOLDEN_SHARE = 0.618034  # steps of this share of the colour wheel never come back to a hue
_IGNORED = LegendEntry(name="(ignored)", colour="#9a9a9a")
_MASK_OPACITY = 120  # of 255


def thumbnail(image: Image.Image) -> Image.Image:
    """Scale an image down to a gallery's size, in RGB, with white behind any transparent parts."""
    small = image.convert("RGBA" if image.has_transparency_data else "RGB")
    small.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    if small.mode == "RGBA":
        small = Image.alpha_composite(Image.new("RGBA", small.size, "white"), small).convert("RGB")
    return small


def encoded(image: Image.Image) -> str:
    """Write a thumbnail or an overlay as a file, in base64."""
    file = io.BytesIO()
    if image.mode == "RGBA" or max(image.size) <= _LONGEST_LOSSLESS_SIDE:
        image.save(file, "PNG")
    else:
        image.save(file, "JPEG", quality=85)
    return base64.b64encode(file.getvalue()).decode()


def decoded(text: str) -> Image.Image:
    """Open what `encoded` wrote."""
    return Image.open(io.BytesIO(base64.b64decode(text)))


class Legend:
    """Draws annotations, and notes which classes they had.

    A class's colour follows from its place in `classes`, so it is the same on every page. Any other class comes after.
    """

    def __init__(self, classes: Iterable[object] = ()) -> None:
        self._places = {name: place for place, name in enumerate(dict.fromkeys(map(str, classes)))}
        self._shown: dict[str, str] = {}  # the colours, by name
        self._background: LegendEntry | None = None
        self._ignored: LegendEntry | None = None

    def box(self, corners: Iterable[float], label: object, score: float | None = None, is_crowd: bool = False) -> Box:
        """Describe one object. A box that reaches past the image is cut at its edge."""
        self._colour_of(str(label))
        inside = np.nan_to_num(np.array(list(corners), float)).clip(0, 1)
        return Box(corners=inside.round(5).tolist(), label=str(label), score=score, is_crowd=is_crowd)

    def overlay(self, labels: NDArray[Any], classes: Sequence[object], size: tuple[int, int]) -> str:
        """Draw a mask at this width and height. A label is a place in `classes`, and any other is an ignored pixel."""
        resized = Image.fromarray(labels.astype(np.int32)).resize(size, Image.Resampling.NEAREST)
        labels = np.asarray(resized)
        pixels = np.zeros((*labels.shape, 4), np.uint8)
        for label in np.unique(labels).tolist():
            if colour := self._mask_colour(label, classes):
                pixels[labels == label] = (*ImageColor.getrgb(colour), _MASK_OPACITY)
        return encoded(Image.fromarray(pixels))

    def entries(self) -> list[LegendEntry]:
        """List the classes that have been drawn."""
        names = sorted(self._shown, key=self._place_of)
        entries = [LegendEntry(name=name, colour=self._shown[name]) for name in names]
        return [entry for entry in (self._background, *entries, self._ignored) if entry]

    def _mask_colour(self, label: int, classes: Sequence[object]) -> str | None:
        if not 0 <= label < len(classes):
            self._ignored = _IGNORED
            return _IGNORED.colour
        name = str(classes[label])
        if label == 0:  # nearly always the background
            self._background = LegendEntry(name=name, colour=None)
            return None
        return self._colour_of(name)

    def _colour_of(self, name: str) -> str:
        place = self._place_of(name)
        if place < len(_COLOURS):
            colour = _COLOURS[place]
        else:
            shares = colorsys.hsv_to_rgb(place * _GOLDEN_SHARE % 1, 0.45 + place % 3 * 0.15, 1)
            colour = "#" + bytes(round(share * 255) for share in shares).hex()
        self._shown[name] = colour
        return colour

    def _place_of(self, name: str) -> int:
        return self._places.setdefault(name, len(self._places))
