"""Renews a lease from its own thread, so that a slow write of a large file cannot let it run out."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import sqlalchemy as sa

from onnxfit.errors import first_line
from onnxfit.store.database import Database
from onnxfit.store.queue import LeaseLost

log = logging.getLogger(__name__)

_BEATS_PER_LEASE = 4


@contextmanager
def heartbeat(database: Database, renew: Callable[[sa.Connection], object], lease_seconds: float) -> Iterator[None]:
    done = threading.Event()

    def beat() -> None:
        while not done.wait(lease_seconds / _BEATS_PER_LEASE):
            try:
                with database.write() as tx:
                    renew(tx)
            except LeaseLost:
                return  # the holder finds out at its own next write
            except sa.exc.SQLAlchemyError as error:
                log.warning("A heartbeat failed, and will be tried again: %s", first_line(error))

    thread = threading.Thread(target=beat, name="heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
