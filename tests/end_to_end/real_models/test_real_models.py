"""Full-size models, two of them from huggingface.co, after a few steps on a few rows."""

import shutil
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper

from benchmarks._real_models import MODELS
from tests.jobs import Bench, without_numbers

pytestmark = pytest.mark.slow

SMALL_SIZE = {"all-MiniLM-L6-v2": 12, "ResNet-18": 64, "distilgpt2": 12}


@pytest.fixture(scope="module", params=MODELS)
def retrained(request, tmp_path_factory):
    source, folder = MODELS[request.param], tmp_path_factory.mktemp("real")
    path = source.export(folder)
    job = Bench(folder, folder / "compiled").train(
        path,
        source.data(4, SMALL_SIZE[source.name]),
        losses=[{"kind": source.loss, "output": source.output}],
        optimizer={"kind": "adam", "learning_rate": 5e-5},
        epochs=3,
        batch_size=4,
    )
    yield SimpleNamespace(source=source, job=job, before=onnx.load(path), after=job.model)
    shutil.rmtree(folder)  # gigabytes, which pytest would keep for three runs


def stored_parameters(network, model):
    """How many of the network's parameters the file holds. A BatchNorm folded into a convolution leaves only a bias."""
    count = sum(each.numel() for each in network.parameters())
    if not any(node.op_type == "BatchNormalization" for node in model.graph.node):
        count -= sum(layer.num_features for layer in network.modules() if isinstance(layer, torch.nn.BatchNorm2d))
    return count


def test_the_loss_falls(retrained):
    assert retrained.job.result.after.loss < 0.9 * retrained.job.result.before.loss


def test_every_parameter_is_trained_and_nothing_else(retrained):
    pairs = zip(retrained.before.graph.initializer, retrained.after.graph.initializer, strict=True)
    changed = [old for old, new in pairs if not np.array_equal(numpy_helper.to_array(old), numpy_helper.to_array(new))]
    assert {tensor.name for tensor in changed} == set(retrained.job.result.trained_weights)
    numbers = sum(int(np.prod(tensor.dims)) for tensor in changed)
    assert numbers == stored_parameters(retrained.source.network(), retrained.before)


def test_the_graph_comes_back_unchanged(retrained):
    before, after = without_numbers(retrained.before), without_numbers(retrained.after)
    for tensor in (*before.graph.initializer, *after.graph.initializer):
        tensor.ClearField("data_location")  # onnx.load sets it on tensors that it read from a data file
    same = before == after  # outside the assertion, or pytest would print both graphs
    assert same
