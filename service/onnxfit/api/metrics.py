"""The Prometheus metrics: the service's state from SQL, and this process's requests. No label holds users' text."""

import logging
import time
from collections.abc import Iterator, Mapping
from http import HTTPMethod
from itertools import accumulate

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import Scope

from onnxfit.store import Store, statistics
from onnxfit.store.db import counters

log = logging.getLogger(__name__)

_METHODS = frozenset(HTTPMethod)
_LATENCY_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 15, 60, 300)
_SHARE_OF_TIME_FOR_SUMMING = 0.001
_LONGEST_CACHED_SECONDS = 300

_COUNTERS = {
    "jobs_submitted": "Jobs that were accepted.",
    "steps_trained": "Updates made, with those that were repeated after a crash.",
    "rows_trained": "Rows trained on, once for each epoch.",
}
# Each has a description, a label, and the label's values that are exported even at 0. Prometheus's `increase` would
# miss the count with which a series first appears.
_LABELLED_COUNTERS = {
    "jobs_ended": ("Jobs that have ended.", "status", ("succeeded", "failed", "cancelled")),
    "job_failures": ("Failed jobs, by their error's code.", "code", ("crashed", "diverged", "out_of_memory")),
    "job_retries": ("Attempts that failed and are repeated.", "cause", ("crashed", "out_of_memory", "worker_lost")),
}
_HISTOGRAMS = {
    "job_wait_seconds": "The time in the queue before each attempt.",
    "job_run_seconds": "The time from a job's first start to its end.",
}


class RequestMetrics(Collector):
    """Counts and times the requests that this process answers."""

    def __init__(self) -> None:
        prometheus.disable_created_metrics()
        self._count = prometheus.Counter(
            "onnxfit_http_requests",
            "Requests that this process answered.",
            ["method", "route", "status"],
            registry=None,
        )
        self._latency = prometheus.Histogram(
            "onnxfit_http_request_seconds",
            "The time until the answer's headers, in this process.",
            ["method", "route"],
            buckets=_LATENCY_BUCKETS,
            registry=None,
        )

    def count(self, scope: Scope, status: int, seconds: float) -> None:
        method = scope["method"] if scope["method"] in _METHODS else "other"
        route = getattr(scope.get("route"), "path", "other")
        if route == "/v1/jobs/{id}" and b"wait=" in scope["query_string"]:
            route += "?wait"  # slow on purpose, so it must not hide the latency of polling
        self._count.labels(method, route, status).inc()
        self._latency.labels(method, route).observe(seconds)

    def collect(self) -> Iterator[Metric]:
        yield from self._count.collect()
        yield from self._latency.collect()


class Metrics(Collector):
    """Collects everything that `/metrics` reports."""

    def __init__(self, store: Store) -> None:
        self.requests = RequestMetrics()
        self._store = store
        self._stored_bytes = 0
        self._sum_again_at = 0.0

    def collect(self) -> Iterator[Metric]:
        """Yield all metrics. Raises if the database is down."""
        with self._store.database.read() as tx:
            now = statistics.read(tx)
            # Only this query slows down as the store grows, so the longer it takes, the longer its result is cached.
            start = time.monotonic()
            if start >= self._sum_again_at:
                self._stored_bytes = statistics.stored_bytes(tx)
                seconds = time.monotonic() - start
                self._sum_again_at = start + min(seconds / _SHARE_OF_TIME_FOR_SUMMING, _LONGEST_CACHED_SECONDS)
        yield _database_up(True)
        yield _gauge("jobs_queued", "Jobs that wait for a worker.", now.queued)
        yield _gauge("jobs_running", "Jobs that a worker holds.", now.running)
        yield _gauge("oldest_queued_job_seconds", "The longest wait of a job in the queue.", now.longest_wait_seconds)
        yield _gauge("workers", "Workers that are alive.", now.live_workers)
        yield _gauge("stored_bytes", "The size of all models, datasets and checkpoints.", self._stored_bytes)
        yield from _totals(now.totals)
        yield from self.of_this_process()

    def of_this_process(self) -> Iterator[Metric]:
        """Yield the metrics that need no database."""
        yield from self.requests.collect()
        try:
            free = self._store.scratch.free_bytes()
        except OSError as error:
            log.error("The storage failed: %s", error)
            free = 0
        yield _gauge("disk_free_bytes", "Free space where the storage is; 0 if it cannot be reached.", free)


class WithoutDatabase(Collector):
    """Collects what can be reported while the database is down.

    `metrics` is None for a caller whose key could not be checked, who then learns no more than `/readyz` tells.
    """

    def __init__(self, metrics: Metrics | None) -> None:
        self._metrics = metrics

    def collect(self) -> Iterator[Metric]:
        yield _database_up(False)
        if self._metrics:
            yield from self._metrics.of_this_process()


def _totals(totals: Mapping[counters.CounterKey, float]) -> Iterator[Metric]:
    for name, description in _COUNTERS.items():
        yield CounterMetricFamily(f"onnxfit_{name}", description, totals.get((name, ""), 0))
    for name, (description, label, usual) in _LABELLED_COUNTERS.items():
        family = CounterMetricFamily(f"onnxfit_{name}", description, labels=[label])
        for value in sorted({*usual, *(value for counter, value in totals if counter == name)}):
            family.add_metric([value], totals.get((name, value), 0))
        yield family
    for name, description in _HISTOGRAMS.items():
        up_to = accumulate(totals.get((name, bound), 0) for bound in counters.BOUNDS)
        buckets = list(zip(counters.BOUNDS, up_to, strict=True))
        yield HistogramMetricFamily(f"onnxfit_{name}", description, buckets, totals.get((f"{name}_sum", ""), 0))


def _database_up(is_up: bool) -> Metric:
    return _gauge("database_up", "Whether the database answers.", int(is_up))


def _gauge(name: str, description: str, value: float) -> Metric:
    return GaugeMetricFamily(f"onnxfit_{name}", description, value)
