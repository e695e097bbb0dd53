#!/usr/bin/env python3
"""A container's health check. It needs no key."""

import argparse
import socket
import sys
import urllib.request

TIMEOUT_SECONDS = 5


def check_api(url: str) -> None:
    # Docker passes the host's proxy settings into containers, and a proxy cannot reach their network.
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        opener.open(f"{url}/readyz", timeout=TIMEOUT_SECONDS).close()
    except OSError as error:
        sys.exit(f"{url}/readyz: {error}")


def check_worker() -> None:
    """A worker has no port, but the database lists it for as long as its heartbeat gets there."""
    from onnxfit.settings import Settings
    from onnxfit.store.db.database import Database
    from onnxfit.store.jobs import workers

    host = socket.gethostname()
    with Database(Settings().database).read() as tx:
        if not any(worker.host == host for worker in workers.page(tx, None, 100_000).items):
            sys.exit(f"The database lists no live worker on {host}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("role", choices=["api", "worker"])
    parser.add_argument("url", nargs="?", default="http://127.0.0.1:8000", help="where the API listens")
    arguments = parser.parse_args()
    if arguments.role == "api":
        check_api(arguments.url)
    else:
        check_worker()
