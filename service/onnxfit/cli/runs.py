"""Where `onnxfit train` keeps a job on this machine, so that the same command can resume it."""

import fcntl
import hashlib
import json
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from onnxfit import __version__
from onnxfit.client.local import make_private_folder, user_cache

_KEPT_DAYS = 30


@contextmanager
def run_folder(*identity: object) -> Iterator[Path | None]:
    """Lock and provide the folder for this `identity`. It is None if it cannot be made, or another process has it."""
    runs = user_cache() / "runs"
    folder = runs / hashlib.sha256(json.dumps([__version__, *identity], sort_keys=True).encode()).hexdigest()[:16]
    if not make_private_folder(folder):
        yield None
        return
    os.utime(folder)
    _remove_abandoned(runs)
    with _locking(folder) as is_ours:
        yield folder if is_ours else None


def _remove_abandoned(runs: Path) -> None:
    for folder in runs.iterdir():
        with suppress(OSError):
            if time.time() - folder.stat().st_mtime > _KEPT_DAYS * 86_400:
                with _locking(folder) as is_ours:
                    if is_ours:
                        shutil.rmtree(folder)


@contextmanager
def _locking(folder: Path) -> Iterator[bool]:
    with (folder / "lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            is_ours = False
        else:
            is_ours = True
        yield is_ours
