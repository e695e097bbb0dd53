"""How many replicas the Ray cluster holds. A child process asks it now and then, so that a claim never has to."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from onnxfit.errors import InvalidInput, OnnxfitError
from onnxfit.processes import Limits, run_task
from onnxfit.schemas.job_protocol import ClusterSize
from onnxfit.schemas.resources import Capacity
from onnxfit.schemas.tasks import AskCluster
from onnxfit.settings import Settings

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_QUESTIONS = 30
_SECONDS_TO_ANSWER = 60
_NOTHING = ClusterSize(0, 0)


class Cluster:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._size = _NOTHING
        self._last_news: ClusterSize | str | None = None

    def capacity_with(self, own: Capacity) -> Capacity:
        size = self._size
        on_cpus = min(size.on_cpus, self._settings.max_replicas or size.on_cpus)
        return own.model_copy(update={"cpu_replicas": max(1, on_cpus), "cuda_replicas": size.on_gpus})

    def withdraw(self) -> None:
        """Offer no replicas until the next answer, or a job that the cluster cannot take would come straight back."""
        self._size = _NOTHING

    def ask(self, *, at_start: bool = False) -> None:
        """At the start a wrong setting is raised. Later, and for an outage, jobs with one replica go on."""
        assert self._settings.ray_address
        limits = Limits(_SECONDS_TO_ANSWER, self._settings.task_memory, "ONNXFIT_TASK")
        try:
            self._size = size = run_task(AskCluster(self._settings.ray_address), limits)
        except OnnxfitError as error:
            if at_start and isinstance(error, InvalidInput):
                raise
            self.withdraw()
            if self._is_news(error.detail):
                log.warning("%s Meanwhile this worker takes no job with several replicas", error.detail)
        else:
            if self._is_news(size):
                log.info("The Ray cluster holds %d replicas on CPUs, or %d on GPUs", size.on_cpus, size.on_gpus)

    def _is_news(self, news: ClusterSize | str) -> bool:
        before, self._last_news = self._last_news, news
        return news != before


@contextmanager
def watching_cluster(settings: Settings) -> Iterator[Cluster | None]:
    if not settings.ray_address:
        yield None
        return
    cluster, done = Cluster(settings), threading.Event()
    cluster.ask(at_start=True)

    def keep_asking() -> None:
        while not done.wait(_SECONDS_BETWEEN_QUESTIONS):
            cluster.ask()

    threading.Thread(target=keep_asking, name="cluster", daemon=True).start()
    try:
        yield cluster
    finally:
        done.set()
