"""The private service that `client/local.py` starts, on a socket that it inherits.

Its parent holds the other end of the standard input. It writes the data directory there once it knows that, and then
keeps it open for as long as it lives.
"""

import os
import shutil
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from onnxfit.errors import OnnxfitError
from onnxfit.serving.children import private_forkserver
from onnxfit.system.imports import lasting_imports


def serve_parent(purpose: str, listener: socket.socket, leftovers: list[str]) -> None:
    # The forkserver's imports take the longest, so it starts before this process does its own.
    with _removing_if_orphaned(leftovers) as orphaned, private_forkserver(purpose):
        with lasting_imports():
            if purpose == "jobs":
                _start_building()
            from onnxfit.serving.process import service_process, settings_with
            from onnxfit.serving.server import run_server

        data_dir = _read_data_dir()
        if not data_dir:
            orphaned.set()
            return
        threading.Thread(target=_stop_with_parent, args=(orphaned,), name="parent", daemon=True).start()
        settings = settings_with(data_dir=data_dir, workers=1 if purpose == "jobs" else 0)
        with service_process(settings) as process:
            run_server(process, [listener])


def _start_building() -> None:
    """Begin the worker's build of the tapes' library now, since it takes as long as the forkserver's imports."""
    from onnxfit.cpp.code_cache import CodeCache
    from onnxfit.cpp.tape import start_building
    from onnxfit.settings import Settings

    with suppress(ValueError):  # a bad setting is reported later
        settings = Settings()
        if settings.cache_dir and settings.cache_folder.is_dir():  # otherwise the worker makes the folder
            cache = CodeCache(settings.cache_folder, int(settings.cache_size))
            start_building(cache, lambda: nullcontext(Path(tempfile.gettempdir())))


@contextmanager
def _removing_if_orphaned(leftovers: list[str]) -> Iterator[threading.Event]:
    """Remove `leftovers` after the block, if the event has been set. A parent that lives removes them itself."""
    orphaned = threading.Event()
    try:
        yield orphaned
    finally:
        if orphaned.is_set():
            for folder in leftovers:
                shutil.rmtree(folder, ignore_errors=True)


def _read_data_dir() -> Path | None:
    """Wait for the path, which ends with a zero byte. Returns None if the parent dies first."""
    received = b""
    while piece := os.read(0, 4096):
        received += piece
        if received.endswith(b"\0"):
            return Path(os.fsdecode(received[:-1]))
    return None


def _stop_with_parent(orphaned: threading.Event) -> None:
    while os.read(0, 1):
        pass
    orphaned.set()
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # unwinds the stack, until the service has its own handler
    try:
        serve_parent(sys.argv[1], socket.socket(fileno=int(sys.argv[2])), sys.argv[3:])
    except OnnxfitError as error:
        sys.exit(error.detail)  # the parent quotes the last line that was printed
