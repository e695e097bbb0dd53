"""Finds what an annotation's coordinates refer to: the upright image, the image as stored, or another size of it.

A camera stores a photo sideways, and says in its EXIF data how to turn it. Some labelling tools turn it and some do
not. The size that they state tells which, and where it cannot, the image is taken as upright, as people see it.
"""

from dataclasses import dataclass

import numpy as np
from PIL import ExifTags

from onnxfit.data.images.checked import CheckedImages
from onnxfit.data.images.files import open_within_limit
from onnxfit.data.lazy import Array
from onnxfit.data.media.remarks import Remarks

Size = tuple[float, float]  # width and height
# The EXIF orientations that swap the axes, each with whether x and y are then mirrored
_QUARTER_TURNS = {5: (False, False), 6: (True, False), 7: (True, True), 8: (False, True)}


@dataclass(frozen=True)
class Frame:
    """The size that coordinates count in, and the quarter turn, if any, that makes them upright."""

    size: Size
    turn: tuple[bool, bool] | None = None

    def upright_points(self, points: Array) -> Array:
        """Turn pairs of x and y into fractions of the upright image."""
        fractions = points.reshape(-1, 2) / self.size
        if self.turn is None:
            return fractions
        return np.where(self.turn, 1 - fractions[:, ::-1], fractions[:, ::-1])

    def upright_boxes(self, corners: Array) -> Array:
        """Turn boxes into fractions of the upright image. One whose corners are the wrong way round stays so."""
        upright = self.upright_points(corners).reshape(-1, 2, 2)
        if self.turn is not None:
            upright = np.where(self.turn, upright[:, ::-1], upright)
        return upright.reshape(-1, 4)

    def upright_pixels(self, pixels: Array) -> Array:
        if self.turn is None:
            return pixels
        mirrors_x, mirrors_y = self.turn
        return pixels.T[:: -1 if mirrors_y else 1, :: -1 if mirrors_x else 1]


def stored_frame(path: str, images: CheckedImages, size: Size) -> Frame | None:
    """The frame of the image as it is stored, if that has this `size` and the upright image has not."""
    width, height = images.size_of(path)
    if size != (height, width) or width == height:
        return None
    orientation = open_within_limit(images.archive.read(path)).getexif().get(ExifTags.Base.Orientation)
    if orientation not in _QUARTER_TURNS:
        return None
    return Frame(size, _QUARTER_TURNS[orientation])


def frame_of(path: str, images: CheckedImages, stated: Size | None, reach: Size, remarks: Remarks) -> Frame:
    """Find the frame of an image's boxes. `reach` is their largest x and y."""
    real = images.size_of(path)
    if stated is None or stated == real:
        return Frame(real)
    if frame := stored_frame(path, images, stated):
        return frame

    def fits(size: Size) -> bool:
        return reach[0] <= size[0] + 1 and reach[1] <= size[1] + 1

    # Some tools swap the width and the height, or state one size for all images.
    if fits(real) and (stated == real[::-1] or not fits(stated)):
        sentence = "{} of the images have another size than their annotations state, which was taken for a mistake"
        remarks.add("size_differs", sentence, path)
        return Frame(real)
    sentence = "{} of the images have another size than their annotations state, and the boxes were scaled to fit"
    remarks.add("size_differs", sentence, path)
    return Frame(stated)
