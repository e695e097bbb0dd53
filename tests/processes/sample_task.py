"""What the tests of child processes have them do."""

import ctypes
import os
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path

from onnxfit.errors import InvalidModel
from onnxfit.schemas.job_protocol import CurvePoints, Report
from onnxfit.system import liveness


class OddModel(InvalidModel):
    pass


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

    from onnxfit.data.media.prefetching import decoding_threads

    return pyarrow.cpu_count(), decoding_threads(), os.environ["RAYON_NUM_THREADS"], os.environ["OPENBLAS_NUM_THREADS"]


def start_subprocesses():
    return [subprocess.Popen(["sleep", "600"], start_new_session=apart).pid for apart in (False, True)]


def spin():
    while True:
        print("printing is no progress")


def stop_within_a_message(channel):
    os.write(channel._pipe.fileno(), (1000).to_bytes(8, "big") + b"half")
    os.kill(os.getpid(), signal.SIGSTOP)


def work_in_silence(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        liveness.tick()
        time.sleep(0.01)
    subprocess.run([sys.executable, "-c", f"import time\nwhile time.monotonic() < {end + seconds}: pass"])
    return "done"


def print_much_and_crash():
    print("to stdout")
    os.write(2, b"to stderr \xff\n")
    warnings.warn("a warning", stacklevel=1)
    for _ in range(1000):
        print("x" * 5000)
    ctypes.string_at(0)


def hang_in_native_code(pids):
    Path(pids).write_text(f"{os.getpid()} {subprocess.Popen(['sleep', '600']).pid}\n")
    ctypes.PyDLL(None).sleep(600)  # keeps the interpreter's lock
