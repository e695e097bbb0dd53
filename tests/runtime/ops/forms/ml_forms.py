"""Nodes of ai.onnx.ml, as results of `one_node`."""

from itertools import product

import numpy as np
from onnx import numpy_helper

from tests.runtime.ops.forms.one_node import floats, one_node

TRANSFORMS = ("NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO", "PROBIT")
NUMBER_TYPES = (np.float32, np.float64, np.int64, np.int32)


def ml(op_type, *inputs, opset=1, **node):
    return one_node(op_type, list(inputs), opset=opset, domain="ai.onnx.ml", **node)


def weights(rows):
    """Small enough to keep the scores between 0 and 1, where the probit is defined."""
    return {"coefficients": (floats(rows * 4) / 30).tolist(), "intercepts": (0.5 + floats(rows) / 30).tolist()}


def linear_forms():
    x = floats(6, 4)
    for transform, rows in product(TRANSFORMS, (1, 2, 3)):
        yield ml("LinearRegressor", x, targets=rows, post_transform=transform, **weights(rows))
        if (transform, rows) != ("PROBIT", 1):
            labels = [7, 3, 5][: max(rows, 2)]
            yield ml(
                "LinearClassifier", x, n_outputs=2, classlabels_ints=labels, post_transform=transform, **weights(rows)
            )
    yield ml("LinearRegressor", x[0], coefficients=x[1].tolist())
    yield ml("LinearRegressor", x, coefficients=x[1].tolist(), intercepts=[1.0, 2.0])
    with_zeros = [*x[0].tolist(), 0, 0, 0, 0, *x[1].tolist()]
    yield ml("LinearRegressor", x, coefficients=with_zeros, targets=3, post_transform="SOFTMAX_ZERO")
    for dtype, rows in product(NUMBER_TYPES, (1, 2)):
        yield ml("LinearClassifier", (x * 30).astype(dtype), n_outputs=2, classlabels_ints=[4, 2], **weights(rows))


def support_vector_forms():
    x, shared = floats(6, 4), {"kernel_params": [0.3, 0.5, 3.0], "rho": [0.1]}
    vectors = {"n_supports": 3, "support_vectors": floats(12).tolist(), "coefficients": floats(3).tolist()}
    for one_class, kernel in product((0, 1), ("RBF", "LINEAR", "POLY", "SIGMOID")):
        yield ml("SVMRegressor", x, kernel_type=kernel, one_class=one_class, **shared, **vectors)
    for transform in TRANSFORMS:
        yield ml("SVMRegressor", x, kernel_type="RBF", post_transform=transform, coefficients=x[0].tolist(), **shared)


def scoring_forms():
    """Trees and an SVM, without the labels that are left to onnxruntime."""
    x = floats(6, 4)
    links = {"nodeids": [0, 1, 2], "truenodeids": [1, 0, 0], "falsenodeids": [2, 0, 0], "treeids": [0, 0, 0]}
    splits = {"featureids": [1, 0, 0], "values": [0.1, 0.0, 0.0], "modes": ["BRANCH_LEQ", "LEAF", "LEAF"]}
    stump = {f"nodes_{name}": each for name, each in (links | splits).items()}
    votes = {"treeids": [0, 0], "nodeids": [1, 2], "ids": [0, 0], "weights": [0.2, 0.9]}
    by_target, by_class = ({f"{kind}_{name}": each for name, each in votes.items()} for kind in ("target", "class"))
    vectors = {"support_vectors": floats(12).tolist(), "vectors_per_class": [1, 2], "coefficients": floats(3).tolist()}
    yield ml("TreeEnsembleRegressor", x, n_targets=1, **stump, **by_target)
    for model, feeds in (
        ml("TreeEnsembleClassifier", x, n_outputs=2, classlabels_int64s=[0, 1], **stump, **by_class),
        ml("SVMClassifier", x, n_outputs=2, classlabels_ints=[0, 1], rho=[0.1], **vectors),
    ):
        del model.graph.output[0]
        yield model, feeds


def scaling_forms():
    for dtype, shape in product(NUMBER_TYPES, [(5, 3), (3,), (2, 3, 2)]):
        x = (floats(*shape) * 4).astype(dtype)
        for count in (3, 1):
            yield ml("Scaler", x, offset=floats(count).tolist(), scale=floats(count, seed=1).tolist())
        yield ml("FeatureVectorizer", x, x, x, inputdimensions=[2, 7, 3])
        for indices in ([2, 0, 2], [[1], [0]], 1):
            yield ml("ArrayFeatureExtractor", x, np.int64(indices) % shape[-1])
        for norm in ("MAX", "L1", "L2") if len(shape) < 3 else ():
            yield ml("Normalizer", x, norm=norm)
    for imputed in ([5.0, 6.0, 7.0], [5.0], [5.0, 6.0]):
        yield ml("Imputer", floats(4, 3), imputed_value_floats=imputed, replaced_value_float=np.nan)


def encoding_forms():
    codes = np.int64([[3, -1], [0, 9], [3, 2]])
    yield ml("Binarizer", floats(4, 3), threshold=0.25)
    for dtype in (np.int64, np.float32, np.float64):
        yield ml("OneHotEncoder", (codes * 1.1).astype(dtype), cats_int64s=[3, 0, -1, 3])
    yield ml("OneHotEncoder", codes, cats_int64s=[9, 3, 2, 0, -1], zeros=0)
    for opset, values in product((2, 4), [{"values_int64s": [5, 6, 7]}, {"values_floats": [0.5, 1.5, 2.5]}]):
        yield ml("LabelEncoder", codes, opset=opset, keys_int64s=[3, -1, 3], **values)
        yield ml("LabelEncoder", np.float32(codes), opset=opset, keys_floats=[9.0, 0, 2], default_int64=8, **values)
    tensors = {"keys_tensor": [3.0, 0.0], "values_tensor": [0.1, 0.2], "default_tensor": [4.0]}
    tensors = {name: numpy_helper.from_array(np.float64(each)) for name, each in tensors.items()}
    yield ml("LabelEncoder", np.float64(codes), opset=4, **tensors)


def forms_on_special_values():
    x = np.float32([[np.nan, 1, 0], [2, np.nan, np.inf]])
    for replaced in (np.nan, 1.0):
        yield ml("Imputer", x, imputed_value_floats=[5.0, 6.0, 7.0], replaced_value_float=replaced)
    yield ml("Imputer", np.int64([[1, -1], [-1, 2]]), imputed_value_int64s=[5, 6], replaced_value_int64=-1)
    yield ml("OneHotEncoder", x, cats_int64s=[0, 1])
    for opset in (2, 4):
        yield ml("LabelEncoder", x, opset=opset, keys_floats=[2, np.nan, 0], values_int64s=[4, 5, 6])
    for norm in ("MAX", "L1", "L2"):
        yield ml("Normalizer", np.float32([[0, 0], [-1, -2], [-1, 0]]), norm=norm)
    yield ml("LinearRegressor", np.float32([[0], [0.5], [1], [1e-3]]), coefficients=[1.0], post_transform="PROBIT")


ML_FORMS = [*linear_forms(), *support_vector_forms(), *scaling_forms(), *encoding_forms()]
