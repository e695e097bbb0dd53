"""What `serve` and `worker` both set up: settings, logging, signals, the store and the forkserver."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from onnxfit.children import forkserver
from onnxfit.errors import InvalidInput
from onnxfit.settings import Settings
from onnxfit.store import Store

# Each child imports the program's main module again, and with it the command line.
_PRELOADS = ("onnxfit.cli", "onnxfit.tasks.preload")
_SPARES_WITH_API = 4  # to read a model and a dataset, check a spec, and train


@dataclass(frozen=True)
class ServiceProcess:
    settings: Settings
    store: Store
    stop: threading.Event  # set by SIGTERM and Ctrl-C


@contextmanager
def service_process(*, with_api: bool, **options: Any) -> Iterator[ServiceProcess]:
    """`options` are the command line's, and override the variables where they are given."""
    settings = _settings({name: value for name, value in options.items() if value is not None})
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("onnxfit").setLevel(logging.INFO)
    spares = _SPARES_WITH_API if with_api else 1
    with Store(settings) as store, forkserver(*_PRELOADS, spares=spares):
        stop = threading.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: stop.set())
        yield ServiceProcess(settings, store, stop)


def _settings(options: dict[str, Any]) -> Settings:
    try:
        return Settings(**options)
    except ValidationError as error:
        faults = []
        for each in error.errors():
            name = str(each["loc"][0])
            source = f"--{name.replace('_', '-')}" if name in options else f"ONNXFIT_{name.upper()}"
            faults.append(f"{source}: {each['msg'].removeprefix('Value error, ')}")
        raise InvalidInput("; ".join(faults)) from None
