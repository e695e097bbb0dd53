"""Speeds up the imports at the start of a program."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def lasting_imports() -> Iterator[None]:
    """Keep the garbage collector away from what is imported in this block, both then and afterwards.

    Modules last as long as the process, so visiting them is in vain. That takes a fifth of torch's import, and as long
    again at exit. In a forked child it also copies every page that they are on.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
