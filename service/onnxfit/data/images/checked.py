"""An upload's images, each of which has been decoded once."""

from onnxfit.data.images.files import IMAGES, checked_shape
from onnxfit.data.media.checked import CheckedFiles


class CheckedImages(CheckedFiles):
    """Images of an archive that are known to decode. A shape is the height, the width and the channels."""

    medium = IMAGES

    def size_of(self, path: str) -> tuple[int, int]:
        """An image's width and height, when it stands upright."""
        height, width, _ = self.shapes[path]
        return width, height

    def _decoded_shape(self, path: str, content: bytes) -> tuple[int, ...]:
        return checked_shape(path, content)
