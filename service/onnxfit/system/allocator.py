"""Tells glibc's allocator whether to keep freed memory. With any other C library, nothing here has an effect."""

import ctypes
import platform
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cache

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # options of `mallopt`, from malloc.h
_NEVER = -1
# Once a threshold has been set, glibc stops adapting them. These are the values that it would have reached.
_USUAL = {_TRIM_THRESHOLD: 2**26, _MMAP_THRESHOLD: 2**25, _MMAP_MAX: 2**16}

_current: Mapping[int, int] = _USUAL


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Within this block, the memory that one step frees is kept for the next.

    Otherwise glibc hands large blocks back to the kernel at once, which then has to map and zero each page again in
    every step.
    """
    try:
        with _set_to(_USUAL | {_MMAP_MAX: 0, _TRIM_THRESHOLD: _NEVER}):
            yield
    finally:
        if libc := _glibc():
            libc.malloc_trim(0)


def returning_freed_memory() -> AbstractContextManager[None]:
    """Within this block, large tensors stay off the heap, where lasting small objects would keep them from reuse."""
    return _set_to(_USUAL | {_MMAP_THRESHOLD: 2**20})


@contextmanager
def _set_to(settings: Mapping[int, int]) -> Iterator[None]:
    before = _current
    _apply(settings)
    try:
        yield
    finally:
        _apply(before)


def _apply(settings: Mapping[int, int]) -> None:
    global _current
    _current = settings
    if libc := _glibc():
        for option, value in settings.items():
            libc.mallopt(option, value)


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
