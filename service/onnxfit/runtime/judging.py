"""The judge of a model, taught the operators that users' plugins add."""

from collections.abc import Sequence
from typing import Any

import torch
from onnx.reference.op_run import OpRun

from onnxfit.graph.files import OnnxFile
from onnxfit.graph.ir import Node
from onnxfit.graph.judge import Judge
from onnxfit.graph.scores import Reading
from onnxfit.runtime.registry import Operator, operators
from onnxfit.runtime.values import CPU, from_numpy, to_numpy


def judge_for(model: OnnxFile, wanted: Sequence[Reading | str]) -> Judge:
    plugins = [_for_reference_evaluator(each) for each in operators() if each.source == "plugin" and each.domain]
    return Judge(model, wanted, torch.get_num_threads(), plugins)


def _for_reference_evaluator(operator: Operator) -> type[OpRun]:
    """Nothing else knows such an operator, so the plugin vouches for its own nodes. All others are still judged."""

    def run(self: OpRun, *inputs: Any, **_: Any) -> tuple[Any, ...]:
        proto = self.onnx_node
        node = Node(proto.op_type, list(proto.input), list(proto.output), operator.since, proto.domain, proto.name)
        node.attribute_protos = list(proto.attribute)
        tensors = [None if each is None else from_numpy(each) for each in inputs]
        results = operator.fit(node).function(*tensors, training=False, device=CPU)
        return tuple(map(to_numpy, results if isinstance(results, tuple) else (results,)))

    return type(operator.name, (OpRun,), {"op_domain": operator.domain, "op_schema": None, "_run": run})
