"""One attempt at one job: start its process, keep what it reports, and record how it ended."""

import errno
import logging
import math
import threading
import time
from collections.abc import Callable
from pathlib import Path

import sqlalchemy as sa

from onnxfit.errors import (
    CannotStart,
    ClusterAway,
    OnnxfitError,
    StorageAway,
    StorageFull,
    TaskDied,
    Unavailable,
    first_line,
)
from onnxfit.processes import Child, Limits, Returned
from onnxfit.schemas.descriptions import Notice
from onnxfit.schemas.job_protocol import Assignment, Report, Retrained
from onnxfit.schemas.tasks import Replicate, Train
from onnxfit.settings import Settings
from onnxfit.store import Store
from onnxfit.store.blobs import references
from onnxfit.store.blobs.storage import FileUse, StoredFile
from onnxfit.store.catalog import inputs
from onnxfit.store.db.outages import outage_of
from onnxfit.store.jobs import queue, records
from onnxfit.store.jobs.queue import Lease, LeaseLost
from onnxfit.worker.fitness import why_unfit
from onnxfit.worker.hardware import Hardware
from onnxfit.worker.heartbeat import heartbeat
from onnxfit.worker.recorder import PAUSE_SECONDS, AttemptRecorder, Interrupted
from onnxfit.worker.wakefulness import Wakefulness

log = logging.getLogger(__name__)

_MORE_ROOM = 2**20  # that is worth another attempt
_CHECKPOINTS_TO_SPARE = 3  # of room, below which a job keeps only its last one
_MOST_SECONDS_BETWEEN_ATTEMPTS, _MOST_DOUBLINGS = 3600, 12
_SECONDS_AFTER_A_STORAGE_FAULT = 5


