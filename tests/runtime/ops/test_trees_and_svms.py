"""Tree ensembles and SVMs against onnxruntime, and trees whose lists have been damaged."""

import os
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from catboost import CatBoostClassifier
from lightgbm import LGBMClassifier
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier, RandomForestRegressor
from sklearn.svm import SVC
from xgboost import XGBClassifier

from onnxfit.cpp.code_cache import CodeCache
from onnxfit.graph.estimators.trees import Ensemble, MalformedTrees
from onnxfit.graph.lowering import lower
from onnxfit.runtime.kernels import native
from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.ops.ml.leaf_sums import ReachedLeaves
from onnxfit.runtime.ops.ml.tree_kernels import NativeReachedLeaves, TreeWalker
from tests.toolchains import COMPILERS, using
from tests.training.solving.estimators import (
    NUMBERS,
    THREE,
    TWO,
    fitted_before_the_drift,
    outputs,
    rows,
    scaled,
    trees_of,
    with_the_newer_operator,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*`prob(A_|B_|ability)`.* was deprecated")

FEW = {"n_estimators": 4, "max_depth": 4, "random_state": 0}
FEATURES = rows(TWO, 50, seed=1)["X"]


def ensemble_of(model):
    return Ensemble.of(next(node for node in lower(model).graph.nodes if node.op_type.startswith("Tree")))


@pytest.mark.parametrize("task", [TWO, THREE])
@pytest.mark.parametrize(
    "estimator",
    [
        RandomForestClassifier(**FEW),
        GradientBoostingClassifier(**FEW),
        scaled(SVC(kernel="poly", decision_function_shape="ovo")),
        scaled(SVC(probability=True, random_state=0)),
    ],
    ids=["forest", "boosted", "margins", "probabilities"],
)
def test_scores_equal_onnxruntimes(estimator, task):
    model = fitted_before_the_drift(estimator, task, options={"zipmap": False})
    program = lower(model).pruned(["probabilities"])

    (found,) = OnnxModule(program)({"X": torch.from_numpy(FEATURES)}).values()

    np.testing.assert_allclose(found, outputs(model, FEATURES)[1], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("is_reused", [False, True])
@pytest.mark.parametrize("estimator", [RandomForestClassifier(**FEW), GradientBoostingClassifier(**FEW)], ids=str)
def test_the_gradient_of_the_leaves_is_that_of_indexing(estimator, is_reused):
    ensemble = ensemble_of(fitted_before_the_drift(estimator, THREE))
    leaves = torch.from_numpy(ensemble.leaves_reached(FEATURES))
    values = torch.randn(ensemble.leaves, 3, generator=torch.Generator().manual_seed(0), requires_grad=True)

    found = ReachedLeaves(ensemble, leaves, is_reused).sums(values)

    expected = values[leaves + torch.from_numpy(ensemble.first_leaves)].unflatten(1, (ensemble.bags, -1)).sum(2)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), values) for each in (found, expected)))


def test_rows_reach_the_leaves_that_scikit_learn_sends_them_to():
    old = rows(NUMBERS, 600, seed=0, drift=0)
    forest = RandomForestRegressor(**FEW).fit(*old.values())

    found = ensemble_of(fitted_before_the_drift(forest, NUMBERS)).leaves_reached(FEATURES)

    for tree, numbers in zip(forest.estimators_, found.T, strict=True):
        leaves = np.flatnonzero(tree.tree_.children_left < 0)  # which it numbers from left to right too
        np.testing.assert_array_equal(leaves[numbers], tree.apply(FEATURES))


@pytest.mark.parametrize("is_newer", [False, True])
def test_damaged_lists_are_refused_or_give_a_sound_layout(is_newer):
    intact = fitted_before_the_drift(RandomForestRegressor(**FEW), NUMBERS)
    intact = with_the_newer_operator(intact, 1) if is_newer else intact
    random, laid_out = np.random.default_rng(0), 0
    for _ in range(300):
        model = onnx.ModelProto.FromString(intact.SerializeToString())
        lists = [each.ints for each in trees_of(model)[0].attribute if each.ints]
        damaged = lists[random.integers(len(lists))]
        if random.random() < 0.2:
            del damaged[random.integers(len(damaged)) :]
        else:
            damaged[random.integers(len(damaged))] = int(random.choice([-1, 0, 1, 2, 7, 40, 2**40, -(2**62)]))
        with suppress(MalformedTrees):
            ensemble, laid_out = ensemble_of(model), laid_out + 1
            assert 0 <= ensemble.cells.min() <= ensemble.cells.max() < ensemble.leaves * ensemble.width
            assert 0 <= ensemble.branches.min() <= ensemble.branches.max() <= ensemble.leaves
    assert 20 < laid_out < 280


@pytest.fixture(scope="module", params=COMPILERS)
def kernels(request, tmp_path_factory):
    if not native.PANEL:
        pytest.skip("The kernels need AVX2 or AVX-512")
    folder = tmp_path_factory.mktemp("kernels")
    shared = None if request.param else os.environ.get("ONNXFIT_CACHE_DIR")  # it has the usual compiler's code
    with using(request.param), native.built_on_demand(CodeCache(Path(shared or folder), 2**30), folder):
        assert native.takes("trees", torch.zeros(1))
        yield


@pytest.mark.parametrize(
    "estimator",
    [
        GradientBoostingClassifier(**FEW),
        XGBClassifier(n_jobs=1, **FEW),
        LGBMClassifier(n_jobs=1, verbose=-1, **FEW),
        CatBoostClassifier(verbose=0, allow_writing_files=False, thread_count=1, **FEW),
    ],
    ids=["at most", "below", "with a way for missing values", "above"],
)
def test_the_kernel_walks_as_onnxruntime_does_with_ties_and_missing_values(kernels, estimator):
    ensemble, features = ensemble_of(fitted_before_the_drift(estimator, THREE)), rows(TWO, 1003, seed=1)["X"]
    random = np.random.default_rng(0)
    for feature, threshold in zip(*ensemble.thresholds(), strict=True):
        features[random.integers(len(features), size=5), feature] = threshold
    for odd in (np.nan, np.inf, -np.inf):
        features[random.random(features.shape) < 0.03] = odd

    assert ensemble.plain_splits()
    np.testing.assert_array_equal(TreeWalker(ensemble).leaves_reached(features), ensemble.leaves_reached(features))


@pytest.mark.parametrize("line", [1, 2, 9])
@pytest.mark.parametrize("trees", [3, 70])
def test_the_kernels_sums_and_their_gradient_equal_torchs(kernels, trees, line):
    ensemble = ensemble_of(fitted_before_the_drift(GradientBoostingClassifier(n_estimators=trees), THREE))
    leaves = torch.from_numpy(ensemble.leaves_reached(rows(TWO, 300, seed=1)["X"]))
    values = torch.randn(ensemble.leaves, line, generator=torch.Generator().manual_seed(0), requires_grad=True)

    found, expected = (kind(ensemble, leaves).sums(values) for kind in (NativeReachedLeaves, ReachedLeaves))

    gradients = (torch.autograd.grad(each.square().mean(), values) for each in (found, expected))
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*gradients)
