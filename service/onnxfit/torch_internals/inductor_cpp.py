"""What it takes to build Inductor's C++ kernels without its builder. It is slow to import.

That builder joins its command into one string and splits it again, which breaks a path with a space or a quote. There
is no public way to replace it, or to ask for its flags.
"""

import platform
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from torch._inductor import config
from torch._inductor.cpp_builder import CppTorchDeviceOptions
from torch._inductor.cpu_vec_isa import VecISA, pick_vec_isa


@contextmanager
def using_compiler(program: str, can_build: Callable[[str, list[str]], bool]) -> Iterator[None]:
    """Have Inductor suit its code and flags to this C++ compiler.

    Inductor tests each vector instruction set by building a small program. `can_build(code, flags)` does that for it.
    """
    # Inductor takes the first that runs. Some releases of torch split it as a shell would, and others do not.
    options: dict[str, Any] = {"cpp.cxx": (shlex.quote(program), program)}
    if platform.machine() == "x86_64":
        options["cpp.vec_isa_ok"] = True  # every compiler has AVX2 and AVX-512, and their test is the slow one

    def check_build(instructions: VecISA, code: str) -> bool:
        return can_build(code, _flags_for(instructions))

    with config.patch(options), patch.object(VecISA, "check_build", check_build):
        yield


def kernel_flags() -> list[str]:
    """The compiler's and the linker's flags for kernels on this processor."""
    return _flags_for(pick_vec_isa())


def _flags_for(instructions: VecISA) -> list[str]:
    options = CppTorchDeviceOptions(vec_isa=instructions, device_type="cpu")
    settings = [
        *(f"-D{definition.strip()}" for definition in options.get_definitions()),
        *(f"-{flag}" for flag in (*options.get_cflags(), *options.get_ldflags())),
        *options.get_passthrough_args(),
    ]
    # -fopenmp links the compiler's own OpenMP. Beside clang's, GCC's would tell every thread that it is the first.
    libraries = [library for library in options.get_libraries() if library != "gomp"]
    return [
        *(word for setting in settings for word in setting.split()),
        "-g0",
        *(f"-I{folder}" for folder in options.get_include_dirs()),
        *(f"-L{folder}" for folder in options.get_libraries_dirs()),
        *(f"-l{library}" for library in libraries),
    ]
