"""The models and data that several examples start from."""

import warnings
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper
from sklearn.datasets import make_regression
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPRegressor

SEED = 0
SEED_NOTE = f"The tutorial is unseeded, so its figures are one draw among many. This run has seed {SEED}."

# What the two onnxcustom tutorials have in common.
TUTORIAL_SPEC = {
    "schedule": {"kind": "inverse_scaling"},
    "init": "normal",
    "batch_size": 10,
    "seed": SEED,
}


def tutorial_data() -> tuple[np.ndarray, np.ndarray]:
    features, target = make_regression(1000, n_features=10, bias=2, random_state=SEED)
    return features.astype(np.float32), target.astype(np.float32)


def tutorial_network(features: np.ndarray, target: np.ndarray, epochs: int) -> MLPRegressor:
    """Fitted by scikit-learn's own SGD with Nesterov momentum, for exactly so many epochs."""
    network = MLPRegressor(
        hidden_layer_sizes=(10, 10),
        solver="sgd",
        learning_rate_init=5e-5,
        alpha=0,
        batch_size=10,
        max_iter=epochs,
        n_iter_no_change=epochs,
        random_state=SEED,
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return network.fit(features, target)


def tensor(name: str, dtype: type[np.generic], *shape: int) -> onnx.ValueInfoProto:
    """An input or an output with any number of rows, each of `shape`."""
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), ["rows", *shape])


def onnx_file(
    nodes: Sequence[onnx.NodeProto],
    inputs: Sequence[onnx.ValueInfoProto],
    outputs: Sequence[onnx.ValueInfoProto],
    weights: Mapping[str, np.ndarray],
) -> bytes:
    stored = [numpy_helper.from_array(values, name) for name, values in weights.items()]
    graph = helper.make_graph(nodes, "example", inputs, outputs, stored)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8).SerializeToString()


def weights_of(model: onnx.ModelProto) -> dict[str, np.ndarray]:
    return {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
