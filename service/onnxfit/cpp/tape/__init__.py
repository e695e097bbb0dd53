"""The library that plays every tape (see `runtime/tape/`). It knows no model, so a machine builds it once."""

import platform
from pathlib import Path

from onnxfit.cpp import toolchain
from onnxfit.cpp.code_cache import CodeCache, key_for_code_of

SOURCE = Path(__file__).with_name("player.cpp")
FLAGS = (
    "-std=c++17",
    "-O2",
    "-ffp-contract=fast",
    "-fno-math-errno",
    "-fno-strict-aliasing",  # numbers of any type are moved as integers
    "-fno-exceptions",
    "-fvisibility-inlines-hidden",
    "-fopenmp",
)
_BUILD_SECONDS = 300


def player_library(cache: CodeCache, scratch: Path) -> bytes:
    """Return the shared library, from the cache or newly built. Raises `BuildFailed`."""
    flags = [*FLAGS, "-march=native"] if platform.machine() == "x86_64" else FLAGS
    key = key_for_code_of(SOURCE.parent, flags)
    return cache.library(key, lambda: toolchain.build_library([SOURCE], flags, scratch, _BUILD_SECONDS))
