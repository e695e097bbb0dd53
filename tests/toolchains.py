"""Compilers and paths as other machines have them."""

import fcntl
import os
import shutil
from contextlib import contextmanager

import pytest

ODD = """it's a "folder", 50% #1; $HOME? é\\"""
# For a fixture's `params`. None is whichever the machine's jobs take.
COMPILERS = [pytest.param(None, id="usual"), pytest.param("clang++", marks=pytest.mark.slow)]


def installed(compiler):
    if not (path := shutil.which(compiler)):
        pytest.skip(f"{compiler} is not tested: install it, with its OpenMP (clang and libomp-dev on Debian)")
    return path


@contextmanager
def being_built(entries_folder):
    """Hold a cache's lock, as a process does while it builds a library."""
    entries_folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(entries_folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def using(compiler):
    """One of `COMPILERS`."""
    with pytest.MonkeyPatch.context() as patch:
        if compiler:
            patch.setenv("CXX", installed(compiler))
        yield
