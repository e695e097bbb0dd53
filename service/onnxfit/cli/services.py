"""Which service does a command's work: the one at `--url`, or a private one on this machine."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnxfit.client.client import Client
    from onnxfit.client.local import LocalService, Purpose


@contextmanager
def service_for(url: str | None, purpose: "Purpose") -> Iterator["str | LocalService"]:
    """Provide the URL, or without one, a private service that is starting.

    A command enters this before its own imports and checks, so that the service starts meanwhile.
    """
    if url:
        yield url
        return
    from onnxfit.client.local import LocalService

    with LocalService(purpose) as service:
        yield service


def client_of(service: "str | LocalService") -> "Client":
    """Return a client of the service, for a command that keeps nothing on a private one."""
    from onnxfit.client.client import Client, local_client

    if isinstance(service, str):
        return Client(service)
    return local_client(Client, service, None, progress=True)
