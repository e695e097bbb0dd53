"""Builds a model's reference runner, with the operators that users' plugins add."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from onnx import inliner

from onnxfit.graph.files import OnnxFile
from onnxfit.graph.interface import inputs_of
from onnxfit.graph.ir import Node
from onnxfit.graph.outputs.readings import Reading
from onnxfit.graph.reference_runner import ReferenceRunner
from onnxfit.graph.stored import Array
from onnxfit.runtime.registry import find, operators
from onnxfit.runtime.values import CPU, from_numpy, to_numpy

if TYPE_CHECKING:
    from onnx.reference.op_run import OpRun


def reference_runner_for(
    model: OnnxFile, wanted: Sequence[Reading | str], exact_products: bool = False
) -> ReferenceRunner:
    """Build a reference runner that runs the file as its callers do, in training mode if it was exported so."""
    switches = {}
    if model.with_training_mode is not None:
        as_called = OnnxFile(model.with_training_mode, model.folder, model.zipped)
        switches = _training_switches_off(as_called, model)
        model = as_called
    plugins = [operator for operator in operators() if operator.source == "plugin"]
    added = sorted({(plugin.domain, plugin.name) for plugin in plugins if plugin.domain})
    if model.proto.functions and any((node.domain, node.op_type) in added for node in model.program.graph.walk()):
        # The reference evaluator does not look for further operators inside functions.
        model = replace(model, proto=inliner.inline_local_functions(model.proto, convert_version=True))
    custom_operators = [_for_reference_evaluator(domain, name) for domain, name in added]
    return ReferenceRunner(model, wanted, torch.get_num_threads(), custom_operators, switches, exact_products)


def _training_switches_off(as_called: OnnxFile, for_inference: OnnxFile) -> dict[str, Array]:
    """Feed False to each input that only turns training mode on, as a caller who wants predictions would."""
    graphs = (as_called.program.graph, for_inference.program.graph)
    with_mode, without = (set(graph.pruned(graph.outputs).inputs) for graph in graphs)
    switches = {}
    for info in inputs_of(as_called):
        if info.name in with_mode - without:
            shape = [size if isinstance(size, int) else 1 for size in info.shape or ()]
            switches[info.name] = np.zeros(shape, info.dtype)
    return switches


def _for_reference_evaluator(domain: str, name: str) -> type["OpRun"]:
    """Wrap a plugin's operator for onnx's reference evaluator.

    No independent implementation exists, so the plugin's nodes are compared with themselves. All other nodes are still
    checked.
    """
    from onnx.reference.op_run import OpRun  # slow to import, and seldom needed

    def run(self: OpRun, *inputs: Any, **_: Any) -> tuple[Any, ...]:
        proto = self.onnx_node
        node = Node(name, list(proto.input), list(proto.output), self.run_params["opsets"][domain], domain, proto.name)
        node.attribute_protos = list(proto.attribute)
        tensors = [None if array is None else from_numpy(array) for array in inputs]
        results = find(node).fit(node).function(*tensors, training=False, device=CPU)
        if not isinstance(results, tuple):
            results = (results,)
        return tuple(map(to_numpy, results))

    return type(name, (OpRun,), {"op_domain": domain, "op_schema": None, "_run": run})
