"""Supervises one attempt at one job: starts its process, stores what it reports, and records how it ended.

`Supervisor._attempt` is the normal course, and `Supervisor._handle_failure` decides what becomes of a job that leaves
it.
"""

import errno
import logging
import math
import threading
import time
from pathlib import Path

import sqlalchemy as sa

from onnxfit.errors import (
    CannotStart,
    ClusterUnavailable,
    OnnxfitError,
    StorageFull,
    StorageUnreachable,
    TaskDied,
    Unavailable,
    first_line,
)
from onnxfit.processes.child import Child, Limits, Returned
from onnxfit.schemas.descriptions import Notice, Phase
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
from onnxfit.worker.freeze_detector import FreezeDetector
from onnxfit.worker.hardware import Hardware
from onnxfit.worker.health import why_unhealthy
from onnxfit.worker.heartbeat import heartbeat
from onnxfit.worker.phases import PhaseTracker
from onnxfit.worker.recorder import PAUSE_SECONDS, AttemptRecorder, WaitInterrupted

log = logging.getLogger(__name__)

_MORE_ROOM_BYTES = 2**20  # a job that ran out of disk space tries again once this much more is free
_CHECKPOINTS_TO_SPARE = 3  # with room for fewer than these, a job keeps only its last checkpoint
_MOST_BACKOFF_SECONDS = 3600
_MOST_DOUBLINGS = 12
_SECONDS_AFTER_A_STORAGE_FAULT = 5
_SLOW_TO_STORE_BYTES = 2**26


