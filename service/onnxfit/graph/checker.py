"""Runs ONNX's own checker on an opened model."""

import onnx
from onnx import ModelProto

from onnxfit.graph.protos import external_tensors

_NO_FILE = "#large"  # the checker looks for no file whose name begins with "#"


def checkers_fault(model: ModelProto, with_shapes: bool = False) -> Exception | None:
    """Return what the checker finds wrong with the model, or None. It rejects some files that work."""
    try:
        onnx.checker.check_model(_without_files(model), full_check=with_shapes)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError) as fault:
        return fault
    return None


def _without_files(model: ModelProto) -> ModelProto:
    if not external_tensors(model):
        return model
    copy = ModelProto()
    copy.CopyFrom(model)
    for tensor in external_tensors(copy):
        tensor.ClearField("external_data")
        tensor.external_data.add(key="location", value=_NO_FILE)
    return copy
