"""The standard output, which may be closed, full, or unable to encode a character."""

import io
import os
import sys


def prepare_streams() -> None:
    """Replace closed streams with the null device, and have stdout escape what it cannot encode."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w"))  # noqa: PTH123, SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def write_out(text: str) -> None:
    """Write to stdout. After a failure, later output is dropped, or Python's own last flush would fail too."""
    try:
        sys.stdout.write(text)
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise
