"""The work of the compiler's process: compiles a traced step with Inductor."""

import pickle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from onnxfit.torch_internals import inductor
from onnxfit.torch_internals.dispatch import fake_tensor_mode
from onnxfit.training.compiling import graph_pickle
from onnxfit.training.compiling.request import CONSTANTS, WRAPPER, CompileRequest
from onnxfit.training.determinism import use_deterministic_kernels

_OPTIONS: dict[str, Any] = {
    "compile_threads": 1,
    "fx_graph_cache": False,
    "pattern_matcher": False,  # slow to set up, and the runtime has already fused what it would
    "shape_padding": False,  # it is chosen by timing, as is the next
    "triton.autotune_pointwise": False,  # a choice by timing would round differently from run to run
    "deterministic": True,
}


def compile_step(folder: Path) -> None:
    """Read the request in `folder`, and write the compiled step's files to `folder/made`."""
    # The job that started this process wrote the pickle, so it can be trusted.
    request: CompileRequest = pickle.loads((folder / "request.pickle").read_bytes())
    graph = graph_pickle.loads(request.graph)
    use_deterministic_kernels(True)
    made = folder / "made"
    made.mkdir()
    with inductor.configured(_OPTIONS):
        source, constants = inductor.generate_source(graph, _example_arguments(request), request.results)
        inductor.build_triton_kernels(source)
    (made / WRAPPER).write_text(source)
    if constants:
        torch.save(constants, made / CONSTANTS)


def _example_arguments(request: CompileRequest) -> list[Tensor]:
    with fake_tensor_mode():
        return [
            torch.empty_strided(signature.shape, signature.strides, dtype=signature.dtype, device=signature.device)
            for signature in request.signatures
        ]
