"""Has Inductor write the code for a graph. It is slow to import.

`torch.compile` returns a function that lives in the process that compiled it. A job compiles in another process and
caches the result, so it needs the generated source itself.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, fx
from torch._inductor import config
from torch._inductor.codecache import PyCodeCache
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.triton_heuristics import CachingAutotuner


def configured(options: dict[str, Any]) -> AbstractContextManager[Any]:
    """Apply Inductor's options, under the names that `torch.compile(options=...)` takes."""
    return config.patch(options)


def generate_source(graph: fx.GraphModule, examples: Sequence[Any], results: int) -> tuple[str, dict[str, Tensor]]:
    """The Python module that Inductor writes for a graph, and the tensors that it expects among its globals.

    `examples` stand for the graph's arguments, and `results` is the number of its results. No kernel is built.
    """
    generated = []

    def capture(lowering: GraphLowering) -> SimpleNamespace:
        # Where the counts differ, torch would finish a call in code of its own, outside the module.
        counts = len(lowering.graph_input_names), len(lowering.graph_outputs)
        if counts != (len(examples), results):
            raise ValueError("the compiler changed the step's arguments or results")
        generated.append((lowering.codegen()[0].value, dict(lowering.constants)))
        return SimpleNamespace(call=lambda _: None)  # Inductor wraps it, but nothing calls it

    with patch.object(GraphLowering, "compile_to_module", capture):
        torch._inductor.compile(graph, list(examples))
    (source_and_constants,) = generated
    return source_and_constants


def build_triton_kernels(source: str) -> None:
    """Build a generated module's kernels into Triton's cache, where another process finds them."""
    module = PyCodeCache.load(source)
    # Loading builds them in some releases of torch. Others would leave that to the first call.
    for value in vars(module).values():
        if isinstance(value, CachingAutotuner) and not value.launchers:
            value.precompile()
