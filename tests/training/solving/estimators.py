"""Drifted rows, and the files that real converters write for models fitted on them."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnxmltools import convert_lightgbm, convert_xgboost
from onnxmltools.convert.common.data_types import FloatTensorType
from skl2onnx import to_onnx
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

UNITS = np.float32([1, 10, 1000, 0.01, 1])
NUMBERS, COUNTS, TWO, THREE = "numbers", "counts", "two classes", "three classes"


def rows(task, count, seed, drift=1.0):
    """The features have very different units, and the drift changes the rule for features that already mattered."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(count, len(UNITS)))
    score = x[:, 0] + np.sin(2 * x[:, 1]) + x[:, 2] + drift * (0.8 - 1.5 * x[:, 0]) + random.normal(0, 0.3, count)
    targets = {
        NUMBERS: np.float32(50_000 + 10_000 * score),
        COUNTS: np.float32(random.poisson(np.exp(1 + score / 2))),
        TWO: (score > 0.3).astype(np.int64),
        THREE: np.digitize(score, [-0.3, 1.0]),
    }
    return {"X": np.float32((x + 5).clip(0) * UNITS), "target": targets[task]}


def scaled(estimator):
    return make_pipeline(StandardScaler(), estimator)


def fitted_before_the_drift(estimator, task, **options):
    old = rows(task, 600, seed=0, drift=0)
    return converted(clone(estimator).fit(old["X"], old["target"]), old["X"], **options)


def converted(fitted, features, batch=None, **options):
    library, types = type(fitted).__module__.partition(".")[0], [("X", FloatTensorType([batch, features.shape[1]]))]
    if library == "catboost":
        with tempfile.TemporaryDirectory() as folder:
            fitted.save_model(path := str(Path(folder, "model.onnx")), format="onnx")
            model = onnx.load(path)
        model.graph.input[0].name = model.graph.node[0].input[0] = "X"
        return model
    if library == "sklearn":
        return to_onnx(fitted, features[:1], **options)
    return (convert_xgboost if library == "xgboost" else convert_lightgbm)(fitted, initial_types=types, **options)


def outputs(model, features):
    """All of them, by onnxruntime alone, with a ZipMap's dictionaries as an array."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    batches = features[:, None] if session.get_inputs()[0].shape[0] == 1 else [features]
    found = [session.run(None, {"X": batch}) for batch in batches]
    return [np.concatenate([_as_array(each) for each in output]) for output in zip(*found, strict=True)]


def _as_array(output):
    return np.array([list(row.values()) for row in output]) if isinstance(output, list) else output


def quality(model, data):
    """The accuracy of its labels, or the R² of its numbers."""
    predicted, target = outputs(model, data["X"])[0].reshape(data["target"].shape), data["target"]
    if target.dtype.kind == "i":
        return np.mean(predicted == target)
    return 1 - np.square(predicted - target).mean() / target.var()


def attributes(node):
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


def trees_of(model):
    return [node for node in model.graph.node if node.op_type.startswith("TreeEnsemble")]


def with_the_newer_operator(model, scores):
    """The model's trees as one `TreeEnsemble`, with no labels. It writes a tree once for each score that it adds to."""
    (old,) = trees_of(model)
    given, prefix = attributes(old), "class" if "Classifier" in old.op_type else "target"
    votes = zip(*(given[f"{prefix}_{name}"] for name in ("treeids", "nodeids", "ids", "weights")), strict=True)
    values = {(tree, node, score): value for tree, node, score, value in votes}
    place = {key: at for at, key in enumerate(zip(given["nodes_treeids"], given["nodes_nodeids"], strict=True))}
    branches, leaves = [], []

    def add(tree, node, score):
        at = place[tree, node]
        if given["nodes_modes"][at] == b"LEAF":
            leaves.append((score, values[tree, node, score]))
            return len(leaves) - 1, 1
        branches.append(branch := [given["nodes_featureids"][at], given["nodes_values"][at]])
        number = len(branches) - 1
        for side in ("true", "false"):
            branch.extend(add(tree, given[f"nodes_{side}nodeids"][at], score))
        return number, 0

    roots = [add(tree, 0, score)[0] for tree, score in sorted({(tree, score) for tree, _, score in values})]
    names = ("featureids", "splits", "truenodeids", "trueleafs", "falsenodeids", "falseleafs")
    lists = {f"nodes_{name}": list(column) for name, column in zip(names, zip(*branches, strict=True), strict=True)}
    lists["nodes_splits"] = numpy_helper.from_array(np.float32(lists["nodes_splits"]))
    node = helper.make_node(
        "TreeEnsemble",
        ["X"],
        ["scores"],
        domain="ai.onnx.ml",
        n_targets=scores,
        tree_roots=roots,
        nodes_modes=numpy_helper.from_array(np.zeros(len(branches), np.uint8)),
        leaf_targetids=[score for score, _ in leaves],
        leaf_weights=numpy_helper.from_array(np.float32([value for _, value in leaves])),
        **lists,
    )
    output = helper.make_tensor_value_info("scores", onnx.TensorProto.FLOAT, [None, scores])
    graph = helper.make_graph([node], "trees", model.graph.input, [output])
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("ai.onnx.ml", 5)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)
