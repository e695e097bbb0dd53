"""Builds a step's C++ with the flags that Inductor's kernels need, but through `runtime/kernels/toolchain.py`.

torch's own builder joins its command into one string and splits it again, which breaks a path with a space or a quote.
"""

import platform
import shlex
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partialmethod
from pathlib import Path
from typing import Any
from unittest.mock import patch

from torch._inductor import config
from torch._inductor.cpp_builder import CppTorchDeviceOptions
from torch._inductor.cpu_vec_isa import VecISA, pick_vec_isa

from onnxfit.runtime.kernels import toolchain


@contextmanager
def using_our_toolchain(scratch: Path) -> Iterator[None]:
    """Inductor suits its code and flags to the compiler, and tries out instruction sets by building small programs."""
    program = [word for word in toolchain.compiler() if shutil.which(word)][-1]  # not a launcher, such as ccache
    # It takes the first that runs. Some releases of torch split it as a shell would, and others do not.
    options: dict[str, Any] = {"cpp.cxx": (shlex.quote(program), program)}
    if platform.machine() == "x86_64":
        options["cpp.vec_isa_ok"] = True  # every compiler has AVX2 and AVX-512, and their trial is the slow one
    with config.patch(options), patch.object(VecISA, "check_build", partialmethod(_can_build, scratch=scratch)):
        yield


def build_kernels(source: Path, scratch: Path) -> bytes:
    return toolchain.build_library([source], _flags(pick_vec_isa()), scratch)


def build_native(scratch: Path) -> bytes:
    """Unlike Inductor's kernels, native.cpp leaves it to the compiler to vectorise loops and to fuse their sums."""
    flags = [each for each in _flags(pick_vec_isa()) if each != "-fno-tree-loop-vectorize"]
    return toolchain.build_library([Path(__file__).with_name("native.cpp")], [*flags, "-ffp-contract=fast"], scratch)


def _can_build(instructions: VecISA, code: str, scratch: Path) -> bool:
    source = scratch / "trial.cpp"
    source.write_text(code)
    try:
        toolchain.build_library([source], _flags(instructions), scratch)
    except toolchain.BuildFailed:
        return False
    return True


def _flags(instructions: VecISA) -> list[str]:
    options = CppTorchDeviceOptions(vec_isa=instructions, device_type="cpu")
    settings = [
        *(f"-D{each.strip()}" for each in options.get_definitions()),
        *(f"-{each}" for each in (*options.get_cflags(), *options.get_ldflags())),
        *options.get_passthrough_args(),
    ]
    # -fopenmp links the compiler's own OpenMP. Beside clang's, GCC's would tell every thread that it is the first.
    libraries = [each for each in options.get_libraries() if each != "gomp"]
    return [
        *(word for each in settings for word in each.split()),
        "-g0",
        *(f"-I{each}" for each in options.get_include_dirs()),
        *(f"-L{each}" for each in options.get_libraries_dirs()),
        *(f"-l{each}" for each in libraries),
    ]
