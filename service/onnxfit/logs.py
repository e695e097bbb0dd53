"""The log of a service process: one record a line on stderr, as JSON or as text, with the ids that it concerns."""

import json
import logging
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime
from types import TracebackType
from typing import Any

from onnxfit.user_text import printable

log = logging.getLogger(__name__)

# A dict, which all copies of a context share, so that what a request's thread notes is not lost with that thread.
_fields: ContextVar[dict[str, Any] | None] = ContextVar("log_fields", default=None)

_IDS = ("request_id", "project", "job_id", "attempt", "worker_id")
_NOT_EXTRA = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}
_SECRETS = re.compile(
    r"(onnxfit_)[0-9a-f]{16,}"  # a key
    r"|(://[^\s:/]{0,200}:)[^\s]{1,500}(?=@)"  # a password in a URL
    r"|(password=)(?:'[^']{0,500}'|[^\s&]+)",
    re.IGNORECASE,
)


def configure(format: str, level: str) -> None:
    """Set up this process's log. Libraries' warnings, Python's own, and uncaught exceptions go to it too."""
    handler = logging.StreamHandler()
    as_text = format == "text" or (format == "auto" and sys.stderr.isatty())
    handler.setFormatter(TextFormat() if as_text else JsonFormat())
    number = logging.getLevelNamesMapping()[level.upper()]
    logging.basicConfig(handlers=[handler], level=max(number, logging.WARNING), force=True)
    logging.getLogger("onnxfit").setLevel(number)
    logging.captureWarnings(True)
    sys.excepthook = _log_uncaught
    threading.excepthook = lambda failure: _log_uncaught(failure.exc_type, failure.exc_value, failure.exc_traceback)


@contextmanager
def concerning(**fields: Any) -> Iterator[None]:
    """Put `fields` on each line that the block causes, also in the threads that it awaits."""
    token = _fields.set(fields)
    try:
        yield
    finally:
        _fields.reset(token)
        fields.clear()  # the event loop may keep a copy of the context for the connection's later requests


def note(**fields: Any) -> None:
    """Add to the fields of the enclosing `concerning`."""
    if (current := _fields.get()) is not None:
        current.update(fields)


def for_a_terminal(text: str) -> str:
    """Make untrusted text safe to print.

    It can then neither drive a terminal nor pass for a log line of its own, since later lines are indented behind a
    bar.
    """
    return "\n  | ".join(map(printable, text.rstrip("\n").split("\n")))


def timestamp(time: datetime) -> str:
    """Format a time as ISO 8601 in UTC, to the millisecond."""
    return time.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


class JsonFormat(logging.Formatter):
    """Formats a record as one line of JSON."""

    def format(self, record: logging.LogRecord) -> str:
        return json.dumps(_entry(record, self))  # in ASCII, so that no reader finds a line break in it


class TextFormat(logging.Formatter):
    """Formats a record for a person: time, level, ids and message."""

    def format(self, record: logging.LogRecord) -> str:
        entry = _entry(record, self)
        ids = printable(" ".join(f"{name}={entry[name]}" for name in _IDS if name in entry))
        message = "\n".join(entry[part] for part in ("message", "exception") if part in entry)
        prefix = f"[{ids}] " if ids else ""
        return f"{entry['time']} {record.levelname:7} {prefix}{for_a_terminal(message)}"


def _entry(record: logging.LogRecord, formatter: logging.Formatter) -> dict[str, Any]:
    """Collect a record's fields and those of the enclosing `concerning`, with secrets masked."""
    entry = {
        "time": timestamp(datetime.fromtimestamp(record.created, UTC)),
        "level": record.levelname.lower(),
        "logger": record.name,
        "message": record.getMessage(),
    }
    extra = {name: value for name, value in vars(record).items() if name not in _NOT_EXTRA}
    entry |= {name: value for name, value in ((_fields.get() or {}) | extra).items() if name not in entry}
    if record.exc_info:
        entry["exception"] = formatter.formatException(record.exc_info)
    return {name: _without_secrets(value) for name, value in entry.items() if value is not None}


def _without_secrets(value: Any) -> int | float | str:
    return value if isinstance(value, int | float) else _SECRETS.sub(r"\1\2\3***", str(value))


def _log_uncaught(kind: type[BaseException], error: BaseException | None, traceback: TracebackType | None) -> None:
    if not issubclass(kind, SystemExit):
        log.critical("An exception ended the thread %s", threading.current_thread().name, exc_info=error)
