"""Tells which ONNX file of a folder or a zip is the model. The dashboard's `model-folders.js` has the same rule."""

import posixpath
from collections.abc import Collection
from pathlib import PurePosixPath

from onnxfit.errors import InvalidModel, listed

# The exporters' names for a model at full precision, best first. A merged decoder also runs with its cache.
USUAL_NAMES = ("model.onnx", "decoder_model_merged.onnx", "decoder_model.onnx")
ONNX_FOLDER = "onnx"  # where a repository on a model hub keeps its exports
_ENCODER = "encoder_model.onnx"  # beside it, a decoder is only half of a model


def is_onnx(name: str) -> bool:
    return name.lower().endswith(".onnx")


def main_model(paths: Collection[str], what: str) -> str:
    """Choose the model among the relative paths of ONNX files. `what` names their folder or zip, for a refusal."""
    if not paths:
        raise InvalidModel(f"{what} holds no .onnx file. Export a PyTorch or Keras checkpoint to ONNX first.")
    if len(paths) == 1:
        return next(iter(paths))
    by_place = {PurePosixPath(path.lstrip("/")): path for path in paths}
    top = PurePosixPath(posixpath.commonpath([place.parent for place in by_place]))
    for name in USUAL_NAMES:
        for folder in (top, top / ONNX_FOLDER):
            if folder / name in by_place and folder / _ENCODER not in by_place:
                return by_place[folder / name]
    names = listed(sorted(path[-200:] for path in paths))
    raise InvalidModel(f"{what} holds {len(paths):,} ONNX models, and none is clearly the main one: {names}. Give one.")
