"""Chromium drops its requests, even to loopback, when a network interface changes. So such tests take turns."""

import fcntl
import os
import tempfile
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def network_interfaces(*, changing):
    with Path(tempfile.gettempdir(), f"onnxfit-test-interfaces-{os.getuid()}.lock").open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX if changing else fcntl.LOCK_SH)
        yield
