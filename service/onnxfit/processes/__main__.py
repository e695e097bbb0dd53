"""The forkserver: the process that children are forked from, once it has imported what they need.

The forkserver of `multiprocessing` listens at a path in `TMPDIR`, which may be too long for a socket, and which
cleaners empty. This one has an inherited socket, and so needs no file.
"""

import importlib
import json
import os
import select
import signal
import socket
import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NoReturn

from onnxfit.system.imports import lasting_imports

with lasting_imports():
    from onnxfit.processes import inside

_DESCRIPTORS = 4


def serve(control: socket.socket, preloads: list[str]) -> None:
    """Fork a child for each request, until `control` closes.

    A request is one byte with four descriptors. The first gets the child's id, and later its exit code. The others are
    the child's pipe, lifeline and output.
    """
    with lasting_imports():
        for name in preloads:
            importlib.import_module(name)  # better no child at all than one that fails its task
    # SIGCHLD writes to this pipe, so that one `select` waits for both requests and exits.
    wakeup_read, wakeup_write = os.pipe()
    os.set_blocking(wakeup_write, False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(wakeup_write, warn_on_full_buffer=False)
    statuses: dict[int, Connection] = {}  # by the child's process id
    while True:
        ready, _, _ = select.select([control.fileno(), wakeup_read], [], [])
        if wakeup_read in ready:
            os.read(wakeup_read, 4096)
            _report_exits(statuses)
        if control.fileno() not in ready:
            continue
        request, descriptors, _, _ = socket.recv_fds(control, 1, _DESCRIPTORS)
        if not request:
            return
        connections: list[Connection] = [Connection(descriptor) for descriptor in descriptors]
        status, *child_ends = connections
        pid = os.fork()
        if pid == 0:  # in the child, which keeps only its own connections
            signal.set_wakeup_fd(-1)
            control.close()
            for connection in (status, *statuses.values()):
                connection.close()
            os.close(wakeup_read)
            os.close(wakeup_write)
            _run_child(*child_ends)
        for connection in child_ends:
            connection.close()
        statuses[pid] = status
        with suppress(OSError):
            status.send(pid)


def _report_exits(statuses: dict[int, Connection]) -> None:
    """Send the exit code of each child that has ended."""
    for pid in list(statuses):
        ended, wait_status = os.waitpid(pid, os.WNOHANG)
        if ended:
            with suppress(OSError), statuses.pop(pid) as status:
                status.send(os.waitstatus_to_exitcode(wait_status))


def _run_child(*connections: Connection) -> NoReturn:
    """Run the child's task and exit, so that it never returns into the forkserver's loop."""
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        inside.main(*connections)
    except SystemExit as stop:
        os._exit(stop.code if isinstance(stop.code, int) else 1)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the service to act on
    # Add the service's import path, but last, so that no file in the user's folder stands in for a library.
    sys.path += [entry for entry in json.loads(sys.argv[2]) if entry not in sys.path]
    serve(socket.socket(fileno=int(sys.argv[1])), sys.argv[3:])
    os._exit(0)  # unloading torch takes a second
