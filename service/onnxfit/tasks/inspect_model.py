"""Checks and describes an uploaded model."""

from pathlib import Path

from onnxfit.errors import InvalidModel, first_line
from onnxfit.graph.files import open_model
from onnxfit.graph.upload.accept import accept_upload, check
from onnxfit.planning.weights.trainability import Trainability
from onnxfit.schemas.job_protocol import ModelFile
from onnxfit.settings import DEFAULT_MAX_UNPACKED_SIZE


def run(
    file: Path, external_data: dict[str, Path], scratch: Path, most_bytes: int = DEFAULT_MAX_UNPACKED_SIZE
) -> ModelFile:
    path = accept_upload(file, external_data, scratch, most_bytes)
    model = open_model(path, scratch)
    check(model)
    try:
        description = Trainability(model).describe()
    except (ValueError, KeyError, IndexError, TypeError) as error:  # the checker stops at an operator it does not know
        raise InvalidModel(f"The file is not a valid ONNX model: {first_line(error)}") from error
    return ModelFile(path, description, model.zipped)
