"""Images of lines of text, which share a height and differ in width."""

from functools import cached_property

import numpy as np

from onnxfit.data.images.decoded import DecodedImages
from onnxfit.data.images.files import upright_size
from onnxfit.data.lazy import Array, FileColumn


class DecodedLines(DecodedImages):
    """Lines for an input of any width. They are padded to one width, but callers give the model each at its own."""

    @cached_property
    def lengths(self) -> Array:
        """The width of each row, as the model is given it by itself."""
        transform = self.transform
        widths = np.array([transform.resized((height, width))[1] for height, width in sizes_of(self.files).tolist()])
        return widths.clip(transform.min_width or 1, transform.crop[1])


def sizes_of(files: FileColumn) -> Array:
    """The height and the width of each upright image. A missing one counts as a single pixel."""
    height, width = files.facts["shape"][:2]
    if height and width:
        return np.broadcast_to([height, width], (len(files), 2))
    return np.array([(1, 1) if lacks else upright_size(files[row]) for row, lacks in enumerate(files.missing())])
