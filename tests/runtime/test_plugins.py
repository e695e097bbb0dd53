"""Users' own converters, found through a real entry point by a fresh interpreter where that matters."""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from onnx2torch.utils.common import OperationConverterResult, onnx_mapping_from_node

from onnxfit.runtime import plugins, registry
from tests import models

ROOT = Path(__file__).parents[2]
ENTRY_POINTS = """
[onnxfit.operators]
broken = broken_operators
working = working_operators
"""
PREAMBLE = """
import torch
from onnx2torch.node_converters.registry import add_converter
from onnx2torch.utils.common import OnnxMapping, OperationConverterResult, onnx_mapping_from_node
"""
BROKEN = """
@add_converter("Neg", 6)
def negate(node, graph):
    return OperationConverterResult(torch.nn.Identity(), onnx_mapping_from_node(node))

raise RuntimeError("a library is missing")
"""
WORKING = """
class ScaledDifference(torch.nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, first, second):
        return self.factor * (first - second)

@add_converter("Backwards", 1, domain="acme")
def backwards(node, graph):
    mapping = OnnxMapping(node.input_values[::-1], node.output_values)
    return OperationConverterResult(ScaledDifference(node.attributes["factor"]), mapping)

@add_converter("Forgetful", 1, domain="acme")
def forgetful(node, graph):
    return OperationConverterResult(torch.nn.Identity(), OnnxMapping(node.input_values[:1], node.output_values))

@add_converter("Possessive", 1, domain="acme")
def possessive(node, graph):
    return graph.initializers[node.input_values[1]]

@add_converter("Relu", 14)
def leaky(node, graph):
    return OperationConverterResult(torch.nn.LeakyReLU(0.5), onnx_mapping_from_node(node))
"""
USE = """
import json
import numpy as np
import torch
from onnxfit.graph.lowering import lower
from onnxfit.runtime.interpreter import NodeFailed
from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.registry import operators
from tests.runtime.ops.forms.one_node import Constant, one_node

def run(op_type, *weights, **node):
    model, _ = one_node(op_type, [np.float32(-2), *(Constant(np.float32(each)) for each in weights)], **node)
    module = OnnxModule(lower(model), trained=["x1"])
    try:
        y = module({"x0": torch.tensor(-2.0)})["y0"]
    except NodeFailed as failure:
        return str(failure)
    gradients = torch.autograd.grad(y, list(module.parameters())) if weights else []
    return [each.item() for each in (y, *gradients)]

print(json.dumps({
    "Backwards": run("Backwards", 5, opset=1, domain="acme", factor=3.0),
    "Forgetful": run("Forgetful", 5, opset=1, domain="acme"),
    "Possessive": run("Possessive", 5, opset=1, domain="acme"),
    "Relu": run("Relu", opset=17),
    "Neg": run("Neg", opset=17),
    "registered": sorted(each.name for each in operators() if each.source == "plugin"),
}))
"""


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    distribution = site / "acme_operators-1.0.dist-info"
    distribution.mkdir()
    (distribution / "METADATA").write_text("Metadata-Version: 2.1\nName: acme-operators\nVersion: 1.0\n")
    (distribution / "entry_points.txt").write_text(ENTRY_POINTS)
    (site / "broken_operators.py").write_text(PREAMBLE + BROKEN)
    (site / "working_operators.py").write_text(PREAMBLE + WORKING)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [site, ROOT, ROOT / "service"]))}
    finished = subprocess.run([sys.executable, "-c", USE], env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    return json.loads(finished.stdout) | {"log": finished.stderr}


def test_plugins_converters_are_registered(outcome):
    assert outcome["registered"] == ["Backwards", "Forgetful", "Possessive", "Relu"]


def test_converter_gets_its_attributes_and_its_inputs_in_its_own_order_and_passes_on_gradients(outcome):
    assert outcome["Backwards"] == [21, 3]


def test_plugin_replaces_a_built_in_operator(outcome):
    assert outcome["Relu"] == [-1]


def test_converter_that_drops_an_input_is_refused(outcome):
    assert "drops the input 'x1'" in outcome["Forgetful"]


def test_converter_that_takes_over_a_weight_is_refused(outcome):
    assert "converter raised KeyError: 'x1'" in outcome["Possessive"]


def test_plugin_that_fails_to_import_is_logged_and_changes_nothing(outcome):
    assert "Skipped the operator plugin 'broken'" in outcome["log"]
    assert "a library is missing" in outcome["log"]
    assert outcome["Neg"] == [2]


def test_a_plugins_random_draws_follow_from_the_jobs_seed(bench, monkeypatch):
    def with_dropout(node, graph):
        layers = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Dropout())
        return OperationConverterResult(layers, onnx_mapping_from_node(node))

    spec = {"epochs": 1, "shuffle": False, "optimizer": {"learning_rate": 0.01}}
    built_in = bench.train(models.mlp(), models.regression(), **spec)  # which also fills the registry
    plugin = registry.Operator("", "Tanh", 6, partial(plugins._fit_plugin, with_dropout), "plugin")
    monkeypatch.setitem(registry._OPERATORS, ("", "Tanh"), {6: plugin})
    first, again, other = (bench.train(models.mlp(), models.regression(), seed=seed, **spec) for seed in (1, 1, 2))

    assert first.curves["train/loss"] == again.curves["train/loss"] != other.curves["train/loss"]
    assert first.curves["train/loss"] != built_in.curves["train/loss"]
