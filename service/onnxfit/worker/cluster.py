"""Tracks how many replicas the Ray cluster holds. A child process asks now and then, so that no claim waits for it."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from onnxfit.errors import InvalidInput, OnnxfitError
from onnxfit.processes.child import Limits, run_task
from onnxfit.schemas.job_protocol import ClusterSize
from onnxfit.schemas.resources import Capacity
from onnxfit.schemas.tasks import AskCluster
from onnxfit.settings import Settings

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_QUESTIONS = 30
# To ask is to join the cluster, and Ray keeps a record and a log file of each join. So a steady size is asked for less.
_SECONDS_BETWEEN_QUESTIONS_IF_STEADY = 300
_SECONDS_TO_ANSWER = 60
_NOTHING = ClusterSize(0, 0)


class Cluster:
    """The Ray cluster's latest known size, which the worker offers to jobs with replicas."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._size = _NOTHING
        self._last_logged: ClusterSize | str | None = None
        self._trusted_until = 0.0

    def capacity_with(self, own: Capacity) -> Capacity:
        """The worker's own capacity, with the cluster's numbers of replicas in place of this machine's."""
        size = self._size
        on_cpus = min(size.on_cpus, self._settings.max_replicas or size.on_cpus)
        return own.model_copy(update={"cpu_replicas": max(1, on_cpus), "cuda_replicas": size.on_gpus})

    def withdraw(self) -> None:
        """Offer no replicas until the next answer, or a job that the cluster cannot take would come straight back."""
        self._size = _NOTHING
        self._trusted_until = 0.0

    def ask_if_due(self) -> None:
        if time.monotonic() >= self._trusted_until:
            self.ask()

    def ask(self, *, at_start: bool = False) -> None:
        """Find the cluster's size.

        A wrong setting is raised at the worker's start. Any other failure is logged, and jobs with one replica go on.
        """
        assert self._settings.ray_address
        limits = Limits(_SECONDS_TO_ANSWER, self._settings.task_memory, "ONNXFIT_TASK")
        try:
            size = run_task(AskCluster(self._settings.ray_address), limits)
        except OnnxfitError as error:
            if at_start and isinstance(error, InvalidInput):
                raise
            self.withdraw()
            if self._is_news(error.detail):
                log.warning("%s Meanwhile this worker takes no job with several replicas", error.detail)
            return
        if size == self._size:
            self._trusted_until = time.monotonic() + _SECONDS_BETWEEN_QUESTIONS_IF_STEADY
        self._size = size
        if self._is_news(size):
            log.info("The Ray cluster holds %d replicas on CPUs, or %d on GPUs", size.on_cpus, size.on_gpus)

    def _is_news(self, news: ClusterSize | str) -> bool:
        """Whether this size or error differs from the last one, so that each is logged once."""
        is_new = news != self._last_logged
        self._last_logged = news
        return is_new


@contextmanager
def watching_cluster(settings: Settings) -> Iterator[Cluster | None]:
    """Keep the cluster's size up to date in a thread. Yields None if the worker has no cluster."""
    if not settings.ray_address:
        yield None
        return
    cluster = Cluster(settings)
    done = threading.Event()
    cluster.ask(at_start=True)

    def keep_asking() -> None:
        while not done.wait(_SECONDS_BETWEEN_QUESTIONS):
            cluster.ask_if_due()

    threading.Thread(target=keep_asking, name="cluster", daemon=True).start()
    try:
        yield cluster
    finally:
        done.set()
