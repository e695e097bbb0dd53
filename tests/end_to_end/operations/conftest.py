import io
import json
import logging
import socket
import threading
from contextlib import ExitStack

import httpx
import pytest
import uvicorn

from onnxfit import logs
from onnxfit.api import create_app
from tests.store.conftest import bench, settings  # noqa: F401


@pytest.fixture
def serve(bench):  # noqa: F811
    """Starts the API on the bench's store, in this process and without tasks, and gives a client with its `app`."""
    with ExitStack() as stack:

        def start(**changes):
            app = create_app(bench.store, bench.settings.model_copy(update=changes), threading.Event())
            port = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False))
            thread = threading.Thread(target=server.run, args=([port],))
            thread.start()
            stack.callback(thread.join)
            stack.callback(setattr, server, "should_exit", True)
            url = f"http://127.0.0.1:{port.getsockname()[1]}"
            client = stack.enter_context(httpx.Client(base_url=url, timeout=120, trust_env=False))
            client.app = app
            return client

        yield start


@pytest.fixture
def logged():
    """Tells onnxfit's lines so far, as the JSON format writes them."""
    logger, handler = logging.getLogger("onnxfit"), logging.StreamHandler(written := io.StringIO())
    handler.setFormatter(logs.JsonFormat())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    yield lambda: [json.loads(line) for line in written.getvalue().splitlines()]
    logger.removeHandler(handler)
    logger.setLevel(logging.NOTSET)
