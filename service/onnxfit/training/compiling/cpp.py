"""Builds a step's C++ with the flags that Inductor's kernels need, but through `cpp/toolchain.py`."""

import shutil
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

from onnxfit.cpp import toolchain
from onnxfit.torch_internals.inductor_cpp import kernel_flags, using_compiler


def using_our_toolchain(scratch: Path) -> AbstractContextManager[None]:
    """Have Inductor write its code for our C++ compiler, and build its test programs through our toolchain."""
    program = [word for word in toolchain.compiler() if shutil.which(word)][-1]  # not a launcher, such as ccache
    return using_compiler(program, partial(_can_build, scratch=scratch))


def build_kernels(source: Path, scratch: Path) -> bytes:
    """Build Inductor's kernels into a shared library."""
    return toolchain.build_library([source], kernel_flags(), scratch)


def build_native(scratch: Path) -> bytes:
    """Build native.cpp. Unlike Inductor's kernels, it relies on the compiler to vectorise loops and fuse their sums."""
    flags = [flag for flag in kernel_flags() if flag != "-fno-tree-loop-vectorize"]
    return toolchain.build_library([Path(__file__).with_name("native.cpp")], [*flags, "-ffp-contract=fast"], scratch)


def _can_build(code: str, flags: list[str], scratch: Path) -> bool:
    source = scratch / "trial.cpp"
    source.write_text(code)
    try:
        toolchain.build_library([source], flags, scratch)
    except toolchain.BuildFailed:
        return False
    return True
