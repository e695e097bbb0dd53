"""Runs the API and the embedded workers in one process. When either ends, so does the other."""

import asyncio
import gc
import logging
import socket
from concurrent.futures import Future, ThreadPoolExecutor
from types import FrameType
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from onnxfit.api import create_app
from onnxfit.api.access import HOW_TO_MAKE_A_KEY, needs_keys
from onnxfit.api.app import prepare_routes
from onnxfit.api.http.deadlines import RunningRequest
from onnxfit.serving.process import ServiceProcess
from onnxfit.worker import run_workers

log = logging.getLogger(__name__)

_SHARE_FOR_REQUESTS = 1 / 3  # of ONNXFIT_STOP_SECONDS
_SECONDS_TO_UNWIND = 1  # for requests that are cut off to send their 503, and to end their child processes


def run_server(process: ServiceProcess, listeners: list[socket.socket]) -> None:
    """Serve on `listeners` until the process is stopped. Raises what the workers raised."""
    with ThreadPoolExecutor(1) as pool:
        server = _Server(process, pool)
        try:
            server.run(listeners)
        finally:
            process.stop.set()
    if server.workers:
        server.workers.result()


class _Server(uvicorn.Server):
    """A uvicorn server that starts the embedded workers, and stops together with them."""

    def __init__(self, process: ServiceProcess, pool: ThreadPoolExecutor) -> None:
        app = create_app(process.store, process.settings, process.stop)
        config = uvicorn.Config(
            app,
            http=_protocol_with_stall_limit(process.settings.stall_seconds),
            lifespan="off",
            log_config=None,
            access_log=False,  # the API logs its requests itself
        )
        super().__init__(config)
        self._app = app
        self._running: set[RunningRequest] = app.state.running
        self._process = process
        self._pool = pool
        self.workers: Future[None] | None = None

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        is_private = sockets and sockets[0].family == socket.AF_UNIX
        if not is_private:  # which has a request waiting, and may need few of them
            prepare_routes(self._app)
        await super().startup(sockets)
        gc.freeze()  # or each full collection would go through all that was imported, while every request waits
        settings, store, stop = self._process.settings, self._process.store, self._process.stop
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        address = "a private socket" if is_private else f"http://{host}:{settings.port}"
        log.info("Listening on %s, with files in %s", address, settings.storage_place)
        if needs_keys(settings):
            log.info("Requests need a key. %s", HOW_TO_MAKE_A_KEY)
        if settings.workers:
            self.workers = self._pool.submit(run_workers, store, settings, settings.workers, stop)
            self.workers.add_done_callback(lambda _: stop.set())

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Give requests some time to finish, and then cut them off with a 503.

        uvicorn's own time limit would answer with a plain 500, and leave threads and child processes running.
        """
        closing = asyncio.create_task(super().shutdown(sockets))
        await asyncio.wait([closing], timeout=self._process.settings.stop_seconds * _SHARE_FOR_REQUESTS)
        if cutting := [asyncio.create_task(request.cut_off()) for request in self._running]:
            log.warning("Requests that have not finished are cut off: %d", len(cutting))
            await asyncio.wait([*cutting, *self.server_state.tasks], timeout=_SECONDS_TO_UNWIND)
        for connection in list(self.server_state.connections):
            connection.transport.abort()  # closing would wait for the client to take the rest of its answer
        self.force_exit = True  # a request that is left waits for a thread
        await closing

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._process.stop.is_set()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._process.stop.set()  # jobs write their checkpoints while the last requests finish
        super().handle_exit(sig, frame)


def _protocol_with_stall_limit(stall_seconds: float) -> type[asyncio.Protocol]:
    """Make an HTTP protocol that closes a connection which stalls where no route sees it.

    That is in a request's headers, or in a body that has been refused. uvicorn closes an idle connection only after an
    answer, and not once any further byte has come.
    """

    class StallLimitedProtocol(H11Protocol):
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

    return StallLimitedProtocol
