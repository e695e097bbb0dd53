import numpy as np
import pytest
from onnx import AttributeProto, helper

from onnxfit.graph.files import OnnxFile
from onnxfit.runtime import registry
from onnxfit.runtime.reference import reference_runner_for
from onnxfit.runtime.registry import Kernel, Operator
from tests.models import model_of, node


@pytest.fixture(autouse=True)
def plugin(monkeypatch):
    """acme.Times multiplies by its attribute, and adds the opset in which it last changed."""

    def version(since):
        def fit(node):
            (factor,) = node.to_proto().attribute
            return Kernel(lambda x, **_: x * factor.f + since, [])

        return Operator("acme", "Times", since, fit, source="plugin")

    monkeypatch.setitem(registry._OPERATORS, ("acme", "Times"), {since: version(since) for since in (1, 3)})


def judged(model, folder):
    return reference_runner_for(OnnxFile(model, folder), ["y"]).run({"x": np.float32([5])})["y"].item()


@pytest.mark.parametrize(("opset", "expected"), [(2, 11), (3, 13)])
def test_judge_uses_the_plugins_version_for_the_models_opset(opset, expected, tmp_path):
    times = node("Times", ["x"], ["y"], domain="acme", factor=2.0)
    assert judged(model_of([times], {"x": [1]}, {"y": [1]}, domains={"acme": opset}), tmp_path) == expected


def test_plugins_node_in_a_function_gets_the_calls_attribute(tmp_path):
    times = node("Times", ["x"], ["y"], domain="acme")
    times.attribute.add(name="factor", ref_attr_name="by", type=AttributeProto.FLOAT)
    function = helper.make_function("local", "F", ["x"], ["y"], [times], [helper.make_opsetid("acme", 1)], ["by"])
    call, domains = node("F", ["x"], ["y"], domain="local", by=4.0), {"acme": 1, "local": 1}
    assert judged(model_of([call], {"x": [1]}, {"y": [1]}, domains=domains, functions=[function]), tmp_path) == 21
