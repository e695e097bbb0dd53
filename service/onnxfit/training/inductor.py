"""The compiler's process: `python -m onnxfit.training.inductor REQUEST PACKAGE`.

It compiles ahead of time, to a shared library. That loads in milliseconds, and a call runs no Python.
"""

import os
import pickle
import shutil
import sys
from pathlib import Path

import torch
from torch._inductor import aoti_compile_and_package

from onnxfit.errors import first_line


def compile_step(request: Path, package: Path) -> None:
    graph, signatures, threads = pickle.loads(request.read_bytes())  # written by the job that started this process
    torch.set_num_threads(threads)
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    examples = tuple(torch.empty(shape, dtype=dtype, device=device) for shape, dtype, device in signatures)
    exported = torch.export.export(graph, examples, strict=False)
    options = {
        "compile_threads": 1,
        "cpp.min_chunk_size": 32_768,  # smaller loops lose more to waking threads than they gain
    }
    made = request.with_name("step.pt2")
    aoti_compile_and_package(exported, package_path=str(made), inductor_configs=options)
    partial = package.with_suffix(f".{os.getpid()}.partial")
    shutil.move(made, partial)
    partial.replace(package)


if __name__ == "__main__":
    try:
        compile_step(Path(sys.argv[1]), Path(sys.argv[2]))
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(first_line(error))  # the last line of the log is what the job reports
