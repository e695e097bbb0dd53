"""The process that children are forked from, once it has imported what they need.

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

from onnxfit.processes import inside

_DESCRIPTORS = 4


def serve(line: socket.socket, preloads: list[str]) -> None:
    """Fork a child for each request, until `line` closes.

    A request is one byte with four descriptors. The first gets the child's id, and later its exit code. The others are
    the child's pipe, lifeline and output.
    """
    for name in preloads:
        importlib.import_module(name)  # better no child at all than one that fails its task
    woken, waking = os.pipe()
    os.set_blocking(waking, False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(waking, warn_on_full_buffer=False)
    statuses: dict[int, Connection] = {}
    while True:
        ready, _, _ = select.select([line.fileno(), woken], [], [])
        if woken in ready:
            os.read(woken, 4096)
            _tell_of_the_ended(statuses)
        if line.fileno() not in ready:
            continue
        request, descriptors, _, _ = socket.recv_fds(line, 1, _DESCRIPTORS)
        if not request:
            return
        connections: list[Connection] = [Connection(each) for each in descriptors]
        status, *its_own = connections
        if not (pid := os.fork()):
            signal.set_wakeup_fd(-1)
            line.close()
            for each in (status, *statuses.values()):
                each.close()
            os.close(woken)
            os.close(waking)
            _be_a_child(*its_own)
        for each in its_own:
            each.close()
        statuses[pid] = status
        with suppress(OSError):
            status.send(pid)


def _tell_of_the_ended(statuses: dict[int, Connection]) -> None:
    for pid in list(statuses):
        ended, how = os.waitpid(pid, os.WNOHANG)
        if ended:
            with suppress(OSError), statuses.pop(pid) as status:
                status.send(os.waitstatus_to_exitcode(how))


def _be_a_child(*connections: Connection) -> NoReturn:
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
    # After its own, so that it finds what the service finds, and no file beside the user stands in for a library.
    sys.path += [each for each in json.loads(sys.argv[2]) if each not in sys.path]
    serve(socket.socket(fileno=int(sys.argv[1])), sys.argv[3:])
    os._exit(0)  # unloading torch takes a second
