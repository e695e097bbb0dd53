"""Which service does a command's work: the one at `--url`, or a private one on this machine."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING

from onnxfit.errors import Unavailable

if TYPE_CHECKING:
    from onnxfit.client.client import Client
    from onnxfit.client.local import LocalService, Purpose

_PURPOSES: dict[str, "Purpose"] = {
    "train": "jobs",
    "evaluate": "models",
    "inspect": "models",
    "preview": "datasets",
    "images": "datasets",
}
_WITHOUT_A_PRIVATE_SERVICE = {"--url", "--help", "-h"}

_started_ahead: dict[str, "LocalService"] = {}  # by command


@contextmanager
def head_start(arguments: list[str]) -> Iterator[None]:
    """Start a private service if the command line looks as if it needs one, since parsing that takes a while.

    A wrong guess only costs time: `service_for` starts one that is missing, and one that is not used ends here.
    """
    command = arguments[0] if len(arguments) > 1 else ""
    options = {argument.partition("=")[0] for argument in arguments}
    with ExitStack() as stack:
        if command in _PURPOSES and not (options & _WITHOUT_A_PRIVATE_SERVICE or os.environ.get("ONNXFIT_URL")):
            with suppress(Unavailable, OSError):  # the command meets the same fault, and reports it
                _started_ahead[command] = stack.enter_context(_private_service(command))
                stack.callback(_started_ahead.clear)
        yield


@contextmanager
def service_for(command: str, url: str | None) -> Iterator["str | LocalService"]:
    """Provide the URL, or without one, a private service that is starting."""
    if url:
        yield url
        return
    with _started_ahead.get(command) or _private_service(command) as service:
        yield service


def _private_service(command: str) -> "LocalService":
    from onnxfit.client.local import LocalService

    return LocalService(_PURPOSES[command])


def client_of(service: "str | LocalService") -> "Client":
    """Return a client of the service, for a command that keeps nothing on a private one."""
    from onnxfit.client.client import Client, local_client

    if isinstance(service, str):
        return Client(service)
    return local_client(Client, service, None, progress=True)
