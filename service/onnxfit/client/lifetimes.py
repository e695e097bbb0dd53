"""Temporary things, and when they are cleared away."""

import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory


@contextmanager
def scratch_folder() -> Iterator[Path]:
    with TemporaryDirectory(prefix="onnxfit-") as folder:
        yield Path(folder)


def at_the_end_of(owner: object, clear_up: Callable[[], object]) -> Callable[[], object]:
    """Call `clear_up` once: by the function returned, when `owner` goes, or at exit. Never in a forked child."""
    process = os.getpid()
    return weakref.finalize(owner, lambda: os.getpid() == process and clear_up())
