"""Finds the C++ compiler, builds and loads shared libraries, and describes the processor that they are built for.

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

# The fields of /proc/cpuinfo that give the processor's model, and its instruction sets, on x86 and on Arm.
CPU_MODEL_FIELDS = ("vendor_id", "cpu family", "model", "CPU implementer", "CPU part")
CPU_INSTRUCTION_FIELDS = ("flags", "Features")

_USUAL_COMPILERS = ("g++", "clang++")
_LIBRARY = "library.so"
_COMPILER_ENVIRONMENT = {
    "TMPDIR": ".",  # in a full path, clang would put a random letter for each %
    "LC_ALL": "C",  # `_failure` reads English
}


class BuildFailed(Exception):
    """A library could not be built. The message's first line says why, and the rest is the compiler's output."""


def compiler() -> list[str]:
    """Find the C++ compiler: the command that `CXX` names, or else the first usual one that is installed."""
    named = os.environ.get("CXX", "").strip()
    candidates = [named] if named else _USUAL_COMPILERS
    for candidate in candidates:
        program, *arguments = _split_command(candidate)
        if path := shutil.which(program):
            return [str(Path(path).absolute()), *arguments]
    raise BuildFailed(f"no C++ compiler was found; install {candidates[0]}, or name another in CXX")


def build_library(sources: Sequence[Path], flags: Sequence[str], scratch: Path, seconds: float | None = None) -> bytes:
    """Compile `sources` into a shared library, and return its bytes.

    Each path and flag is one argument, and no shell reads them, so they may hold any character.
    """
    files = [str(source.absolute()) for source in sources]
    # The linker takes from a library among the flags only what the files before it need.
    command = [*compiler(), *files, "-shared", "-fPIC", *flags, "-o", _LIBRARY]
    with TemporaryDirectory(dir=scratch) as folder:
        try:
            done = subprocess.run(
                command, cwd=folder, env=os.environ | _COMPILER_ENVIRONMENT, capture_output=True, timeout=seconds
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise BuildFailed(f"the C++ compiler did not finish: {error}") from error
        if done.returncode:
            raise _failure(done)
        return Path(folder, _LIBRARY).read_bytes()


def load_library(code: bytes, scratch: Path) -> ctypes.CDLL:
    """Load a shared library from a private copy, which no other job can replace or remove."""
    # clang's OpenMP has threads apart from torch's. Idle, they would keep the cores from those for 200 ms.
    os.environ.setdefault("KMP_BLOCKTIME", "1")
    with TemporaryDirectory(dir=scratch) as folder:
        path = Path(folder, _LIBRARY)
        path.write_bytes(code)
        return ctypes.CDLL(str(path))


def describe_cpu(fields: tuple[str, ...]) -> list[str]:
    """Describe the processor for a cache key: its architecture, and these fields of its first core in /proc/cpuinfo."""
    architecture = [platform.machine()]
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        return architecture + [line for line in takewhile(str.strip, lines) if line.startswith(fields)]
    return [*architecture, platform.processor()]


def _split_command(command: str) -> list[str]:
    """Split `CXX` into arguments.

    It is a program's path, spaces and all, or several words as for make: `ccache g++`.
    """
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
