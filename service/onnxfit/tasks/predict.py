"""Runs a model on the inputs of a request, and writes the answer."""

from pathlib import Path

from onnxfit.data.json_inputs import read_inputs
from onnxfit.data.json_outputs import write_outputs
from onnxfit.graph.files import open_model
from onnxfit.graph.interface import inputs_of, outputs_of
from onnxfit.runtime.prediction import predict
from onnxfit.runtime.reference import reference_runner_for


def run(file: Path, request: Path, max_bytes: int, scratch: Path) -> Path:
    model = open_model(file, scratch)
    inputs = inputs_of(model)
    arrays = read_inputs(request.read_bytes(), inputs)
    judge = reference_runner_for(model, [output.name for output in outputs_of(model)])
    path = scratch / "answer.json"
    write_outputs(path, predict(judge, inputs, arrays, max_bytes), max_bytes)
    return path