class Supervisor:
    def __init__(
        self, store: Store, settings: Settings, hardware: Hardware, threads: int, lease: Lease, stop: threading.Event
    ) -> None:
        self._store = store
        self._settings = settings
        self._hardware = hardware
        self._threads = threads
        self._lease = lease
        self._stop = stop
        about = {"job_id": lease.job_id, "attempt": lease.attempt, "worker_id": lease.worker_id}
        self._log = logging.LoggerAdapter(log, about)
        self._awake = Wakefulness(settings.lease_seconds)
        self._recorder = AttemptRecorder(store, settings, lease, stop, self._awake, self._log)
        self._printed: list[str] = []
        self._look_for_cancel_at = -math.inf
        self._is_cancelled = self._has_saved = False

    def run(self) -> None:
        self._log.info("The attempt starts")
        try:
            with self._awake, heartbeat(self._store.database, self._renew, self._settings.lease_seconds):
                try:
                    self._attempt()
                except Interrupted:
                    self._hand_back()
        except LeaseLost:
            self._log.warning("The lease was lost, so the attempt is dropped")
        except Interrupted:
            self._log.warning("The job could not be handed back. It goes on once its lease has run out")
        self._store.files.collect()

    def _renew(self, tx: sa.Connection) -> None:
        self._awake.require()
        queue.renew(tx, self._lease, self._settings.lease_seconds)

    def _attempt(self) -> None:
        started = time.monotonic()
        try:
            self._wait_until(self._store.scratch.has_room)
            started = time.monotonic()
            with self._store.scratch.place() as fetched:
                has_finished = self._train(self._assignment(fetched))
            if not has_finished:
                self._hand_back()
        except (LeaseLost, Interrupted):
            raise
        except Exception as error:  # no job may take its worker down
            if isinstance(full := outage_of(error), StorageFull):
                self._give_way_to_full_storage(full, time.monotonic() - started)
            elif isinstance(error, StorageAway) or not self._store.files.has_storage():
                self._log.warning("The storage failed: %s", first_line(error))
                self._give_way_to_absent_storage()
            elif isinstance(error, ClusterAway) and self._hardware.cluster:
                self._hardware.cluster.withdraw()
                self._hand_back(f"{error.detail} The job is queued again.")
            elif isinstance(error, CannotStart) or why_unfit(self._store):
                self._hand_back("The worker cannot run jobs at present, and has handed the job back.")
            elif isinstance(error, OnnxfitError):
                may_pass = isinstance(error, TaskDied | Unavailable) and error.code != "timed_out"
                self._fail(Notice(code=error.code, detail=error.detail), retry=may_pass)
            else:
                self._log.exception("The supervisor failed")
                detail = f"The worker could not go on ({type(error).__name__}: {first_line(error)})."
                self._fail(Notice(code="worker_failed", detail=detail), retry=True)

    def _train(self, assignment: Assignment) -> bool:
        """False if the job was stopped."""
        limits = Limits.for_jobs(self._settings, self._threads)
        with self._store.scratch.folder() as scratch:
            task = Replicate if assignment.spec.replicas > 1 else Train
            with Child(task(assignment, scratch), limits, hear=self._hear) as child:
                try:
                    retrained = self._follow(child, must_compile=assignment.spec.compile == "on")
                except (OnnxfitError, OSError) as error:
                    if not scratch.exists():
                        raise StorageAway("The job's scratch folder was removed.") from error
                    if not isinstance(error, OnnxfitError):
                        raise
                    # A full disk has many faces, such as SIGBUS from a mapped file.
                    if error.code in (TaskDied.code, OnnxfitError.code) and not self._store.scratch.has_room():
                        raise StorageFull(StorageFull.advice) from error
                    raise
                if retrained:
                    child.kill()
                    self._keep_output()
                    self._recorder.succeed(retrained)  # while the system clears the process away
                    self._log.info("The job succeeded")
        return retrained is not None

    def _follow(self, child: Child[Retrained | None], must_compile: bool) -> Retrained | None:
        kill_at, waited_before = math.inf, self._recorder.seconds_waited
        while time.monotonic() < kill_at:
            if self._should_stop() and kill_at == math.inf:
                child.request_stop()
                kill_at = time.monotonic() + self._settings.stop_seconds
            child.seconds_excused = self._recorder.seconds_waited - waited_before
            message = child.poll()
            self._keep_output()
            if isinstance(message, Returned):
                return message.value
            if message:
                # To go on eagerly would round differently, for a cause that will pass.
                goes_eagerly = must_compile and any(each.code == "not_compiled" for each in message.warnings)
                if goes_eagerly and not self._store.scratch.has_room():
                    raise StorageFull(StorageFull.advice)
                self._record(message)
        self._log.warning("The job did not stop within %g s, and was killed", self._settings.stop_seconds)
        return None

    def _record(self, report: Report) -> None:
        checkpoint_bytes = report.checkpoint.stat().st_size if report.checkpoint else 0
        self._recorder.record(report)
        self._has_saved |= bool(checkpoint_bytes)
        if checkpoint_bytes and self._store.scratch.free_bytes() < _CHECKPOINTS_TO_SPARE * checkpoint_bytes:
            self._recorder.write(queue.drop_earlier_checkpoint)
            self._store.files.collect()

    def _assignment(self, folder: Path) -> Assignment:
        spec = self._recorder.read(records.get, self._lease.job_id).spec
        for notice in self._hardware.warnings_for(spec):
            self._recorder.write(queue.warn, notice)
        stored = self._recorder.read(inputs.files_of, spec)
        # These come first: if all of the storage is out of reach, no checkpoint is given up for lost.
        paths = {}
        for id, file in stored.items():
            if not (path := self._fetch(file, folder, keep_copy=True)):
                raise references.damaged(id)
            paths[id] = path
        for key, file in self._recorder.read(inputs.prepared_files, self._lease.job_id).items():
            if path := self._fetch(file, folder, keep_copy=True):  # the attempt makes a damaged one anew
                paths[key] = path
        checkpoint = self._last_intact_checkpoint(folder)
        return Assignment(
            spec=spec,
            files=paths,
            checkpoint=checkpoint,
            device=self._hardware.device_for(spec),
            threads=self._threads,
            checkpoint_seconds=self._settings.checkpoint_seconds,
            cache_dir=self._settings.cache_folder,
            cache_bytes=int(self._settings.cache_size),
            report_seconds=self._settings.report_seconds,
            ray_address=self._settings.ray_address,
            # The default follows from this machine's size, which says nothing of a cluster's nodes.
            memory_bytes=int(self._settings.job_memory) if "job_memory" in self._settings.model_fields_set else None,
            resumes_cut_short=self._recorder.read(inputs.resumes_cut_short, spec),
        )

    def _last_intact_checkpoint(self, folder: Path) -> Path | None:
        while checkpoint := self._recorder.read(references.find, self._lease.job_id, references.CHECKPOINT):
            if path := self._fetch(checkpoint, folder, keep_copy=False):
                return path
            self._log.warning("The last checkpoint is damaged or missing")
            self._recorder.write(queue.discard_checkpoint, checkpoint)
        return None

    def _fetch(self, file: StoredFile, folder: Path, keep_copy: bool) -> Path | None:
        """A read error may pass, as on a network share. It counts as damage only once it has lasted for a lease."""
        give_up_at = time.monotonic() + self._settings.lease_seconds
        while time.monotonic() < give_up_at:
            try:
                if path := self._store.files.fetch(file, folder, FileUse(self._heed_stop, keep_copy)):
                    return path
                break
            except OSError as error:
                if error.errno != errno.EIO:
                    raise
                self._stop.wait(PAUSE_SECONDS)
                self._heed_stop()
        self._store.files.require_storage()
        return None

    def _heed_stop(self) -> None:
        if self._should_stop():
            raise Interrupted

    def _should_stop(self) -> bool:
        if time.monotonic() >= self._look_for_cancel_at:
            self._is_cancelled = self._recorder.read(queue.cancel_requested, self._lease)
            self._look_for_cancel_at = time.monotonic() + self._settings.report_seconds
        return self._is_cancelled or self._stop.is_set()

    def _hear(self, printed: str) -> None:
        self._log.warning("The job's process printed: %s", printed)
        self._printed.append(printed)

    def _keep_output(self) -> None:
        if self._printed:
            self._recorder.write(queue.log_output, self._printed)
            self._printed.clear()

    def _wait_until(self, has_room: Callable[[], bool]) -> None:
        if has_room():
            return
        self._log.warning("The job waits, since the storage is full")
        while not has_room():
            self._recorder.warn_of_full_storage()
            self._heed_stop()
            self._stop.wait(PAUSE_SECONDS)

    def _give_way_to_full_storage(self, cause: StorageFull, seconds_spent: float) -> None:
        """Other jobs may fit, and go first. This one tries again once there is more room, and else ever more seldom."""
        scratch = self._store.scratch
        enough = scratch.free_bytes() + _MORE_ROOM
        scratch.make_room()
        self._wait_until(scratch.has_room)  # no job could run
        self._keep_output()
        by_attempts = self._settings.lease_seconds * 2 ** min(self._lease.attempt - 1, _MOST_DOUBLINGS)
        pause = min(max(by_attempts, 4 * seconds_spent), _MOST_SECONDS_BETWEEN_ATTEMPTS)
        if self._has_saved:  # it has got further, and what is left may need less
            pause = 0
        self._recorder.write(queue.set_aside, Notice(code=cause.code, detail=cause.detail), enough, pause)
        self._log.warning("The job lacks room, and is queued again: %s", cause.detail)

    def _give_way_to_absent_storage(self) -> None:
        """Another worker may reach it. This one takes no job until it does too."""
        self._hand_back("The worker cannot reach the storage, and has handed the job back.")
        if self._store.files.has_storage():  # it may refuse only this job's files, and again at once
            self._stop.wait(_SECONDS_AFTER_A_STORAGE_FAULT)
        while not self._stop.wait(PAUSE_SECONDS) and not self._store.files.has_storage():
            pass

    def _hand_back(self, why: str = "The job was stopped on request, and handed back.") -> None:
        self._keep_output()
        self._recorder.write(queue.hand_back, why)
        self._log.info(why.removesuffix("."))

    def _fail(self, cause: Notice, *, retry: bool) -> None:
        self._log.warning("The attempt failed (%s): %s", cause.code, cause.detail)
        self._keep_output()
        if not retry:
            self._recorder.write(queue.fail, cause)
        elif self._stop.is_set():
            self._hand_back()  # whatever stops the worker may have killed the process too
        else:
            self._recorder.write(queue.retry_or_fail, cause, self._settings.retries)
