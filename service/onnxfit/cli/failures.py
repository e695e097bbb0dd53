"""How a command fails: with one message, and an exit code that tells a script the kind of fault."""

import json
import os
import re
import shlex
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import IntEnum
from typing import Any, NoReturn

import typer

from onnxfit import errors
from onnxfit.cli.streams import write_out
from onnxfit.errors import OnnxfitError, first_line
from onnxfit.logs import for_a_terminal
from onnxfit.system.signals import stop_signals

_OPTIONS = {
    "target": "--target COLUMN",
    "ignore": "--ignore COLUMN",
    "inputs": "--set 'inputs={NAME: [COLUMN, ...]}'",
    "missing": "--drop-missing",
    "classes": "--set 'classes=[LABEL, ...]'",
    "mismatch": "--set mismatch=train",
    "absent_classes": "--set absent_classes=forget",
    "head": "--new-head",
    "freeze": "--freeze PATTERN",
    "tokenizer": "--tokenizer FILE",
    "rate": "--sample-rate HZ",
    "frame_step": "--frame-step N",
    "frame_length": "--frame-length N",
    "state": "--state INPUT=OUTPUT for each pair, or --state none for {}",
    "unroll": "--unroll N",
    "scale": "--pixels imagenet, 0..1, -1..1, 0..255 or MEAN/STD",
    "window.order_by": "--order-by COLUMN",
    "window.series": "--series COLUMN",
    "window.length": "--length N",
    "window.horizon": "--horizon N",
    "window.max_gap": "--set window.max_gap=N",
    "newest_first": "--set window.newest_first=true",
    "by_column": "--set window.by_column=true",
}
_WINDOW_TO_GIVE = re.compile(r'[gG]ive "window": (?=\{)')


class Exit(IntEnum):
    """The exit codes of a command that fails."""

    FAILED = 1
    BAD_INPUT = 2  # as for a wrong option
    REQUIREMENT_MISSED = 3
    NO_SERVICE = 4


class Interrupted(KeyboardInterrupt):
    """The command was stopped by Ctrl-C, SIGTERM or a closed terminal. Code that knows how to resume sets `advice`."""

    def __init__(self, number: int) -> None:
        self.number, self.advice = number, ""


@contextmanager
def errors_as_messages(as_json: bool = False) -> Iterator[None]:
    """Turn any failure in the block into one message and an exit code. `as_json` also prints it for a script.

    Signals become exceptions that unwind the stack, so that nothing is left half done.
    """

    def fail(code: str, detail: str, status: int, shown: dict[str, Any] | None = None) -> NoReturn:
        if as_json:
            _print_for_a_script(code, detail, shown)
        typer.echo(f"onnxfit: {for_a_terminal(detail)}{_options_for(detail)}", err=True)
        raise typer.Exit(status) from None

    try:
        with _signals_as_exceptions():
            yield
    except (typer.Exit, BrokenPipeError):
        raise
    except Interrupted as stop:
        fail("interrupted", f"Stopped. {stop.advice}".strip(), 128 + stop.number)
    except OnnxfitError as error:
        job = getattr(error, "job", None)
        fail(error.code, error.detail, _exit_for(error), job and job.model_dump(mode="json"))
    except Exception as error:
        if os.environ.get("ONNXFIT_LOG_LEVEL") == "debug":
            raise
        detail = f"{type(error).__name__}: {first_line(error)} (ONNXFIT_LOG_LEVEL=debug shows where)"
        fail(OnnxfitError.code, detail, Exit.FAILED)


@contextmanager
def running_service_code() -> Iterator[None]:
    """`errors_as_messages` for a command that runs the service's own code. Import those modules inside the block."""
    with errors_as_messages():
        errors.refuse_windows()
        yield


@contextmanager
def misuse_as_json() -> Iterator[None]:
    """With `--json`, also print a usage error as JSON. Typer raises those before any command runs, and only as text."""
    try:
        yield
    except SystemExit as ending:
        if "--json" in sys.argv and (message := getattr(ending.__context__, "format_message", None)):
            _print_for_a_script("bad_option", message())
        raise


def _print_for_a_script(code: str, detail: str, shown: dict[str, Any] | None = None) -> None:
    with suppress(OSError):
        write_out(json.dumps((shown or {}) | {"error": {"code": code, "detail": detail}}, indent=2) + "\n")


def _options_for(detail: str) -> str:
    """Return a hint with the command-line options for the spec fields that an error's message names."""
    if found := _WINDOW_TO_GIVE.search(detail):  # which is then all that is needed
        with suppress(ValueError, TypeError):  # a table's own text may look like it
            return f" (Here: {_window_options(json.JSONDecoder().raw_decode(detail, found.end())[0])}.)"
    options = []
    for field, option in _OPTIONS.items():
        is_named = f"`{field}`" in detail or field in detail.split('"')
        is_given = not option.startswith("--set") and option.split()[0] in sys.argv
        if is_named and not is_given:
            options.append(option)
    if re.search("upload option|Upload the table with", detail):
        options.append("--upload-option NAME=VALUE")
    return f" (Here: {', '.join(options)}.)" if options else ""


def _window_options(window: dict[str, Any]) -> str:
    words = []
    for field, option in (("order_by", "--order-by"), ("series", "--series")):
        columns = window.get(field, [])
        for column in [columns] if isinstance(columns, str) else columns:
            words += [option, column]
    return for_a_terminal(shlex.join(words or ["--set", "window={}"]))


def _exit_for(error: OnnxfitError) -> Exit:
    if error.code == "requirement_not_met":
        return Exit.REQUIREMENT_MISSED
    if error.code == "bad_answer" or isinstance(
        error, errors.Unavailable | errors.Unauthorized | errors.Forbidden | errors.QueueFull
    ):
        return Exit.NO_SERVICE
    if isinstance(error, errors.InvalidInput | errors.NotFound | errors.Conflict | errors.TooLarge):
        return Exit.BAD_INPUT
    return Exit.FAILED


@contextmanager
def _signals_as_exceptions() -> Iterator[None]:
    def interrupt(number: int, _: object) -> None:
        raise Interrupted(number)

    before = {number: signal.signal(number, interrupt) for number in stop_signals()}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
