"""A time limit for the stalls that no route sees: in a request's headers, or in a body that has been refused."""

import asyncio
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol


def connection_with_limit(stall_seconds: float) -> type[asyncio.Protocol]:
    """uvicorn closes an idle connection only after an answer, and not once any further byte has come."""

    class Connection(H11Protocol):
        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._close_if_silent()

        def data_received(self, data: bytes) -> None:
            super().data_received(data)
            self._close_if_silent()

        def _close_if_silent(self) -> None:
            if self.cycle is None or self.cycle.response_complete:
                # In the place of uvicorn's own timer, which it cancels when more data comes.
                self.timeout_keep_alive_task = self.loop.call_later(stall_seconds, self.transport.close)

    return Connection
