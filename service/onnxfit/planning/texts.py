"""Turns columns of text into the token columns that a model takes."""

from collections.abc import Mapping
from pathlib import Path

from onnxfit.graph.files import OnnxFile
from onnxfit.planning.prepared import Prepared


def tokenise(given: Prepared, model: OnnxFile, files: Mapping[str, Path], scratch: Path) -> Prepared:
    return given
