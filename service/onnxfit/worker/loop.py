"""The worker's main loop: claim a job, supervise one attempt at it, and repeat until told to stop."""

import logging
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import sqlalchemy as sa

from onnxfit.cpp.code_cache import CodeCache
from onnxfit.cpp.tape import start_building
from onnxfit.errors import CannotStart, first_line
from onnxfit.settings import Settings
from onnxfit.store import Store
from onnxfit.store.db.outages import outage_of
from onnxfit.store.db.queries import new_id
from onnxfit.store.jobs import queue, workers
from onnxfit.store.jobs.matching import Runnable
from onnxfit.store.jobs.records import QUEUED_TOPIC
from onnxfit.system.cores import Cores
from onnxfit.worker.cluster import watching_cluster
from onnxfit.worker.hardware import Hardware, find_hardware, share_of_cores
from onnxfit.worker.health import wait_until_healthy
from onnxfit.worker.heartbeat import BeatHistory, heartbeat
from onnxfit.worker.supervisor import Supervisor

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5


def run_workers(store: Store, settings: Settings, count: int, stop: threading.Event) -> None:
    """Run `count` workers in this process, or with `worker_per_gpu` that many for each GPU.

    Returns once `stop` is set and every running job has been handed back. If one worker fails, all stop.
    """
    with watching_cluster(settings) as cluster:
        while wait_until_healthy(store, stop):
            _prepare_cache(store, settings)
            try:
                hardware = find_hardware(settings, cluster)
            except CannotStart:
                continue
            _run_in_threads(store, settings, hardware, count, stop)
            return


def _prepare_cache(store: Store, settings: Settings) -> None:
    """Make the cache, and start to build the library that plays small steps, while the forkserver imports torch."""
    with suppress(OSError):  # jobs do without a cache
        settings.cache_folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds code that jobs will run
        start_building(CodeCache(settings.cache_folder, int(settings.cache_size)), store.scratch.folder)


def _run_in_threads(
    store: Store, settings: Settings, all_hardware: list[Hardware], count: int, stop: threading.Event
) -> None:
    loops = [WorkerLoop(store, settings, hardware, stop) for hardware in all_hardware for _ in range(count)]
    # Register all of them before any claims a job, or the first would take the others' share of the cores.
    with suppress(sa.exc.SQLAlchemyError), store.database.write() as tx:
        for loop in loops:
            loop.beat(tx)
    with ThreadPoolExecutor(len(loops), thread_name_prefix="worker") as pool:
        futures = [pool.submit(loop.run) for loop in loops]
        for future in futures:
            future.add_done_callback(lambda _: stop.set())
    for future in futures:
        future.result()


class WorkerLoop:
    """One worker. It runs one job at a time, and stays in the list of workers through its heartbeat."""

    def __init__(self, store: Store, settings: Settings, hardware: Hardware, stop: threading.Event) -> None:
        self._store = store
        self._settings = settings
        self._hardware = hardware
        self._stop = stop
        self._id = new_id("worker")
        self._host = socket.gethostname()
        self._last_claim_failed = False
        self._beats = BeatHistory(settings.lease_seconds)
        self._log = logging.LoggerAdapter(log, {"worker_id": self._id})

    def run(self) -> None:
        """Take jobs until `stop` is set."""
        database = self._store.database
        with suppress(sa.exc.SQLAlchemyError), database.write() as tx:
            devices = ", ".join(self._hardware.capacity.devices)
            self._log.info("The worker is ready: %s, %d threads", devices, self.beat(tx))
        job_queued = threading.Event()
        with (
            heartbeat(database, self._on_heartbeat, self._settings.lease_seconds, self._beats),
            database.listening(QUEUED_TOPIC, job_queued.set),
        ):
            while not self._stop.is_set():
                job_queued.clear()
                if self._run_next_job():
                    wait_until_healthy(self._store, self._stop)
                else:
                    self._wait_for_a_job(job_queued)
        with suppress(sa.exc.SQLAlchemyError), database.write() as tx:  # its entry also runs out by itself
            workers.leave(tx, self._id)

    def _wait_for_a_job(self, job_queued: threading.Event) -> None:
        """Sleep until a job is queued on this machine, the worker is stopped, or it is time to poll again."""
        poll_at = time.monotonic() + self._settings.report_seconds
        while not (job_queued.wait(_POLL_SECONDS) or self._stop.is_set() or time.monotonic() >= poll_at):
            pass

    def beat(self, tx: sa.Connection) -> int:
        """Renew this worker's entry in the list of workers. Returns the threads for a job that starts now."""
        cores = Cores.of_this_process()
        threads = self._settings.threads or share_of_cores(tx, self._store, self._id, cores)
        offer = workers.Offer(self._host, self._store.scratch.share.name, self._hardware.capacity, cores, threads)
        workers.beat(tx, self._id, offer, self._settings.lease_seconds)
        return threads

    def _on_heartbeat(self, tx: sa.Connection) -> None:
        """Stay listed, and recover the jobs of dead workers.

        A busy worker does so too, or a dead worker's job would show as running until some worker is free.
        """
        self._recover_abandoned(tx)
        self.beat(tx)

    def _recover_abandoned(self, tx: sa.Connection) -> None:
        if self._beats.is_steady():  # after an outage every lease has run out, through no fault of its holder
            queue.recover_abandoned(tx, self._settings.retries)

    def _free_bytes(self) -> int:
        with suppress(OSError):
            return self._store.scratch.free_bytes()
        return 0

    def _run_next_job(self) -> bool:
        """Claim a job and run one attempt at it. Returns False if there was none to claim."""
        if not (claimed := self.claim()):
            return False
        lease, threads = claimed
        try:
            Supervisor(self._store, self._settings, self._hardware, threads, lease, self._stop).run()
        except sa.exc.SQLAlchemyError:
            # The lease runs out by itself, which puts the job back in the queue.
            log.exception("The end of an attempt was not recorded", extra={"job_id": lease.job_id})
        return True

    def claim(self) -> tuple[queue.Lease, int] | None:
        """Take the next job. Returns its lease and its threads, or None if there is no job or the database fails."""
        try:
            with self._store.database.write() as tx:
                claimed = self._claim(tx)
        except sa.exc.SQLAlchemyError as error:
            if not self._last_claim_failed:  # one line in the log for each run of failures
                if outage_of(error):
                    self._log.warning("The worker cannot use the database, and will try again: %s", first_line(error))
                else:
                    self._log.exception("The database refuses the worker's claim. That is no outage, and may not pass")
            self._last_claim_failed = True
            return None
        self._last_claim_failed = False
        return claimed

    def _claim(self, tx: sa.Connection) -> tuple[queue.Lease, int] | None:
        seconds = self._settings.lease_seconds
        lease = None
        if self._last_claim_failed:  # it may have been committed just as the connection broke
            lease = queue.lease_of(tx, self._id, seconds)
        self._recover_abandoned(tx)
        if not lease:
            runnable = Runnable(self._hardware.capacity, self._free_bytes)
            lease = queue.claim(tx, self._id, self._host, runnable, seconds)
        if not lease:
            return None
        offered_threads = self._settings.threads or self.beat(tx)
        return lease, queue.settle_threads(tx, lease, offered_threads)
