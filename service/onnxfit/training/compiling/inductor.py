"""The work of the compiler's process: compiles a traced step with Inductor."""

import pickle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from onnxfit.torch_internals import inductor
from onnxfit.torch_internals.dispatch import fake_tensor_mode
from onnxfit.training.compiling import cpp, graph_pickle
from onnxfit.training.compiling.request import CONSTANTS, KERNELS, NATIVE, WRAPPER, CompileRequest, cache_key
from onnxfit.training.compiling.wrapper import split_module
from onnxfit.training.determinism import use_deterministic_kernels

_OPTIONS: dict[str, Any] = {
    "compile_threads": 1,
    "fx_graph_cache": False,
    "pattern_matcher": False,  # slow to set up, and the runtime has already fused what it would
    "cpp.min_chunk_size": 32_768,  # smaller loops lose more to waking threads than they gain
    "triton.autotune_pointwise": False,  # a choice by timing would round differently from run to run
    "deterministic": True,
}


def compile_step(folder: Path) -> None:
    """Read the request in `folder`, and write the compiled step's files to `folder/made`."""
    # The job that started this process wrote the pickle, so it can be trusted.
    request: CompileRequest = pickle.loads((folder / "request.pickle").read_bytes())
    graph = graph_pickle.loads(request.graph)
    torch.set_num_threads(request.threads)
    # On one thread, sums into indexed rows have one order anyway, and this setting would keep them out of the kernels.
    use_deterministic_kernels(request.threads > 1 or not request.on_cpu)
    made = folder / "made"
    made.mkdir()
    with inductor.configured(_options(request)), cpp.using_our_toolchain(folder):
        source, constants = inductor.generate_source(graph, _example_arguments(request), request.results)
        if request.on_cpu:
            source, kernels = split_module(source, request.threads)
            kernels_file = (made / KERNELS).with_suffix(".cpp")
            kernels_file.write_text(kernels)
            (made / KERNELS).write_bytes(cpp.build_kernels(kernels_file, folder))
            (made / NATIVE).write_bytes(request.cache.library(cache_key(NATIVE), lambda: cpp.build_native(folder)))
        else:
            inductor.build_triton_kernels(source)
    (made / WRAPPER).write_text(source)
    if constants:
        torch.save(constants, made / CONSTANTS)


def _options(request: CompileRequest) -> dict[str, Any]:
    options = _OPTIONS | {"cpp.threads": request.threads}
    if not request.on_cpu:
        options["shape_padding"] = False  # it is chosen by timing, too
    return options


def _example_arguments(request: CompileRequest) -> list[Tensor]:
    with fake_tensor_mode():
        return [
            torch.empty_strided(signature.shape, signature.strides, dtype=signature.dtype, device=signature.device)
            for signature in request.signatures
        ]
