"""Runs a task on a tiny made-up model and dataset, so that the process is quick at the real one."""

from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxfit.schemas.job_protocol import Assignment, Report
from onnxfit.schemas.tasks import CheckSpec, InspectModel, ReadDataset, Rehearse, Train
from onnxfit.spec import JobSpec

_ROWS, _WIDTH = 64, 10
_CHECKPOINT_SECONDS = 60
_SPEC = JobSpec.model_validate(
    {
        "model_id": "model",
        "dataset_id": "data",
        "optimizer": {"learning_rate": 0.01},
        "epochs": 2,
        "batch_size": 4,
        "device": "cpu",  # a child that waits must not hold a GPU's memory
        "mismatch": "train",
    }
)


class _Unheard:
    """A channel that nobody listens to."""

    def send(self, report: Report) -> None:
        pass

    def stop_requested(self) -> bool:
        return False


@Rehearse.implementation
def rehearse(order: Rehearse) -> None:
    """Run the task that is to come, on what the tasks before it would have left."""

    def scratch() -> Path:
        return Path(mkdtemp(dir=order.scratch))

    model, arrays = _write_model(order.scratch), _write_arrays(order.scratch)
    if order.task is InspectModel:
        InspectModel(model, {}, scratch()).run()
        return
    files = {"model": model, "data": ReadDataset(arrays, arrays.name, scratch()).run().path}
    if order.task is ReadDataset:
        table = _write_table(order.scratch)
        ReadDataset(table, table.name, scratch()).run()
    elif order.task is CheckSpec:
        CheckSpec(_SPEC, files, scratch()).run()
    elif order.task is Train:
        assignment = Assignment(_SPEC, files, None, "cpu", 1, _CHECKPOINT_SECONDS, order.cache_dir, order.cache_bytes)
        Train(assignment, scratch()).run(_Unheard())


def _write_model(folder: Path) -> Path:
    """Write a network with one hidden layer, in both of the usual forms of a dense layer."""
    random = np.random.default_rng(0)
    shapes = {"w1": (_WIDTH, _WIDTH), "b1": (_WIDTH,), "w2": (_WIDTH, 1), "b2": (1,)}
    weights = [numpy_helper.from_array(random.standard_normal(shapes[name], np.float32), name) for name in shapes]
    nodes = [
        helper.make_node("MatMul", ["x", "w1"], ["product"]),
        helper.make_node("Add", ["product", "b1"], ["sum"]),
        helper.make_node("Relu", ["sum"], ["hidden"]),
        helper.make_node("Gemm", ["hidden", "w2", "b2"], ["y"]),
    ]
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["rows", _WIDTH])
    y = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["rows", 1])
    graph = helper.make_graph(nodes, "rehearsal", [x], [y], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    path = folder / "model.onnx"
    path.write_bytes(model.SerializeToString())
    return path


def _write_arrays(folder: Path) -> Path:
    x = np.random.default_rng(1).standard_normal((_ROWS, _WIDTH), np.float32)
    path = folder / "data.npz"
    np.savez(path, x=x, target=x.sum(axis=1, keepdims=True))
    return path


def _write_table(folder: Path) -> Path:
    path = folder / "data.csv"
    path.write_text("size,count,kind\n" + "1.5,2,small\n20.25,3,large\n" * (_ROWS // 2))
    return path
