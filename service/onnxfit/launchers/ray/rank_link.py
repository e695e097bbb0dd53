"""A rank's end of the line to the driver. A thread carries the messages and their files, so that training goes on."""

import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil
import ray

from onnxfit.launchers.ray import parcels
from onnxfit.launchers.ray.message_actor import CHUNK_BYTES, Arrived, Chunk, Wanted
from onnxfit.processes import usage
from onnxfit.processes.framing import Inbox, packed
from onnxfit.processes.inside import PipeChannel, Raised, outcome_of
from onnxfit.schemas.job_protocol import Report
from onnxfit.system import liveness

_MOMENT_SECONDS = 0.25


class _Channel(PipeChannel):
    """A checkpoint waits until the last one has left. On a slow network they then come less often, and none pile up."""

    def __init__(self, pipe: Connection) -> None:
        self.room_for_a_file = threading.Semaphore()
        super().__init__(pipe)

    def send(self, report: Report) -> None:
        if report.checkpoint:
            self.room_for_a_file.acquire()
        super().send(report)


class Courier:
    def __init__(self, mailbox: Any, rank: int, memory_bytes: int | None) -> None:
        self._mailbox, self._rank, self._memory_bytes = mailbox, rank, memory_bytes
        self._pipe, writing = multiprocessing.Pipe(duplex=False)
        self.channel = _Channel(writing)
        self._helpers_seconds = 0.0
        self._post(Arrived(socket.gethostname()))
        threading.Thread(target=self._carry, name="courier", daemon=True).start()
        threading.Thread(target=self._watch, name="watch", daemon=True).start()

    def fetch(self, number: int, path: Path) -> None:
        with path.open("wb") as file:
            while content := ray.get(self._mailbox.ask.remote(self._rank, packed(Wanted(number, file.tell())))):
                file.write(content)

    def _carry(self) -> None:
        inbox = Inbox(self._pipe.fileno())
        try:
            while True:
                if not self._pipe.poll(_MOMENT_SECONDS):
                    self._post(None)
                elif message := inbox.read():
                    if path := parcels.file_of(message):
                        self._send_off(path)
                    self._post(message)
        except ray.exceptions.RayActorError:
            pass  # the driver is gone
        except Exception:
            traceback.print_exc()
            sys.stderr.flush()
        finally:
            os.kill(os.getpid(), signal.SIGKILL)  # no one would hear of its work

    def _send_off(self, path: Path) -> None:
        with path.open("rb") as file:
            while content := file.read(CHUNK_BYTES):
                self._post(Chunk(content))
        path.unlink()
        self.channel.room_for_a_file.release()

    def _post(self, letter: object) -> None:
        if ray.get(self._mailbox.post.remote(self._rank, letter and packed(letter))):
            self.channel.request_stop()

    def _watch(self) -> None:
        """It does here what the supervisor does for the processes on its own machine."""
        while not isinstance(outcome := outcome_of(self._check), Raised):
            time.sleep(_MOMENT_SECONDS)
        self.channel.post(outcome)

    def _check(self) -> None:
        helpers = usage.descendants_of(own := psutil.Process())
        if (seconds := sum(map(usage.processor_seconds, helpers))) != self._helpers_seconds:
            self._helpers_seconds = seconds
            liveness.tick()
        if self._memory_bytes:
            subject = f"Replica {self._rank}"
            usage.require_memory_within(self._memory_bytes, [own, *helpers], subject, "ONNXFIT_JOB_MEMORY")
