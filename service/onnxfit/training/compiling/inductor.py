"""Compiles a traced step with Inductor. It reads the request in a folder, and leaves its files in `made` there."""

import pickle
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, fx
from torch._inductor import config
from torch._inductor.codecache import PyCodeCache
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._subclasses import FakeTensorMode

from onnxfit.training.compiling import cpp, graph_pickle
from onnxfit.training.compiling.request import CONSTANTS, KERNELS, NATIVE, WRAPPER, Request, key_of
from onnxfit.training.compiling.wrapper import take_apart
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
    request: Request = pickle.loads((folder / "request.pickle").read_bytes())  # from the job that started this process
    graph = graph_pickle.loads(request.graph)
    torch.set_num_threads(request.threads)
    # On one thread, sums into indexed rows have one order anyway, and this setting would keep them out of the kernels.
    use_deterministic_kernels(request.threads > 1 or not request.on_cpu)
    made = folder / "made"
    made.mkdir()
    with config.patch(_options(request)), cpp.using_our_toolchain(folder):
        source, constants = _lower(graph, request)
        if request.on_cpu:
            parts = take_apart(source, request.threads)
            source = parts.python
            kernels = (made / KERNELS).with_suffix(".cpp")
            kernels.write_text(parts.cpp)
            (made / KERNELS).write_bytes(cpp.build_kernels(kernels, folder))
            (made / NATIVE).write_bytes(request.cache.library(key_of(NATIVE), lambda: cpp.build_native(folder)))
        else:
            _build_triton_kernels(source)
    (made / WRAPPER).write_text(source)
    if constants:
        torch.save(constants, made / CONSTANTS)


def _options(request: Request) -> dict[str, Any]:
    options = _OPTIONS | {"cpp.threads": request.threads}
    if not request.on_cpu:
        options["shape_padding"] = False  # it is chosen by timing, too
    return options


def _lower(graph: fx.GraphModule, request: Request) -> tuple[str, dict[str, Tensor]]:
    """The module that Inductor writes for the graph, and the tensors that it expects among its globals."""
    found = []

    def capture(lowering: GraphLowering) -> SimpleNamespace:
        # Where they differ, torch would finish a call in code of its own, outside the module.
        ends = len(lowering.graph_input_names), len(lowering.graph_outputs)
        if ends != (len(request.signatures), request.results):
            raise ValueError("the compiler changed the step's arguments or results")
        found.append((lowering.codegen()[0].value, dict(lowering.constants)))
        return SimpleNamespace(call=lambda _: None)  # Inductor wraps it, but nothing calls it

    with FakeTensorMode(allow_non_fake_inputs=True):
        examples: list[Any] = [
            torch.empty_strided(each.shape, each.strides, dtype=each.dtype, device=each.device)
            for each in request.signatures
        ]
    with patch.object(GraphLowering, "compile_to_module", capture):
        torch._inductor.compile(graph, examples)
    (lowered,) = found
    return lowered


def _build_triton_kernels(source: str) -> None:
    """Into Triton's cache, where the job finds them."""
    module = PyCodeCache.load(source)
    # Loading builds them in some releases of torch. Others would leave that to the job's first step.
    for each in vars(module).values():
        if isinstance(each, CachingAutotuner) and not each.launchers:
            each.precompile()
