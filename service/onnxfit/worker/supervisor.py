"""One attempt at one job: start its process, keep what it reports, and record how it ended."""

import logging
import math
import threading
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from onnxfit.children import Child, Limits, Returned
from onnxfit.errors import OnnxfitError, TaskDied, Unavailable, first_line
from onnxfit.messages import Assignment, Report, Retrained
from onnxfit.records import Notice
from onnxfit.settings import Settings
from onnxfit.store import Store, files, inputs, jobs, models, queue
from onnxfit.store.queue import Lease, LeaseLost
from onnxfit.store.resources import Result
from onnxfit.store.rows import new_id
from onnxfit.worker.heartbeat import heartbeat

log = logging.getLogger(__name__)


class Supervisor:
    def __init__(
        self, store: Store, settings: Settings, device: str, threads: int, lease: Lease, stop: threading.Event
    ) -> None:
        self._database = store.database
        self._files = store.files
        self._scratch = store.scratch
        self._settings = settings
        self._device = device
        self._threads = threads
        self._lease = lease
        self._stop = stop

    def run(self) -> None:
        lease, seconds = self._lease, self._settings.lease_seconds
        log.info("%s: attempt %d starts", lease.job_id, lease.attempt)
        try:
            with heartbeat(self._database, partial(queue.renew, lease=lease, seconds=seconds), seconds):
                self._attempt()
        except LeaseLost:
            log.warning("%s: the lease ran out, so attempt %d is dropped", lease.job_id, lease.attempt)

    def _attempt(self) -> None:
        try:
            with self._scratch.folder() as scratch, self._start(scratch) as child:
                if retrained := self._follow(child):
                    child.kill()
                    self._succeed(retrained)  # while the system clears the process away
                    return
            self._hand_back()
        except LeaseLost:
            raise
        except OnnxfitError as error:
            may_pass = isinstance(error, TaskDied | Unavailable) and error.code != "timed_out"
            self._fail(Notice(code=error.code, detail=error.detail), retry=may_pass)
        except Exception as error:
            # A full disk or a database restart, say. No job may take its worker down.
            log.exception("%s: the supervisor failed", self._lease.job_id)
            detail = f"The worker could not go on ({type(error).__name__}: {first_line(error)})."
            self._fail(Notice(code="worker_failed", detail=detail), retry=True)

    def _start(self, scratch: Path) -> Child:
        arguments = {"assignment": self._assignment(), "scratch": scratch}
        return Child("onnxfit.tasks.train", arguments, Limits.for_jobs(self._settings, self._threads), reports=True)

    def _follow(self, child: Child) -> Retrained | None:
        """None if the job was stopped."""
        kill_at = math.inf
        while time.monotonic() < kill_at:
            if self._should_stop() and kill_at == math.inf:
                child.request_stop()
                kill_at = time.monotonic() + self._settings.stop_seconds
            message = child.poll()
            if isinstance(message, Returned):
                return message.value
            if message:
                self._record(message)
        log.warning("%s: did not stop within %g s, and was killed", self._lease.job_id, self._settings.stop_seconds)
        return None

    def _assignment(self) -> Assignment:
        with self._database.read() as tx:
            spec = jobs.get(tx, self._lease.job_id).spec
            paths = {id: self._files.path(inputs.hash_of(tx, id)) for id in spec.references()}
            paths |= inputs.tokenizer_of(tx, self._files, spec.model_id)
            checkpoint = files.hash_of(tx, self._lease.job_id, files.CHECKPOINT)
        return Assignment(
            spec=spec,
            files=paths,
            checkpoint=self._files.path(checkpoint) if checkpoint else None,
            device="cpu" if spec.device == "cpu" else self._device,
            threads=self._threads,
            checkpoint_seconds=self._settings.checkpoint_seconds,
            cache_dir=self._settings.cache_folder,
            cache_bytes=int(self._settings.cache_size),
        )

    def _should_stop(self) -> bool:
        with self._database.read() as tx:
            return queue.cancel_requested(tx, self._lease) or self._stop.is_set()

    def _record(self, report: Report) -> None:
        adding = self._files.adding(report.checkpoint) if report.checkpoint else nullcontext()
        with adding as checkpoint, self._database.write() as tx:
            queue.record(tx, self._lease, report, checkpoint)

    def _succeed(self, retrained: Retrained) -> None:
        model_id = new_id("model")
        with self._files.adding(retrained.model.path) as content, self._database.write() as tx:
            queue.succeed(tx, self._lease, Result(**retrained.evaluation.model_dump(), model_id=model_id))
            parent = models.get(tx, jobs.get(tx, self._lease.job_id).spec.model_id)
            name = parent.name.removesuffix(".onnx").removesuffix("-retrained") + "-retrained.onnx"
            models.add(tx, model_id, name, retrained.model, content, parent.id, parent.tokenizer_sha256)
        log.info("%s: succeeded", self._lease.job_id)

    def _hand_back(self) -> None:
        with self._database.write() as tx:
            queue.hand_back(tx, self._lease)
        log.info("%s: stopped on request", self._lease.job_id)

    def _fail(self, cause: Notice, *, retry: bool) -> None:
        log.warning("%s: attempt %d failed (%s): %s", self._lease.job_id, self._lease.attempt, cause.code, cause.detail)
        with self._database.write() as tx:
            if not retry:
                queue.fail(tx, self._lease, cause)
            elif self._stop.is_set():
                queue.hand_back(tx, self._lease)  # whatever stops the worker may have killed the process too
            else:
                queue.retry_or_fail(tx, self._lease, cause, self._settings.retries)
