"""The library that plays every tape (see `runtime/tape/`). It knows no model, so a machine builds it once."""

import platform
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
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
    "-fvisibility=hidden",  # or two builds in one process would share their tables of functions
    "-fopenmp",
)
_BUILD_SECONDS = 300


def player_library(cache: CodeCache, scratch: Path) -> bytes:
    """Return the shared library, from the cache or newly built. Raises `BuildFailed`."""
    flags = [*FLAGS, "-march=native"] if platform.machine() == "x86_64" else FLAGS
    key = key_for_code_of(SOURCE.parent, flags)
    return cache.library(key, lambda: toolchain.build_library([SOURCE], flags, scratch, _BUILD_SECONDS))


def start_building(cache: CodeCache, scratch: Callable[[], AbstractContextManager[Path]]) -> None:
    """Build the library in the background, if the cache lacks it. A job that needs it sooner waits at the cache's lock.

    If the build fails, that job tries again, and gives the reason in its warning.
    """

    def build() -> None:
        with suppress(OSError, toolchain.BuildFailed), scratch() as folder:
            player_library(cache, folder)

    threading.Thread(target=build, name="build", daemon=True).start()
