"""What every process of the service sets up: settings, logging, signals and the store."""

import logging
import os
import re
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from onnxfit import logs
from onnxfit.errors import InvalidInput, OnnxfitError
from onnxfit.settings import Settings
from onnxfit.store import Store
from onnxfit.system.signals import stop_signals

log = logging.getLogger(__name__)

_SECONDS_TO_CLEAR_UP = 10  # after ONNXFIT_STOP_SECONDS: to store checkpoints, and to hand jobs back
# The rest of such a password would be taken for the host's name, which the driver's errors quote.
_SPLIT_PASSWORD = re.compile(r"postgres[^:]*://[^:/]*:[^@]*@[^/?]*@")


@dataclass(frozen=True)
class ServiceProcess:
    """What the API and the workers of one process share."""

    settings: Settings
    store: Store
    stop: threading.Event  # set by SIGTERM, Ctrl-C and a closed terminal


@contextmanager
def service_process(settings: Settings) -> Iterator[ServiceProcess]:
    """Set up logging, the store and the signal handlers, for the length of the block."""
    logs.configure(settings.log_format, settings.log_level)
    with Store(settings) as store:
        stop = threading.Event()
        for number in stop_signals():
            signal.signal(number, lambda *_: stop.set())
        seconds = settings.stop_seconds + _SECONDS_TO_CLEAR_UP
        threading.Thread(target=_end_in_time, args=(stop, seconds), name="time limit", daemon=True).start()
        try:
            yield ServiceProcess(settings, store, stop)
        except Exception as error:
            if not isinstance(error, OnnxfitError):
                log.critical("The service is stopping because of an internal error", exc_info=error)
            raise


def _end_in_time(stop: threading.Event, seconds: float) -> None:
    """Exit `seconds` after `stop` is set, which leaves things as a kill would.

    A thread that waits for the database or the storage cannot be interrupted in any other way.
    """
    stop.wait()
    threading.Event().wait(min(seconds, threading.TIMEOUT_MAX))
    log.error("The service has not stopped within %g s, and ends now. See ONNXFIT_STOP_SECONDS", seconds)
    os._exit(1)


def settings_with(**options: Any) -> Settings:
    """Read the settings from the environment. The command line's `options` override it where they are not None."""
    options = {name: value for name, value in options.items() if value is not None}
    try:
        settings = Settings(**options)
    except ValidationError as error:
        faults = []
        for fault in error.errors():
            name = str(fault["loc"][0])
            source = f"--{name.replace('_', '-')}" if name in options else f"ONNXFIT_{name.upper()}"
            faults.append(f"{source}: {fault['msg'].removeprefix('Value error, ')}")
        raise InvalidInput("; ".join(faults)) from None
    if _SPLIT_PASSWORD.match(settings.database_url or ""):
        raise InvalidInput("ONNXFIT_DATABASE_URL has an @ in its password. Write it as %40.")
    return settings
