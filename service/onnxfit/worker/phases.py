"""Decides when the phases of an attempt are worth a write to the store.

The job's process names each phase as it begins, however short it turns out to be. The waiting is done here, since that
process may be inside one long call.
"""

import math
import time
from dataclasses import replace

from onnxfit.schemas.descriptions import Activity, Phase
from onnxfit.schemas.job_protocol import Report

SHORT_SECONDS = 0.25  # a phase that ends sooner causes no write, and gets no line in the job's log
_TOOK = "{phase} took {seconds:,.1f} s."
_ENDED_IN = "the attempt ended after {seconds:,.1f} s of {phase}."


class PhaseTracker:
    """Follows what an attempt is doing, and holds that back until it has lasted or a write is made anyway."""

    def __init__(self) -> None:
        self._activity = self._stored = Activity()
        self._began_at = time.monotonic()
        self._lines: list[str] = []  # for the job's log, and not stored yet
        self._lines_due_at = math.inf

    def begin(self, phase: Phase) -> None:
        """Begin one of the supervisor's own phases."""
        self.hear(Report(activity=Activity(phase=phase)))

    def hear(self, report: Report) -> None:
        """Take in the activity that a report gives, if any."""
        if not report.activity:
            return
        if report.activity.phase != self._activity.phase:
            self._end_phase(_TOOK, report.last_phase_seconds)
        self._activity = report.activity

    def cut_short(self) -> None:
        """End the phase under way, as the attempt has stopped or failed in it."""
        self._end_phase(_ENDED_IN)
        self._activity = Activity()

    def finish(self) -> list[str]:
        """End the last phase, and return the lines that are left to store."""
        self._end_phase(_TOOK)
        self._activity = Activity()
        return self.take_lines()

    def is_due(self) -> bool:
        """Whether there is news that deserves a write of its own."""
        now = time.monotonic()
        has_lasted = now - self._began_at >= SHORT_SECONDS
        return (has_lasted and self._activity != self._stored) or now >= self._lines_due_at

    def added_to(self, report: Report) -> Report:
        """Return the report with all that has been held back. The caller stores it."""
        self._stored = self._activity
        return replace(report, activity=self._activity, log_lines=self.take_lines())

    def take_lines(self) -> list[str]:
        """Return the log's lines for the long phases that have ended since the last call."""
        lines, self._lines, self._lines_due_at = self._lines, [], math.inf
        return lines

    def _end_phase(self, line: str, seconds: float | None = None) -> None:
        now = time.monotonic()
        if seconds is None:
            seconds = now - self._began_at
        self._began_at = now
        if self._activity.phase and seconds >= SHORT_SECONDS:
            self._lines.append(line.format(phase=self._activity.phase, seconds=seconds).capitalize())
            # Not at once: the phases that follow may be over in a moment, and are not worth showing.
            self._lines_due_at = min(self._lines_due_at, now + SHORT_SECONDS)
