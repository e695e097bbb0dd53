"""Small models for each registered operator, with inputs, for the tests that every operator must pass."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from onnx import TensorProto
from torch import Tensor

from onnxfit.graph.ir import Program
from onnxfit.graph.lowering import lower
from onnxfit.runtime.interpreter import RunOptions
from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.registry import find, operators
from onnxfit.runtime.values import CPU, Known, to_device
from tests.runtime.ops.forms.control_forms import CONTROL_EXAMPLES
from tests.runtime.ops.forms.fused_forms import FUSED_FORMS
from tests.runtime.ops.forms.ml_forms import ML_FORMS, scoring_forms
from tests.runtime.ops.forms.node_cases import arrays_in, as_value, is_listed, node_cases
from tests.runtime.ops.forms.one_node import Constant, floats, one_node

MOST_ELEMENTS = 5_000
UNSUITABLE = {
    "it is another case again, written with other operators": ["*_expanded*"],
    "its floats cannot be given another width": ["bitcast_*64*", "bitcast_*16*"],
}
# Results of `one_node`, for operators or forms that the standard's cases leave out.
FURTHER_EXAMPLES = [
    *FUSED_FORMS,
    *ML_FORMS,
    *scoring_forms(),
    *CONTROL_EXAMPLES,
    one_node("Cast", [floats(5)], opset=13, to=TensorProto.DOUBLE),
    one_node("CastLike", [floats(5), floats(1, dtype=np.float64)], opset=15),
    one_node("RandomNormal", [], opset=7, shape=[3]),
    one_node("RandomUniform", [], opset=7, shape=[3]),
    one_node("RandomNormalLike", [floats(3)], opset=7),
    one_node("RandomUniformLike", [floats(3)], opset=7),
    one_node("Bernoulli", [np.float32([0.2, 0.7])], opset=15),
    one_node("Multinomial", [floats(2, 3)], opset=7),
    one_node("Mish", [floats(9)], opset=18),
    one_node("IsInf", [np.float32([1, np.inf])], opset=10),
    one_node("IsNaN", [floats(3)], opset=13),
    one_node("Trilu", [floats(3, 4), Constant(np.int64(1))], opset=14),
    one_node("MaxRoiPool", [floats(1, 2, 6, 6), Constant(np.float32([[0, 1, 0, 5, 4]]))], opset=7, pooled_shape=[2, 2]),
    one_node("SimplifiedLayerNormalization", [floats(2, 4), floats(4)], opset=17),
    one_node("Clip", [floats(9)], opset=7, min=-0.5, max=0.5),
    one_node("PRelu", [floats(2, 3, 4), floats(3, 1)], opset=9),
    one_node("Softmax", [floats(2, 3, 4)], opset=11),
    one_node("LogSoftmax", [floats(2, 3, 4)], opset=11),
]


@dataclass
class Example:
    name: str
    program: Program
    feeds: dict

    def __post_init__(self):
        self.settings = {name for node in self.program.graph.walk() for name in _read_on_the_host(node)}

    def tensors(self, dtype=torch.float32):
        """Its inputs other than shapes, axes and the like, with every float as `dtype`."""
        fed = {name: value for name, value in self.feeds.items() if name not in self.settings and value is not None}
        return {name: _retyped(as_value(value), dtype) for name, value in fed.items()}

    def function(self, dtype=torch.float32, device=CPU):
        """From `tensors` to a flat list of outputs."""
        module = OnnxModule(self.program, options=RunOptions(device))
        for name, constant in module.constants.items():
            if name not in self.settings and isinstance(constant.value, Tensor):
                module.constants[name] = Known(_retyped(constant.value, dtype))
        fixed = {name: None if value is None else Known(as_value(value)) for name, value in self.feeds.items()}
        return lambda tensors: arrays_in(list(module(fixed | tensors).values()))


def _read_on_the_host(node):
    """The inputs that the operator declares as Python values: reading one turns a tensor into something else."""
    probe = torch.zeros(1)
    readers = zip(node.inputs, find(node).fit(node).readers, strict=False)
    return [name for name, read in readers if read is not to_device and not isinstance(read(probe, CPU), Tensor)]


def _retyped(value, dtype):
    if isinstance(value, list):
        return [_retyped(each, dtype) for each in value]
    return value.to(dtype) if value.is_floating_point() else value


def registered_kinds():
    """The operators' names as `Node.kind` gives them."""
    own = [each for each in operators() if each.source != "plugin"]
    return sorted({f"{each.domain}.{each.name}".lstrip(".") for each in own})


def examples_of(kind, most=None):
    """Models of that one node where there are any, or else models that contain it. `most` are spread over them."""
    alone, among_others = _examples_by_kind()
    found = alone[kind] or among_others[kind][:3]
    if most is None or len(found) <= most:
        return found
    return [found[round(position)] for position in np.linspace(0, len(found) - 1, most)]


@cache
def _examples_by_kind():
    alone, among_others = defaultdict(list), defaultdict(list)
    for example in _examples():
        graph = example.program.graph
        for kind in {node.kind for node in (graph.nodes if len(graph.nodes) == 1 else graph.walk())}:
            (alone if len(graph.nodes) == 1 else among_others)[kind].append(example)
    return alone, among_others


def _examples():
    for case in node_cases():
        if not is_listed(case.name, UNSUITABLE) and _is_plain(case) and case.passes():
            yield Example(case.name, case.program, case.feeds)
    for model, feeds in FURTHER_EXAMPLES:
        yield Example(f"a further {model.graph.name}", lower(model), feeds)


def _is_plain(case):
    """Small, not empty, and finite."""
    arrays = arrays_in([case.inputs, case.outputs])
    if not case.is_covered() or not all(0 < array.size <= MOST_ELEMENTS for array in arrays):
        return False
    return all(np.isfinite(array).all() for array in arrays)
