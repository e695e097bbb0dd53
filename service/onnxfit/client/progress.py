"""A progress bar for wherever the program runs: a terminal, a notebook, or a log file."""

import html
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from onnxfit.logs import for_a_terminal
from onnxfit.schemas.descriptions import Notice, Phase, Progress
from onnxfit.schemas.resources import UNFINISHED, Job

_SMALL_TRANSFER = 2**23  # bytes; a bar for less would only flicker
_SECONDS_BEFORE_A_LINE = 1.0  # that a phase must last, to get a line of its own in a log file


@dataclass(frozen=True)
class BarState:
    """What a progress bar shows."""

    phase: str
    done: int = 0
    total: int = 0  # 0 while it is unknown
    note: str = ""
    title: str = ""  # shown in place of the phase, such as its epoch

    @property
    def label(self) -> str:
        return self.title or self.phase

    def __str__(self) -> str:
        share = f"{self.done * 100 // self.total}%" if self.total else ""
        return "  ".join(filter(None, (self.label, share, self.note)))


def state_of(job: Job) -> BarState:
    """Describe a job's progress for a bar."""
    progress = job.progress
    if job.status == "queued":
        return BarState("Queued", note=for_a_terminal(job.waiting.detail) if job.waiting else "")
    phase = for_a_terminal(progress.phase or _likely_phase(progress)).capitalize()
    if progress.trial:
        return BarState(phase, progress.run_step, progress.run_steps, title=f"{phase}: trial {progress.trial}")
    if progress.fold:
        return BarState(phase, progress.run_step, progress.run_steps, title=f"{phase}: fold {progress.fold}")
    if progress.phase_rows:
        rows = f"{progress.phase_rows_done:,} of {progress.phase_rows:,} rows"
        return BarState(phase, progress.phase_rows_done, progress.phase_rows, rows)
    if phase.lower() != Phase.TRAINING or not progress.step:
        return BarState(phase)
    notes = [f"loss {progress.loss:.4g}"] if progress.loss is not None else []
    if progress.eta_seconds is not None:
        notes.append(f"{timedelta(seconds=round(progress.eta_seconds))} left")
    return BarState(phase, progress.step, progress.steps, "  ".join(notes), f"Epoch {progress.epoch}/{progress.epochs}")


def _likely_phase(progress: Progress) -> Phase:
    """Stand in for the phase of a job that has only just been claimed, or that runs on an older service."""
    return Phase.TRAINING if progress.step else Phase.STARTING


class ProgressBar:
    """A progress bar that shows nothing. Each subclass draws on one kind of output."""

    _seconds_between = 0.0
    _drawn_at = 0.0
    _state = BarState("")  # the latest, drawn or not

    def show(self, state: BarState) -> None:
        is_new_phase = state.phase != self._state.phase
        self._state = state
        if is_new_phase:
            self._begin_phase()
        elif time.monotonic() >= self._drawn_at + self._seconds_between:
            self._draw_latest()

    def sending(self, done: int, total: int, afterwards: str) -> None:
        """Show an upload, and once all is sent, what the service does `afterwards`."""
        if done == total:
            self.show(BarState(afterwards))
        else:
            self._transfer("Uploading", done, total)

    def receiving(self, done: int, total: int) -> None:
        self._transfer("Downloading", done, total)

    def close(self) -> None:
        pass

    def hide(self) -> None:
        """Clear the bar, so that something else can be printed. The next `show` brings it back."""

    def _transfer(self, label: str, done: int, total: int) -> None:
        if total > _SMALL_TRANSFER:
            self.show(BarState(label, done, total, f"of {total / 1e6:,.0f} MB"))

    def _begin_phase(self) -> None:
        self._draw_latest()  # at once, since no further state may come while it lasts

    def _draw_latest(self) -> None:
        self._drawn_at = time.monotonic()
        self._draw(self._state)

    def _draw(self, state: BarState) -> None:
        pass


class _LogLines(ProgressBar):
    """Prints a line for each phase that lasts, and now and then within it, for output that is not a terminal."""

    _seconds_between = 5.0

    def __init__(self) -> None:
        self._last = ""
        self._timer: threading.Timer | None = None

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer.join()

    def _begin_phase(self) -> None:
        """Have a thread print the line, since this one may be waiting for the service by then."""
        self.close()
        self._drawn_at = time.monotonic()
        self._timer = threading.Timer(_SECONDS_BEFORE_A_LINE, self._draw_latest)
        self._timer.daemon = True
        self._timer.start()

    def _draw(self, state: BarState) -> None:
        if str(state) != self._last:
            self._last = str(state)
            print(f"{state}\n", end="", file=sys.stderr, flush=True)  # in one write, so that no warning cuts into it


class _Terminal(ProgressBar):
    def __init__(self) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

        label, note = (TextColumn(f"{{task.fields[{name}]}}", markup=False) for name in ("label", "note"))
        self._progress = Progress(
            *(label, BarColumn(30), TaskProgressColumn(), note),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=sys.stdout.isatty(),
        )
        self._task = self._progress.add_task("", total=None, label="", note="")

    def _draw(self, state: BarState) -> None:
        self._progress.tasks[0].total = state.total or None  # `update` cannot take a total away again
        self._progress.update(self._task, completed=state.done, label=state.label, note=state.note)
        self._progress.start()

    def close(self) -> None:
        self._progress.stop()

    def hide(self) -> None:
        self.close()


class _Notebook(ProgressBar):
    """Draws in a notebook. It uses plain HTML, so it needs no widgets."""

    _seconds_between = 0.2

    def __init__(self) -> None:
        self._handle: Any = None

    def _draw(self, state: BarState) -> None:
        amount = f' value="{state.done}" max="{state.total}"' if state.total else ""
        self._display(str(state), f"<progress{amount}></progress> {html.escape(str(state))}")

    def close(self) -> None:
        if self._handle:
            self._display("", "")

    def _display(self, text: str, markup: str) -> None:
        bundle = {"text/plain": text, "text/html": markup}
        if self._handle:
            self._handle.update(bundle, raw=True)
        else:
            self._handle = sys.modules["IPython.display"].display(bundle, raw=True, display_id=True)


@contextmanager
def progress_bar(wanted: bool) -> Iterator[ProgressBar]:
    """Provide a bar that suits the output, if one is `wanted`. It leaves nothing behind, except in a log file."""
    bar = _bar_for_this_output() if wanted and sys.stderr else ProgressBar()
    try:
        yield bar
    finally:
        bar.close()


def follow_progress(
    job: Job,
    refresh: Callable[[Job], Job],
    warn: Callable[[Job, list[Notice]], None],
    *,
    show_bar: bool,
    until: Callable[[Job], bool] = lambda _: False,
) -> Job:
    """Poll a job with `refresh` and show its progress, until it ends or `until` holds. Returns its latest state.

    `warn` gets each warning when a poll first brings it, while the bar is hidden.
    """
    seen: list[Notice] = []
    with progress_bar(show_bar) as bar:
        while job.status in UNFINISHED and not until(job):
            bar.show(state_of(job))
            job = refresh(job)
            if new := [warning for warning in job.warnings if warning not in seen]:
                bar.hide()
                warn(job, new)
            seen = job.warnings
    return job


def print_warnings(warnings: Iterable[Notice]) -> None:
    for warning in warnings:
        print(f"Warning: {for_a_terminal(warning.detail)}", file=sys.stderr, flush=True)


def _bar_for_this_output() -> ProgressBar:
    if "IPython.display" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel"):
        return _Notebook()
    return _Terminal() if sys.stderr.isatty() else _LogLines()
