"""Checks that a worker can run jobs at all. One that cannot takes none, since it would fail each in turn."""

import logging
import threading

from onnxfit.errors import CannotStart, StorageFull, first_line
from onnxfit.processes import require_processes
from onnxfit.store import Store
from onnxfit.store.db.outages import outage_of

log = logging.getLogger(__name__)

_PAUSE_SECONDS = 2


def why_unhealthy(store: Store) -> str | None:
    """Why this worker cannot run any job, or None if it can.

    A full disk does not count: the job is taken, and reports that it waits for room.
    """
    try:
        require_processes()
        store.scratch.probe()
    except CannotStart as error:
        return f"it cannot start a process ({first_line(error.__cause__ or error)})"
    except (OSError, StorageFull) as error:
        if not outage_of(error):
            return f"it cannot use its scratch folder ({first_line(error)})"
    return None


def wait_until_healthy(store: Store, stop: threading.Event) -> bool:
    """Block until this worker can run jobs. Returns False once `stop` is set."""
    if cause := why_unhealthy(store):
        log.error("The worker takes no job, and keeps trying to recover: %s", cause)
        while not stop.wait(_PAUSE_SECONDS):
            if not why_unhealthy(store):
                log.info("The worker has recovered")
                break
    return not stop.is_set()
