"""A worker's life: claim a job, see it through, and again, until told to stop."""

import logging
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import sqlalchemy as sa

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
from onnxfit.worker.fitness import wait_until_fit
from onnxfit.worker.hardware import Hardware, find_hardware, share_of_cores
from onnxfit.worker.heartbeat import Contact, heartbeat
from onnxfit.worker.supervisor import Supervisor

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5


def run_workers(store: Store, settings: Settings, count: int, stop: threading.Event) -> None:
    """`count` of them, or so many for each GPU.

    Returns once `stop` is set and every running job has been handed back. If a worker fails, all stop.
    """
    with watching_cluster(settings) as cluster:
        while wait_until_fit(store, stop):
            try:
                found = find_hardware(settings, cluster)
            except CannotStart:
                continue
            _run_team(store, settings, found, count, stop)
            return


def _run_team(store: Store, settings: Settings, found: list[Hardware], count: int, stop: threading.Event) -> None:
    with suppress(OSError):  # jobs do without a cache
        settings.cache_folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds code that jobs will run
    team = [WorkerLoop(store, settings, hardware, stop) for hardware in found for _ in range(count)]
    with suppress(sa.exc.SQLAlchemyError), store.database.write() as tx:
        for each in team:  # before any takes a job, and with it the others' cores
            each.beat(tx)
    with ThreadPoolExecutor(len(team), thread_name_prefix="worker") as pool:
        running = [pool.submit(each.run) for each in team]
        for worker in running:
            worker.add_done_callback(lambda _: stop.set())
    for worker in running:
        worker.result()


class WorkerLoop:
    def __init__(self, store: Store, settings: Settings, hardware: Hardware, stop: threading.Event) -> None:
        self._store = store
        self._settings = settings
        self._hardware = hardware
        self._stop = stop
        self._id = new_id("worker")
        self._host = socket.gethostname()
        self._is_cut_off = False
        self._contact = Contact(settings.lease_seconds)
        self._log = logging.LoggerAdapter(log, {"worker_id": self._id})

    def run(self) -> None:
        database, seconds = self._store.database, self._settings.lease_seconds
        with suppress(sa.exc.SQLAlchemyError), database.write() as tx:
            devices = ", ".join(self._hardware.capacity.devices)
            self._log.info("The worker is ready: %s, %d threads", devices, self.beat(tx))
        job_queued = threading.Event()
        with (
            heartbeat(database, self._keep_watch, seconds, self._contact),
            database.listening(QUEUED_TOPIC, job_queued.set),
        ):
            while not self._stop.is_set():
                job_queued.clear()
                if self._run_next_job():
                    wait_until_fit(self._store, self._stop)
                else:
                    self._rest(job_queued)
        with suppress(sa.exc.SQLAlchemyError), database.write() as tx:  # its entry also runs out by itself
            workers.leave(tx, self._id)

    def _rest(self, job_queued: threading.Event) -> None:
        look_at = time.monotonic() + self._settings.report_seconds
        while not (job_queued.wait(_POLL_SECONDS) or self._stop.is_set() or time.monotonic() >= look_at):
            pass

    def beat(self, tx: sa.Connection) -> int:
        """Stay listed. Returns the threads for a job that starts now."""
        cores, seconds = Cores.of_this_process(), self._settings.lease_seconds
        threads = self._settings.threads or share_of_cores(tx, self._store, self._id, cores)
        process, capacity = self._store.scratch.share.name, self._hardware.capacity
        workers.beat(tx, self._id, workers.Offer(self._host, process, capacity, cores, threads), seconds)
        return threads

    def _keep_watch(self, tx: sa.Connection) -> None:
        """Also while it is busy, or a dead worker's job would show as running until one is free."""
        self._recover_abandoned(tx)
        self.beat(tx)

    def _recover_abandoned(self, tx: sa.Connection) -> None:
        if self._contact.is_steady():  # after an outage every lease has run out, through no fault of its holder
            queue.recover_abandoned(tx, self._settings.retries)

    def _free_bytes(self) -> int:
        with suppress(OSError):
            return self._store.scratch.free_bytes()
        return 0

    def _run_next_job(self) -> bool:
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
        """A job, and the threads for it."""
        seconds = self._settings.lease_seconds
        try:
            with self._store.database.write() as tx:
                # A claim may have been committed just as the connection broke.
                lease = queue.lease_of(tx, self._id, seconds) if self._is_cut_off else None
                self._recover_abandoned(tx)
                runnable = Runnable(self._hardware.capacity, self._free_bytes)
                lease = lease or queue.claim(tx, self._id, self._host, runnable, seconds)
                threads = self._settings.threads
                claimed = (lease, queue.settle_threads(tx, lease, threads or self.beat(tx))) if lease else None
        except sa.exc.SQLAlchemyError as error:
            if not self._is_cut_off and outage_of(error):
                self._log.warning("The worker cannot use the database, and will try again: %s", first_line(error))
            elif not self._is_cut_off:
                self._log.exception("The database refuses the worker's claim. That is no outage, and may not pass")
            self._is_cut_off = True
            return None
        self._is_cut_off = False
        return claimed