class Supervisor:
    """Runs one attempt at a job that a worker has claimed, and keeps its lease alive meanwhile.

    The attempt ends in one of four ways: the job succeeds, it fails, it goes back to the queue (or ends, if it was
    cancelled), or the lease is lost and nothing more is written.
    """

    def __init__(
        self, store: Store, settings: Settings, hardware: Hardware, threads: int, lease: Lease, stop: threading.Event
    ) -> None:
        self._store = store
        self._settings = settings
        self._hardware = hardware
        self._threads = threads
        self._lease = lease
        self._stop = stop
        context = {"job_id": lease.job_id, "attempt": lease.attempt, "worker_id": lease.worker_id}
        self._log = logging.LoggerAdapter(log, context)
        self._freeze_detector = FreezeDetector(settings.lease_seconds)
        self._recorder = AttemptRecorder(store, settings, lease, stop, self._freeze_detector, self._log)
        self._phases = PhaseTracker()
        self._unsaved_output: list[str] = []
        self._poll_cancel_at = -math.inf
        self._is_cancelled = False
        self._has_checkpointed = False

    def run(self) -> None:
        """See the attempt through to its end."""
        self._log.info("The attempt starts")
        try:
            with self._freeze_detector, heartbeat(self._store.database, self._renew, self._settings.lease_seconds):
                try:
                    self._attempt()
                except WaitInterrupted:
                    self._hand_back()
        except LeaseLost:
            self._log.warning("The lease was lost, so the attempt is dropped")
        except WaitInterrupted:
            self._log.warning("The job could not be handed back. It goes on once its lease has run out")
        self._store.files.collect()

    def _renew(self, tx: sa.Connection) -> None:
        self._freeze_detector.check()
        queue.renew(tx, self._lease, self._settings.lease_seconds)

    def _attempt(self) -> None:
        """Wait for disk space, fetch the job's files, and train."""
        started = time.monotonic()
        try:
            self._wait_for_room()
            started = time.monotonic()
            self._phases.begin(Phase.FETCHING)
            with self._store.scratch.place() as fetched:
                has_finished = self._train(self._prepare_assignment(fetched))
            if not has_finished:
                self._hand_back()
        except (LeaseLost, WaitInterrupted):
            raise
        except Exception as error:  # no job may take its worker down
            self._handle_failure(error, seconds_spent=time.monotonic() - started)

    def _handle_failure(self, error: Exception, seconds_spent: float) -> None:
        """Decide what becomes of the job after its attempt raised `error`.

        Faults of the worker's surroundings come first, since they can show as any error. They put the job back in the
        queue and cost it no retry. Only what is left counts against the job.
        """
        outage = outage_of(error)
        if isinstance(outage, StorageFull):
            self._requeue_for_lack_of_room(outage, seconds_spent)
        elif isinstance(error, StorageUnreachable) or not self._store.files.has_storage():
            self._log.warning("The storage failed: %s", first_line(error))
            self._hand_back_and_wait_for_storage()
        elif isinstance(error, ClusterUnavailable) and self._hardware.cluster:
            self._hardware.cluster.withdraw()
            self._hand_back(f"{error.detail} The job is queued again.")
        elif isinstance(error, CannotStart) or why_unhealthy(self._store):
            self._hand_back("The worker cannot run jobs at present, and has handed the job back.")
        elif isinstance(error, OnnxfitError):
            # A crash or an outage may not recur. Bad input or the time limit would end the next attempt too.
            is_transient = isinstance(error, TaskDied | Unavailable) and error.code != "timed_out"
            self._fail(Notice(code=error.code, detail=error.detail), retry=is_transient)
        else:
            self._log.exception("The supervisor failed")
            detail = f"The worker could not go on ({type(error).__name__}: {first_line(error)})."
            self._fail(Notice(code="worker_failed", detail=detail), retry=True)

    def _train(self, assignment: Assignment) -> bool:
        """Train in a child process, and store the retrained model. Returns False if the job was stopped first."""
        self._phases.begin(Phase.STARTING)
        limits = Limits.for_jobs(self._settings, self._threads)
        with self._store.scratch.folder() as scratch:
            task = Replicate if assignment.spec.replicas > 1 else Train
            with Child(task(assignment, scratch), limits, hear=self._on_output) as child:
                try:
                    retrained = self._follow(child)
                except (OnnxfitError, OSError) as error:
                    self._raise_if_disk_is_at_fault(error, scratch)
                    raise
                if retrained:
                    child.kill()
                    self._save_output()
                    self._store_result(retrained)  # overlaps with freeing the process's memory
                    self._log.info("The job succeeded")
        return retrained is not None

    def _store_result(self, retrained: Retrained) -> None:
        self._phases.begin(Phase.STORING)
        # Nothing can be shown from inside that call, so the size has to tell whether it will be long.
        if retrained.model.path.stat().st_size >= _SLOW_TO_STORE_BYTES:
            self._record(Report())
        self._recorder.succeed(retrained, self._phases.finish)

    def _raise_if_disk_is_at_fault(self, error: Exception, scratch: Path) -> None:
        """Raise the storage's fault in place of `error`, where that is the likelier cause."""
        if not scratch.exists():
            raise StorageUnreachable("The job's scratch folder was removed.") from error
        # A full disk can show as a crash or an unexpected error, such as SIGBUS from a mapped file.
        is_unexplained = isinstance(error, OnnxfitError) and error.code in (TaskDied.code, OnnxfitError.code)
        if is_unexplained and not self._store.scratch.has_room():
            raise StorageFull(StorageFull.advice) from error

    def _follow(self, child: Child[Retrained | None]) -> Retrained | None:
        """Record the child's reports until it returns. Returns None if it was stopped or had to be killed."""
        kill_at = math.inf
        waited_before = self._recorder.seconds_waited
        while time.monotonic() < kill_at:
            if self._should_stop() and kill_at == math.inf:
                child.request_stop()
                kill_at = time.monotonic() + self._settings.stop_seconds
            # Time spent waiting for the database or the storage does not count towards the job's time limit.
            child.seconds_excused = self._recorder.seconds_waited - waited_before
            message = child.poll()
            self._save_output()
            if isinstance(message, Returned):
                return message.value
            if message:
                # If a full disk broke the compiler, wait for room: eager steps would round differently.
                fell_back = any(notice.code == "not_compiled" for notice in message.warnings)
                if fell_back and not self._store.scratch.has_room():
                    raise StorageFull(StorageFull.advice)
                self._phases.hear(message)
                if not message.is_only_activity:
                    self._record(message)
            self._show_phase()
        self._log.warning("The job did not stop within %g s, and was killed", self._settings.stop_seconds)
        return None

    def _record(self, report: Report) -> None:
        """Store a report, and free the job's earlier checkpoint if the disk is nearly full."""
        checkpoint_bytes = report.checkpoint.stat().st_size if report.checkpoint else 0
        self._recorder.record(self._phases.added_to(report))
        self._has_checkpointed |= bool(checkpoint_bytes)
        if checkpoint_bytes and self._store.scratch.free_bytes() < _CHECKPOINTS_TO_SPARE * checkpoint_bytes:
            self._recorder.write(queue.drop_earlier_checkpoint)
            self._store.files.collect()

    def _show_phase(self) -> None:
        if self._phases.is_due():
            self._record(Report())

    def _prepare_assignment(self, folder: Path) -> Assignment:
        """Fetch the job's files into `folder`, and gather all that the training process needs."""
        spec = self._recorder.read(records.get, self._lease.job_id).spec
        for notice in self._hardware.warnings_for(spec):
            self._recorder.write(queue.warn, notice)
        stored = self._recorder.read(inputs.files_of, spec)
        # The inputs come first, so that if all of the storage is out of reach, no checkpoint is discarded as damaged.
        paths = {}
        for id, file in stored.items():
            if not (path := self._fetch(file, folder, keep_copy=True)):
                raise references.damaged(id)
            paths[id] = path
        for key, file in self._recorder.read(inputs.prepared_files, self._lease.job_id).items():
            if path := self._fetch(file, folder, keep_copy=True):  # if it is damaged, the attempt makes it again
                paths[key] = path
        checkpoint = self._last_intact_checkpoint(folder)
        # The default follows from this machine's size, which says nothing of a cluster's nodes.
        is_memory_set = "job_memory" in self._settings.model_fields_set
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
            memory_bytes=int(self._settings.job_memory) if is_memory_set else None,
            resumes_cut_short=self._recorder.read(inputs.resumes_cut_short, spec),
            model_sha256=stored[spec.model_id].sha256,
        )

    def _last_intact_checkpoint(self, folder: Path) -> Path | None:
        """Fetch the job's newest checkpoint that is intact, and discard any newer ones."""
        while checkpoint := self._recorder.read(references.find, self._lease.job_id, references.CHECKPOINT):
            if path := self._fetch(checkpoint, folder, keep_copy=False):
                return path
            self._log.warning("The last checkpoint is damaged or missing")
            self._recorder.write(queue.discard_checkpoint, checkpoint)
        return None

    def _fetch(self, file: StoredFile, folder: Path, keep_copy: bool) -> Path | None:
        """Get a checked local path for a stored file. Returns None if the file is damaged or missing.

        A read error may be transient, as on a network share. It counts as damage only once it has lasted for a lease.
        """
        give_up_at = time.monotonic() + self._settings.lease_seconds
        while time.monotonic() < give_up_at:
            try:
                if path := self._store.files.fetch(file, folder, FileUse(self._while_fetching, keep_copy)):
                    return path
                break
            except OSError as error:
                if error.errno != errno.EIO:
                    raise
                self._stop.wait(PAUSE_SECONDS)
                self._raise_if_stopping()
        self._store.files.require_storage()
        return None

    def _while_fetching(self) -> None:
        self._raise_if_stopping()
        self._show_phase()

    def _raise_if_stopping(self) -> None:
        if self._should_stop():
            raise WaitInterrupted

    def _should_stop(self) -> bool:
        """Whether the job was cancelled or the worker is stopping. It polls the database once per report interval."""
        if time.monotonic() >= self._poll_cancel_at:
            self._is_cancelled = self._recorder.read(queue.cancel_requested, self._lease)
            self._poll_cancel_at = time.monotonic() + self._settings.report_seconds
        return self._is_cancelled or self._stop.is_set()

    def _on_output(self, printed: str) -> None:
        self._log.warning("The job's process printed: %s", printed)
        self._unsaved_output.append(printed)

    def _save_output(self) -> None:
        if self._unsaved_output:
            self._recorder.write(queue.log_output, self._unsaved_output)
            self._unsaved_output.clear()

    def _save_last_words(self) -> None:
        """Log what is left to say of an attempt that ends early: what it printed, and the phase that it was in."""
        self._save_output()
        self._phases.cut_short()
        if lines := self._phases.take_lines():
            self._recorder.write(queue.log_lines, lines)

    def _wait_for_room(self) -> None:
        """Wait while the disk is so full that no job could run."""
        scratch = self._store.scratch
        if scratch.has_room():
            return
        self._log.warning("The job waits, since the storage is full")
        while not scratch.has_room():
            self._recorder.warn_of_full_storage()
            self._raise_if_stopping()
            self._stop.wait(PAUSE_SECONDS)

    def _requeue_for_lack_of_room(self, cause: StorageFull, seconds_spent: float) -> None:
        """Set the job aside, so that others, which may fit, go first.

        It tries again once there is more room, or else after an exponential backoff.
        """
        scratch = self._store.scratch
        enough = scratch.free_bytes() + _MORE_ROOM_BYTES
        scratch.make_room()
        self._wait_for_room()
        self._save_last_words()
        by_attempts = self._settings.lease_seconds * 2 ** min(self._lease.attempt - 1, _MOST_DOUBLINGS)
        backoff = min(max(by_attempts, 4 * seconds_spent), _MOST_BACKOFF_SECONDS)
        if self._has_checkpointed:  # it has got further, and what is left may need less
            backoff = 0
        self._recorder.write(queue.set_aside, Notice(code=cause.code, detail=cause.detail), enough, backoff)
        self._log.warning("The job lacks room, and is queued again: %s", cause.detail)

    def _hand_back_and_wait_for_storage(self) -> None:
        """Leave the job to a worker that can reach the storage. This one takes no job until it can too."""
        self._hand_back("The worker cannot reach the storage, and has handed the job back.")
        if self._store.files.has_storage():  # it may refuse only this job's files, and again at once
            self._stop.wait(_SECONDS_AFTER_A_STORAGE_FAULT)
        while not self._stop.wait(PAUSE_SECONDS) and not self._store.files.has_storage():
            pass

    def _hand_back(self, why: str = "The job was stopped on request, and handed back.") -> None:
        """Return the job to the queue without using up a retry. A job that was cancelled ends instead."""
        self._save_last_words()
        self._recorder.write(queue.hand_back, why)
        self._log.info(why.removesuffix("."))

    def _fail(self, cause: Notice, *, retry: bool) -> None:
        """End the job as failed, or with `retry`, queue it again if it has retries left."""
        self._log.warning("The attempt failed (%s): %s", cause.code, cause.detail)
        self._save_last_words()
        if not retry:
            self._recorder.write(queue.fail, cause)
        elif self._stop.is_set():
            self._hand_back()  # whatever stops the worker may have killed the process too
        else:
            self._recorder.write(queue.retry_or_fail, cause, self._settings.retries)
