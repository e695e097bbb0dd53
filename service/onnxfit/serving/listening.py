"""Opens the sockets of `serve`. That comes first, so that a second `serve` started by mistake changes nothing."""

import errno
import socket

from onnxfit.errors import InvalidInput
from onnxfit.settings import Settings

_ABSENT = (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL)  # as ::1 is for `localhost`, where IPv6 is off
_MOST_MILLISECONDS = 2**31 - 1


def open_listeners(settings: Settings) -> list[socket.socket]:
    """Open a listening socket for each address that the host's name resolves to."""
    try:
        addresses = socket.getaddrinfo(
            settings.host or None, settings.port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )
    except (socket.gaierror, UnicodeError):
        addresses = []
    listeners = []
    for family, _, _, _, address in dict.fromkeys(addresses):
        try:
            listeners.append(socket.create_server(address, family=family))
        except OSError as error:
            if error.errno not in _ABSENT:
                raise _refusal(settings, error) from None
    if not listeners:
        raise InvalidInput(f"{settings.host!r} is no address of this machine. Give another --host.", "cannot_listen")
    for listener in listeners:
        _tune(listener, settings.stall_seconds)
    return listeners


def _refusal(settings: Settings, error: OSError) -> InvalidInput:
    place = f"Port {settings.port} on {settings.host}"
    if error.errno == errno.EADDRINUSE:
        return InvalidInput(f"{place} is in use. Stop what listens there, or give another --port.", "cannot_listen")
    return InvalidInput(f"{place} cannot be opened: {error.strerror}. Give another --port or --host.", "cannot_listen")


def _tune(listener: socket.socket, stall_seconds: float) -> None:
    """Set the socket options that the listener's connections inherit."""
    # asyncio sets this only on the sockets that it opens itself. Without it, a short answer waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # Linux then drops a client that has stopped taking its answer
        milliseconds = min(round(stall_seconds * 1000), _MOST_MILLISECONDS)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
