"""A task for the tests of child processes. It does whichever of these it is told to."""

import ctypes
import os
import signal
import subprocess
import sys
import time

from onnxfit.errors import InvalidModel
from onnxfit.messages import CurvePoints, Report


class OddModel(InvalidModel):
    pass


def run(action, **arguments):
    return globals()[action](**arguments)


def echo(name):
    return name, os.getpid()


def refuse():
    raise OddModel("Node 7 is odd.", "odd_node")


def divide_by_zero():
    return 1 / 0


def crash_beside_a_fork():
    if os.fork():
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(600)


def hang():
    time.sleep(600)


def hoard():
    subprocess.run([sys.executable, "-c", "import time; kept = b'x' * 200_000_000; time.sleep(600)"])


def checkpoint_until_stopped(channel, folder):
    for state in ("first", "second"):
        (folder / "checkpoint").write_text(state)
        channel.send(Report(checkpoint=folder / "checkpoint"))
    while not channel.stop_requested():
        time.sleep(0.01)
    return "stopped"


def report_much(channel, done):
    import numpy as np

    values = np.empty(100_000)
    for number in range(5):
        values[:] = number
        channel.send(Report(curves=[CurvePoints("train/loss", "step", values, values, values)]))
    done.touch()


def pools():
    import pyarrow

    from onnxfit.data.images.decoded import decoding_threads

    return pyarrow.cpu_count(), decoding_threads(), os.environ["RAYON_NUM_THREADS"], os.environ["OPENBLAS_NUM_THREADS"]


def start_subprocesses():
    return [subprocess.Popen(["sleep", "600"], start_new_session=apart).pid for apart in (False, True)]


def hang_in_native_code():
    print(os.getpid(), subprocess.Popen(["sleep", "600"]).pid, flush=True)
    ctypes.PyDLL(None).sleep(600)  # keeps the interpreter's lock
