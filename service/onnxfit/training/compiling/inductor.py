"""Compiles a traced step with Inductor. It reads the request in a folder, and leaves its files in `made` there."""

import pickle
import platform
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, fx
from torch._inductor import config
from torch._inductor.codecache import PyCodeCache
from torch._inductor.cpp_builder import CppBuilder, CppTorchDeviceOptions
from torch._inductor.cpu_vec_isa import pick_vec_isa
from torch._inductor.graph import GraphLowering
from torch._subclasses import FakeTensorMode

from onnxfit.training.compiling import graph_pickle
from onnxfit.training.compiling.keys import key_of
from onnxfit.training.compiling.request import CONSTANTS, KERNELS, NATIVE, WRAPPER, Request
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
    with config.patch(_options(request)):
        source, constants = _lower(graph, request)
        if request.on_cpu:
            parts = take_apart(source)
            source = parts.python
            _build(made / KERNELS, parts.cpp, "-g0")
            (made / NATIVE).write_bytes(request.cache.library(key_of(NATIVE), lambda: _build_native(folder / NATIVE)))
        else:
            PyCodeCache.load(source)  # Triton compiles the kernels, and caches them for the job
    (made / WRAPPER).write_text(source)
    if constants:
        torch.save(constants, made / CONSTANTS)


def _options(request: Request) -> dict[str, Any]:
    options = _OPTIONS | {"cpp.threads": request.threads}
    if not request.on_cpu:
        options["shape_padding"] = False  # it is chosen by timing, too
    if platform.machine() == "x86_64":
        options["cpp.vec_isa_ok"] = True  # or each instruction set is tried out by compiling a program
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
        return SimpleNamespace(call=None)

    with FakeTensorMode(allow_non_fake_inputs=True):
        examples: list[Any] = [
            torch.empty_strided(each.shape, each.strides, dtype=each.dtype, device=each.device)
            for each in request.signatures
        ]
    with patch.object(GraphLowering, "compile_to_module", capture):
        torch._inductor.compile(graph, examples)
    (lowered,) = found
    return lowered


def _build(library: Path, code: str, *flags: str) -> None:
    source = library.with_suffix(".cpp")
    source.write_text(code)
    options = CppTorchDeviceOptions(vec_isa=pick_vec_isa(), device_type="cpu")
    options.get_passthrough_args().extend(flags)  # they come last, so they win
    CppBuilder(library.stem, str(source), options, str(library.parent)).build()


def _build_native(library: Path) -> bytes:
    _build(library, Path(__file__).with_name("native.cpp").read_text(), "-ffp-contract=fast", "-ftree-loop-vectorize")
    return library.read_bytes()
