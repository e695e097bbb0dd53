"""Turns columns of image files into the arrays that a model takes."""

from onnxfit.graph.files import OnnxFile
from onnxfit.planning.prepared import Prepared


def decode(given: Prepared, model: OnnxFile) -> Prepared:
    return given
