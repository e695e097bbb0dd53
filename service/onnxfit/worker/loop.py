"""A worker's life: claim a job, see it through, and again, until told to stop."""

import logging
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import sqlalchemy as sa

from onnxfit.cores import Cores
from onnxfit.errors import first_line
from onnxfit.settings import Settings
from onnxfit.store import Store, queue, workers
from onnxfit.store.jobs import QUEUED_TOPIC
from onnxfit.store.rows import new_id
from onnxfit.worker.hardware import Hardware, find_hardware, share_of_cores
from onnxfit.worker.heartbeat import heartbeat
from onnxfit.worker.supervisor import Supervisor

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5


def run_workers(store: Store, settings: Settings, count: int, stop: threading.Event) -> None:
    """Return once `stop` is set and every running job has been handed back. If a worker fails, all stop."""
    hardware = find_hardware(store, settings)
    settings.cache_folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds code that jobs will run
    team = [Worker(store, settings, hardware, stop) for _ in range(count)]
    with store.database.write() as tx:
        for each in team:  # before any takes a job, and with it the others' cores
            each.beat(tx)
    with ThreadPoolExecutor(count, thread_name_prefix="worker") as pool:
        running = [pool.submit(each.run) for each in team]
        for worker in running:
            worker.add_done_callback(lambda _: stop.set())
    for worker in running:
        worker.result()


class Worker:
    def __init__(self, store: Store, settings: Settings, hardware: Hardware, stop: threading.Event) -> None:
        self._store = store
        self._settings = settings
        self._hardware = hardware
        self._stop = stop
        self._id = new_id("worker")
        self._host = socket.gethostname()

    def run(self) -> None:
        database, seconds = self._store.database, self._settings.lease_seconds
        with database.write() as tx:
            threads = self.beat(tx)
        log.info("%s is ready: %s, %d threads", self._id, ", ".join(self._hardware.devices), threads)
        job_queued = threading.Event()
        with heartbeat(database, self.beat, seconds), database.listening(QUEUED_TOPIC, job_queued.set):
            while not self._stop.is_set():
                job_queued.clear()
                if not self._run_next_job():
                    job_queued.wait(_POLL_SECONDS)
        with database.write() as tx:
            workers.leave(tx, self._id)

    def beat(self, tx: sa.Connection) -> int:
        """Stay listed. Returns the threads for a job that starts now."""
        cores, seconds = Cores.of_this_process(), self._settings.lease_seconds
        threads = self._settings.threads or share_of_cores(tx, self._store, self._id, cores)
        process, devices = self._store.scratch.share.name, self._hardware.devices
        workers.beat(tx, self._id, workers.Offer(self._host, process, devices, cores, threads), seconds)
        return threads

    def _run_next_job(self) -> bool:
        settings = self._settings
        try:
            with self._store.database.write() as tx:
                queue.recover_abandoned(tx, settings.retries)
                lease = queue.claim(tx, self._id, self._host, self._hardware.satisfies(), settings.lease_seconds)
                if not lease:
                    return False
                threads = self.beat(tx)
            Supervisor(self._store, settings, self._hardware.device, threads, lease, self._stop).run()
            return True
        except sa.exc.SQLAlchemyError as error:
            # The lease of a job in hand runs out by itself, which puts the job back in the queue.
            log.warning("%s cannot use the database, and will try again: %s", self._id, first_line(error))
            return False
