"""What a job asks of the compiler's process, and the names of the files that it gets back."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from onnxfit import torch_internals
from onnxfit.cpp.code_cache import key_for_code_of

WRAPPER = "step.py"  # the Python function that calls the kernels in order
CONSTANTS = "constants.pt"  # the tensors that it expects among its globals, if any


class TensorSignature(NamedTuple):
    """All that compiled code assumes about one of its arguments."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


@dataclass(frozen=True)
class CompileRequest:
    """A traced step on its way to the compiler's process."""

    graph: bytes  # from `graph_pickle.dumps`
    signatures: list[TensorSignature]
    results: int  # how many tensors the graph returns


def inductor_settings(folder: Path) -> dict[str, str]:
    """Environment variables that put Inductor's cache in `folder`.

    A job finds the Triton kernels there only with the settings that built them.
    """
    return {
        "TORCHINDUCTOR_CACHE_DIR": str(folder),
        "TRITON_DISABLE_LINE_INFO": "1",  # it puts the folder's path into the assembly, where a quote is a syntax error
    }


def cache_key(*parts: object) -> str:
    """A key for the code cache, which also covers the sources of this folder and of `torch_internals`."""
    internals = key_for_code_of(Path(torch_internals.__file__).parent, ())
    return key_for_code_of(Path(__file__).parent, (torch.__version__, internals, parts))
