"""Writes a workload's model and data, and the same weights as arrays for the peers that read no ONNX."""

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from sklearn.datasets import make_regression

from benchmarks._service import make_mlp
from benchmarks.first_job.small_models.workloads import TUTORIAL
from benchmarks.peers.case import SEED
from benchmarks.peers.networks import Mnist


def write_files(workload, case):
    random = np.random.default_rng(SEED)
    model = make_mlp(workload.sizes, random)
    if workload is TUTORIAL:
        features, target = make_regression(workload.recipe.rows, n_features=10, bias=2, random_state=SEED)
        data = {"X": features.astype(np.float32), "target": target.astype(np.float32)[:, None]}
        _draw_as_the_job_will(model)
    else:
        data = dict(zip(("X", "target"), Mnist().data(workload.recipe.rows, random).values(), strict=True))
    if workload.takes_bytes:
        data["X"] = np.uint8(data["X"] * 256)
        _take_bytes(model)
    case.files.mkdir(exist_ok=True)
    onnx.save(model, case.model)
    np.savez(case.dataset, **data)
    np.savez(case.weights, **{each.name: numpy_helper.to_array(each) for each in model.graph.initializer})


def _take_bytes(model):
    """Have the model take pixels from 0 to 255, and scale them itself."""
    graph = model.graph
    graph.input[0].type.tensor_type.elem_type = TensorProto.UINT8
    graph.node[0].input[0] = "scaled"
    graph.node.insert(0, helper.make_node("Cast", ["X"], ["pixels"], to=TensorProto.FLOAT))
    graph.node.insert(1, helper.make_node("Mul", ["pixels", "scale"], ["scaled"]))
    graph.initializer.append(numpy_helper.from_array(np.array(1 / 255, np.float32), "scale"))


def _draw_as_the_job_will(model):
    """Give the file the weights of `init: normal`, so that the peers start where onnxfit does."""
    generator = torch.Generator().manual_seed(SEED)
    for each in model.graph.initializer:
        each.CopyFrom(numpy_helper.from_array(torch.empty(*each.dims).normal_(generator=generator).numpy(), each.name))
