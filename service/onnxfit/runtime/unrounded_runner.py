"""Runs a quantised model without its rounding, for a check that compares one pass with another."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from onnxfit.graph.ir import Program
from onnxfit.graph.outputs.readings import Reading, nodes_for
from onnxfit.graph.reference_runner import ReferenceRunFailed
from onnxfit.graph.stored import Array
from onnxfit.runtime.batches import as_values
from onnxfit.runtime.interpreter import NodeFailed, RunOptions
from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.ops.rounding import unrounded
from onnxfit.runtime.values import to_numpy


class UnroundedRunner:
    """Takes the place of a `ReferenceRunner`. It runs in torch, since onnxruntime has only the file, which rounds."""

    def __init__(self, program: Program, wanted: Sequence[Reading | str]) -> None:
        readings = [each for each in dict.fromkeys(wanted) if isinstance(each, Reading)]
        names = [*(reading.name for reading in readings), *(each for each in wanted if isinstance(each, str))]
        added = [node for reading in readings for node in nodes_for(program, reading) or ()]
        part = program.extended(added).pruned(names)
        self._module = OnnxModule(part, options=RunOptions(widen_halves=True, onnxruntime_helps=True))

    @torch.no_grad()
    @unrounded()
    def run(self, feeds: Mapping[str, Array]) -> dict[str, Any]:
        try:
            return {name: to_numpy(each) for name, each in self._module(as_values(feeds)).items()}
        except NodeFailed as failure:
            raise ReferenceRunFailed(str(failure)) from failure
