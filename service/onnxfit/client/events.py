"""Follows a job's server-sent events, with no gap or repeat when the connection breaks."""

import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import httpx

from onnxfit.client.connection import Connection
from onnxfit.errors import Unavailable

_SILENT_SECONDS = 60  # the service sends a comment every 10


class Event(NamedTuple):
    """One event of a job.

    `name` is `epoch`, `status`, `progress` or `end`. `data` has the `epoch` and the `step`, and further fields that
    depend on the name.
    """

    name: str
    data: dict[str, Any]


def follow_events(connection: Connection, job_path: str) -> Iterator[Event]:
    headers: dict[str, str] = {}
    backoff = connection.backoff()
    while True:
        try:
            with connection.open("GET", f"{job_path}/events", headers=headers, timeout=_SILENT_SECONDS) as response:
                for fields in _messages(response.iter_bytes()):
                    headers["Last-Event-ID"] = fields["id"]
                    backoff = connection.backoff()  # the stream works, so the time for retries starts again
                    yield Event(fields["event"], json.loads(fields["data"]))
                    if fields["event"] == "end":
                        return
            raise httpx.ReadError("the events broke off before the job had ended")
        except (httpx.RequestError, Unavailable) as error:
            backoff(error)


def _messages(blocks: Iterable[bytes]) -> Iterator[dict[str, str]]:
    """Split a stream into events, and each into its fields. httpx's `iter_lines` would also split at a U+2028."""
    rest = b""
    for block in blocks:
        *messages, rest = (rest + block).split(b"\n\n")
        for message in messages:
            fields = dict(line.partition(": ")[::2] for line in message.decode().split("\n"))
            if "data" in fields:
                yield fields
