"""The judge of a model, taught the operators that users' plugins add."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from onnx import inliner
from onnx.reference.op_run import OpRun

from onnxfit.graph.files import OnnxFile
from onnxfit.graph.interface import inputs_of
from onnxfit.graph.ir import Node
from onnxfit.graph.outputs.readings import Reading
from onnxfit.graph.reference_runner import ReferenceRunner
from onnxfit.graph.stored import Array
from onnxfit.runtime.registry import find, operators
from onnxfit.runtime.values import CPU, from_numpy, to_numpy


def reference_runner_for(model: OnnxFile, wanted: Sequence[Reading | str]) -> ReferenceRunner:
    """A judge that runs the file as its callers do, in training mode if it was exported so."""
    switches = {}
    if model.with_training_mode is not None:
        as_called = OnnxFile(model.with_training_mode, model.folder, model.zipped)
        model, switches = as_called, _switches_off(as_called, model)
    added = sorted({(each.domain, each.name) for each in operators() if each.source == "plugin" and each.domain})
    if model.proto.functions and any((node.domain, node.op_type) in added for node in model.program.graph.walk()):
        # The reference evaluator does not look for further operators inside functions.
        model = replace(model, proto=inliner.inline_local_functions(model.proto, convert_version=True))
    custom_operators = [_for_reference_evaluator(*each) for each in added]
    return ReferenceRunner(model, wanted, torch.get_num_threads(), custom_operators, switches)


def _switches_off(as_called: OnnxFile, for_inference: OnnxFile) -> dict[str, Array]:
    """False for each input that does nothing but turn training mode on, as a caller who wants results would give."""
    graphs = (as_called.program.graph, for_inference.program.graph)
    with_mode, without = (set(graph.pruned(graph.outputs).inputs) for graph in graphs)
    switches = {}
    for info in inputs_of(as_called):
        if info.name in with_mode - without:
            shape = [size if isinstance(size, int) else 1 for size in info.shape or ()]
            switches[info.name] = np.zeros(shape, info.dtype)
    return switches


def _for_reference_evaluator(domain: str, name: str) -> type[OpRun]:
    """Nothing else knows such an operator, so the plugin vouches for its own nodes. All others are still judged."""

    def run(self: OpRun, *inputs: Any, **_: Any) -> tuple[Any, ...]:
        proto = self.onnx_node
        node = Node(name, list(proto.input), list(proto.output), self.run_params["opsets"][domain], domain, proto.name)
        node.attribute_protos = list(proto.attribute)
        tensors = [None if each is None else from_numpy(each) for each in inputs]
        results = find(node).fit(node).function(*tensors, training=False, device=CPU)
        return tuple(map(to_numpy, results if isinstance(results, tuple) else (results,)))

    return type(name, (OpRun,), {"op_domain": domain, "op_schema": None, "_run": run})
