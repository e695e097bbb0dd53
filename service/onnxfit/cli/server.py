"""Runs the API and the embedded workers in one process. When either ends, so does the other."""

import gc
import logging
import socket
from concurrent.futures import Future, ThreadPoolExecutor
from types import FrameType

import uvicorn

from onnxfit.api import create_app
from onnxfit.api.access import HOW_TO_MAKE_A_KEY, needs_keys
from onnxfit.cli.process import ServiceProcess
from onnxfit.worker import run_workers

log = logging.getLogger(__name__)


def run_server(process: ServiceProcess, listener: int | None = None) -> None:
    """On the inherited socket `listener`, or else at the address in the settings."""
    with ThreadPoolExecutor(1) as pool:
        server = _Server(process, pool)
        try:
            server.run(None if listener is None else [socket.socket(fileno=listener)])
        finally:
            process.stop.set()
    if server.workers:
        server.workers.result()


class _Server(uvicorn.Server):
    def __init__(self, process: ServiceProcess, pool: ThreadPoolExecutor) -> None:
        settings = process.settings
        config = uvicorn.Config(
            create_app(process.store, settings, process.stop),
            host=settings.host,
            port=settings.port,
            log_config=None,
            access_log=False,  # the API logs its requests itself
            timeout_graceful_shutdown=round(settings.stop_seconds),
        )
        super().__init__(config)
        self._process = process
        self._pool = pool
        self.workers: Future[None] | None = None

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """Workers start only once the port is ours, so that a second `serve` by mistake claims no job."""
        await super().startup(sockets)
        gc.freeze()  # or each full collection would go through all that was imported, while every request waits
        settings, store, stop = self._process.settings, self._process.store, self._process.stop
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        address = sockets[0].getsockname() if sockets else f"http://{host}:{settings.port}"
        log.info("Listening on %s, with files in %s", address, settings.storage_place)
        if needs_keys(settings):
            log.info("Requests need a key. %s", HOW_TO_MAKE_A_KEY)
        if settings.workers:
            self.workers = self._pool.submit(run_workers, store, settings, settings.workers, stop)
            self.workers.add_done_callback(lambda _: stop.set())

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._process.stop.is_set()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._process.stop.set()  # jobs write their checkpoints while the last requests finish
        super().handle_exit(sig, frame)
