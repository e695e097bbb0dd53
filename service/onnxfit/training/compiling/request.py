"""What a job asks of the compiler's process, and the names of the files that it gets back."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from onnxfit.runtime.kernels.code_cache import CodeCache, key_for_code_of

WRAPPER, CONSTANTS, KERNELS, NATIVE = "step.py", "constants.pt", "kernels.so", "native.so"


class Signature(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


@dataclass(frozen=True)
class Request:
    graph: bytes
    signatures: list[Signature]
    results: int
    threads: int
    cache: CodeCache

    @property
    def on_cpu(self) -> bool:
        return all(each.device.type == "cpu" for each in self.signatures)


def inductor_settings(folder: Path) -> dict[str, str]:
    """For the environment. A job finds the Triton kernels in `folder` only with the settings that made them."""
    return {
        "TORCHINDUCTOR_CACHE_DIR": str(folder),
        "TRITON_DISABLE_LINE_INFO": "1",  # it puts the folder's path into the assembly, where a quote is a syntax error
    }


def key_of(*parts: object) -> str:
    return key_for_code_of(Path(__file__).parent, parts)
