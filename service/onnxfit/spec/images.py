"""The spec of how a column of image files becomes a model's input."""

from typing import Literal

from onnxfit.spec.base import Section


class Image(Section):
    """Decode the column's files for the model."""

    kind: Literal["image"]
