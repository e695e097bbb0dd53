"""onnxruntime-training on the same ONNX file. This module runs in that package's own environment."""

import sys
import tempfile
from functools import partial
from pathlib import Path
from types import ModuleType

import numpy as np
import onnx
import onnxruntime

from benchmarks.peers.rounds import Unable, time_epochs

# The package imports torch, which it does not declare, for wrappers that its own training API never uses.
sys.modules["onnxruntime.training.optim"] = ModuleType("optim")

from onnxruntime.training import api, artifacts, onnxblock  # noqa: E402

_LOSSES = {"mse": artifacts.LossType.MSELoss, "cross_entropy": artifacts.LossType.CrossEntropyLoss}
_CANNOT = {
    "resnet-bf16": "it has no mixed precision for an ONNX file",
    "sparse": "it has neither Adagrad nor sparse updates",
    "baked": "it takes only the batch size that the file has",
}


def write_artifacts(case, folder):
    model, options = onnx.load(case.model), case.recipe.optimizer
    weights = [each.name for each in model.graph.initializer if each.data_type == onnx.TensorProto.FLOAT and each.dims]
    decay = options.get("weight_decay", 0.01 if options["kind"] == "adamw" else 0.0)
    optimizer = (
        onnxblock.optim.SGD() if options["kind"] == "sgd" else onnxblock.optim.AdamW(eps=1e-8, weight_decay=decay)
    )
    loss = _LOSSES[case.recipe.loss]
    artifacts.generate_artifacts(model, weights, loss=loss, optimizer=optimizer, artifact_directory=folder)
    update = onnx.load(path := folder / "optimizer_model.onnx")
    for attribute in (each for node in update.graph.node for each in node.attribute if each.name == "adam_mode"):
        attribute.i = 0  # torch's maths, which the builder has no option for
    onnx.save(update, path)


def train_epoch(module, optimizer, columns, batches):
    total = 0.0
    for rows in batches:
        total += float(module(*(column[rows] for column in columns)))
        optimizer.step()
        module.lazy_reset_grad()
    return total / len(batches)


def _round(case, folder, data):
    settings, options = onnxruntime.SessionOptions(), case.recipe.optimizer
    settings.intra_op_num_threads, settings.inter_op_num_threads = case.threads, 1
    state = api.CheckpointState.load_checkpoint(folder / "checkpoint")
    module = api.Module(folder / "training_model.onnx", state, device=case.device, session_options=settings)
    optimizer = api.Optimizer(folder / "optimizer_model.onnx", module)
    optimizer.set_learning_rate(options["learning_rate"])
    columns = [data.get(name, data["target"]) for name in module.input_names()]
    result = time_epochs(case, partial(train_epoch, module, optimizer, columns))
    if options.get("momentum"):
        result.same_maths = False
        result.note = "it has no momentum, so it ran plain SGD at the same rate; its loss is not compared"
    return result


def _check_device(device):
    """Its wheel brings no CUDA libraries, and the machine may lack those that it was built for."""
    try:
        onnxruntime.OrtValue.ortvalue_from_shape_and_type([1], np.float32, device)
    except RuntimeError as error:
        raise Unable(f"it cannot use this device: {str(error).strip().splitlines()[0]}") from error


def rounds(case):
    if case.name in _CANNOT:
        raise Unable(_CANNOT[case.name])
    _check_device(case.device)
    with tempfile.TemporaryDirectory(dir=case.folder) as name:
        write_artifacts(case, Path(name))
        data = case.data()
        while True:
            yield _round(case, Path(name), data)
