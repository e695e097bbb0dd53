"""The machine's C++ compiler, and the libraries that it makes."""

import ctypes
import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory


def compiler() -> str:
    """The one that torch's compiler calls too."""
    return os.environ.get("CXX") or ("clang++" if sys.platform == "darwin" else "g++")


def load_library(code: bytes, scratch: Path) -> ctypes.CDLL:
    """From a copy of its own, which no other job can replace or remove."""
    with TemporaryDirectory(dir=scratch) as folder:
        path = Path(folder, "library.so")
        path.write_bytes(code)
        return ctypes.CDLL(str(path))
