"""Whether a worker can run any job at all. One that cannot takes none, since it would fail each in turn."""

import logging
import threading

from onnxfit.errors import CannotStart, StorageFull, first_line
from onnxfit.processes import require_processes
from onnxfit.store import Store
from onnxfit.store.db.outages import outage_of

log = logging.getLogger(__name__)

_PAUSE_SECONDS = 2


def why_unfit(store: Store) -> str | None:
    """A full disk is no such fault: a job says that it waits for room."""
    try:
        require_processes()
        store.scratch.probe()
    except CannotStart as error:
        return f"it cannot start a process ({first_line(error.__cause__ or error)})"
    except (OSError, StorageFull) as error:
        if not outage_of(error):
            return f"it cannot use its scratch folder ({first_line(error)})"
    return None


def wait_until_fit(store: Store, stop: threading.Event) -> bool:
    """False once `stop` is set."""
    if cause := why_unfit(store):
        log.error("The worker takes no job, and keeps trying to recover: %s", cause)
        while not stop.wait(_PAUSE_SECONDS):
            if not why_unfit(store):
                log.info("The worker has recovered")
                break
    return not stop.is_set()
