"""Layers as exporters spell them out, written in ONNX's text format, and run with and without fusion."""

import numpy as np
import onnx
import torch
from onnx import helper

from onnxfit.graph.lowering import lower
from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.values import to_numpy
from tests.models import model_of, value
from tests.runtime.ops.forms.one_node import assert_same, run_onnxruntime

NUMBERS = {
    "zero": 0,
    "half": 0.5,
    "minus_half": -0.5,
    "one": 1,
    "two": 2,
    "three": 3,
    "eps": 1e-3,
    "root2": 2**0.5,
    "over_root2": 2**-0.5,
    "slope": (2 / np.pi) ** 0.5,
    "bend": 0.044715,
    "lowest": np.finfo(np.float32).min,
    "minus_infinity": -np.inf,
}


def nodes_of(text):
    return [onnx.parser.parse_node(line.strip()) for line in text.replace("\n", ";").split(";") if line.strip()]


class Form:
    """`text` makes `y` from the `feeds`, from `NUMBERS` and from `stored`, of which `trained` are parameters."""

    def __init__(self, text, feeds, stored=None, trained=(), opset=17, outputs=("y",)):
        nodes = nodes_of(text)
        read = {name for node in nodes for name in node.input}
        stored = {name: np.float32(number) for name, number in NUMBERS.items()} | (stored or {})
        self.feeds = {name: each for name, each in feeds.items() if name in read}
        inputs = [value(name, x.shape, helper.np_dtype_to_tensor_dtype(x.dtype)) for name, x in self.feeds.items()]
        ends = [onnx.ValueInfoProto(name=name) for name in outputs]
        self.model = model_of(nodes, inputs, ends, {name: stored[name] for name in read & stored.keys()}, opset)
        self.plain, self.fused = OnnxModule(lower(self.model), trained), OnnxModule(lower(self.model), trained).fused()

    def inputs(self):
        return {name: torch.tensor(each, requires_grad=name in "xqkv") for name, each in self.feeds.items()}

    def run(self, module):
        """The outputs, the gradients, and the names of autograd's steps."""
        inputs = self.inputs()
        outputs = list(module(inputs).values())
        leaves = [each for each in (*inputs.values(), *module.parameters()) if each.requires_grad]
        gradients = torch.autograd.grad(outputs[0].sin().sum(), leaves, materialize_grads=True)
        steps, waiting = set(), [outputs[0].grad_fn]
        while waiting:
            if (step := waiting.pop()) and step not in steps:
                steps.add(step)
                waiting += [earlier for earlier, _ in step.next_functions]
        return to_numpy(outputs), to_numpy(list(gradients)), " ".join(step.name() for step in steps)

    def check(self):
        """Results are onnxruntime's, and gradients those of the single nodes. Returns autograd's steps."""
        outputs, gradients, steps = self.run(self.fused)
        assert_same(outputs, run_onnxruntime(self.model, self.feeds))
        assert_same(gradients, self.run(self.plain)[1], atol=5e-5)
        return steps
