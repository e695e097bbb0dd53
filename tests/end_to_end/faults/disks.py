"""Disks that fill up."""

import subprocess
from contextlib import contextmanager, suppress


@contextmanager
def small_disk(folder):
    """A file system of 64 MiB, where this user may mount one."""
    folder.mkdir()
    with suppress(OSError):
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", folder], capture_output=True)
    try:
        yield
    finally:
        if folder.is_mount():
            subprocess.run(["umount", "--lazy", folder], check=True)


def fill(folder):
    with (folder / "filler").open("ab", buffering=0) as filler, suppress(OSError):
        while True:
            filler.write(bytes(2**16))
