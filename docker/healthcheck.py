#!/usr/bin/env python3
"""A container's health check. It runs every few seconds, so it imports the standard library only."""

import argparse
import json
import socket
import sys
import urllib.request
from typing import Any

TIMEOUT_SECONDS = 5


def fetch(url: str) -> Any:
    # Docker passes the host's proxy settings into containers, and a proxy cannot reach their network.
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(url, timeout=TIMEOUT_SECONDS) as response:
            return json.load(response)
    except OSError as error:
        sys.exit(f"{url}: {error}")


def check_api(url: str) -> None:
    fetch(f"{url}/readyz")


def check_worker(url: str) -> None:
    """A worker has no port, but the API lists it for as long as its heartbeat reaches the database."""
    host = socket.gethostname()
    if not any(worker["host"] == host for worker in fetch(f"{url}/v1/workers?limit=1000")["items"]):
        sys.exit(f"{url} lists no live worker on {host}")


CHECKS = {"api": check_api, "worker": check_worker}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("role", choices=CHECKS)
    parser.add_argument("url", help="where the API listens")
    arguments = parser.parse_args()
    CHECKS[arguments.role](arguments.url)
