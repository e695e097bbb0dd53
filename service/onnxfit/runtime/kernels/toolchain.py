"""Builds C++ for this machine: its compiler, its processor, and the libraries that come of them.

Every build goes through here. Machines of several kinds may share one cache, so the processor is part of its keys.
"""

import ctypes
import os
import platform
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

_USUAL_COMPILERS = ("g++", "clang++")
_LIBRARY = "library.so"
_SETTINGS = {
    "TMPDIR": ".",  # in a full path, clang would put a random letter for each %
    "LC_ALL": "C",  # `_failure` reads English
}


class BuildFailed(Exception):
    """Its first line says why, and the rest is what the compiler wrote."""


def compiler() -> list[str]:
    """The command that `CXX` names, or else the first of the usual compilers that is installed."""
    named = os.environ.get("CXX", "").strip()
    candidates = [named] if named else _USUAL_COMPILERS
    for candidate in candidates:
        program, *arguments = _words_of(candidate)
        if found := shutil.which(program):
            return [str(Path(found).absolute()), *arguments]
    raise BuildFailed(f"no C++ compiler was found; install {candidates[0]}, or name another in CXX")


def build_library(sources: Sequence[Path], flags: Sequence[str], scratch: Path, seconds: float | None = None) -> bytes:
    """A shared library. Each path and flag is one argument, and no shell reads them, so they may hold any character."""
    files = [str(each.absolute()) for each in sources]
    # The linker takes from a library among the flags only what the files before it need.
    command = [*compiler(), *files, "-shared", "-fPIC", *flags, "-o", _LIBRARY]
    with TemporaryDirectory(dir=scratch) as folder:
        try:
            done = subprocess.run(command, cwd=folder, env=os.environ | _SETTINGS, capture_output=True, timeout=seconds)
        except (OSError, subprocess.TimeoutExpired) as error:
            raise BuildFailed(f"the C++ compiler did not finish: {error}") from error
        if done.returncode:
            raise _failure(done)
        return Path(folder, _LIBRARY).read_bytes()


def load_library(code: bytes, scratch: Path) -> ctypes.CDLL:
    """From a copy of its own, which no other job can replace or remove."""
    # clang's OpenMP has threads apart from torch's. Idle, they would keep the cores from those for 200 ms.
    os.environ.setdefault("KMP_BLOCKTIME", "1")
    with TemporaryDirectory(dir=scratch) as folder:
        path = Path(folder, _LIBRARY)
        path.write_bytes(code)
        return ctypes.CDLL(str(path))


def _words_of(command: str) -> list[str]:
    """It is a program's path, whatever that holds, or several words as for make: `ccache g++`."""
    if shutil.which(command):
        return [command]
    try:
        return shlex.split(command)
    except ValueError:  # a quote that is never closed
        return [command]


def _failure(done: subprocess.CompletedProcess[bytes]) -> BuildFailed:
    output = done.stderr.decode(errors="replace")
    errors = [line.partition("error: ")[2] for line in output.splitlines() if "error: " in line]
    reason = errors[0] if errors else f"status {done.returncode}"
    return BuildFailed(f"the C++ compiler failed: {reason}\n{output}")


MODEL = ("vendor_id", "cpu family", "model", "CPU implementer", "CPU part")
INSTRUCTIONS = ("flags", "Features")


def described(fields: tuple[str, ...]) -> list[str]:
    """Its kind, and these fields of the first core where the system lists them."""
    found = [platform.machine(), torch.backends.cpu.get_cpu_capability()]
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        return found + [line for line in takewhile(str.strip, lines) if line.startswith(fields)]
    return [*found, platform.processor()]
