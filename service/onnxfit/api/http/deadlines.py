"""Ends requests early: when the body has stalled, when the service stops, or when the client has disconnected."""

import anyio
from fastapi import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from onnxfit.api.http.problems import problem
from onnxfit.errors import Unavailable


class Deadlines:
    """Middleware that wraps each request in a `RunningRequest`, and keeps those in progress in `running`."""

    def __init__(self, app: ASGIApp, running: set["RunningRequest"], stall_seconds: float) -> None:
        self._app = app
        self._running = running
        self._stall_seconds = stall_seconds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        request = RunningRequest(scope, receive, send, self._stall_seconds)
        self._running.add(request)
        try:
            with request.work:
                await self._app(scope, request.receive, request.send)
        finally:
            self._running.remove(request)


class RunningRequest:
    """A request in progress, which can be refused on its route's behalf.

    That is needed because a route that waits for a thread cannot be interrupted.
    """

    def __init__(self, scope: Scope, receive: Receive, send: Send, stall_seconds: float) -> None:
        self.work = anyio.CancelScope()
        self._scope, self._receive, self._send = scope, receive, send
        self._stall_seconds = stall_seconds
        self._expects_body = True
        self._route_has_answered = False
        self._is_refused = False

    async def receive(self) -> Message:
        # After the body, a route only listens for the client to leave, which may take any time.
        with anyio.move_on_after(self._stall_seconds if self._expects_body else None):
            message = await self._receive()
            self._expects_body = message.get("more_body", False)
            return message
        detail = f"No more of the body came for {self._stall_seconds:g} s (ONNXFIT_STALL_SECONDS). Send it again."
        await self._refuse(408, "stalled_body", detail)
        return {"type": "http.disconnect"}  # so the route frees what it holds

    async def send(self, message: Message) -> None:
        if not self._is_refused:
            self._route_has_answered = True
            await self._send(message)

    async def cut_off(self) -> None:
        """End the request, because the service is stopping. A response that has begun just breaks off."""
        await self._refuse(Unavailable.status, Unavailable.code, "The service is stopping. Try again shortly.")
        self.work.cancel()

    async def _refuse(self, status: int, code: str, detail: str) -> None:
        if not (self._route_has_answered or self._is_refused):
            self._is_refused = True
            await problem(status, code, detail, {"Connection": "close"})(self._scope, self._receive, self._send)


async def until_client_leaves(request: Request) -> None:
    """Wait until the client disconnects. Call it only once the body has been read, or if the body is not needed."""
    while (await request.receive())["type"] != "http.disconnect":
        pass
