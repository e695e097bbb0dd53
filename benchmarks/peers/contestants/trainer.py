"""onnxfit's real trainer in this process, timed by its own reports, which follow the device's results."""

import time
from functools import partial

import torch

from benchmarks._harness import Run, run_job
from benchmarks.peers.rounds import Round, with_checkpoints
from onnxfit.settings import Settings


class _Timer(Run):
    """Stops the job when it has been timed for long enough."""

    def __init__(self, case, started):
        super().__init__(started)
        self.case = case
        self.marks = []  # the time and the step of each report after the warm-up
        self.warnings = []
        self.stopped = self.saved = None

    def send(self, report):
        now = time.perf_counter()
        super().send(report)
        self.warnings += [each.detail for each in report.warnings if each.code in ("not_compiled", "not_batched")]
        if self.stopped:
            self.saved = now if report.checkpoint else self.saved
        elif report.progress and report.progress.step >= self.case.recipe.steps_per_epoch:
            self.marks.append((now, report.progress.step))

    def stop_requested(self):
        if not self.stopped and len(self.marks) > 1:
            timed = self.marks[-1][0] - self.marks[0][0]
            self.stopped = time.perf_counter() if self.case.is_enough(len(self.epoch_losses), timed) else None
        return bool(self.stopped)


def rounds(case, compile):
    interval = Settings.model_fields["checkpoint_seconds"].default
    while True:
        job = run_job(
            case.model,
            case.dataset,
            case.folder,
            case.threads,
            case.device,
            partial(_Timer, case),
            **case.spec(compile),
        )
        (began, first), (ended, last) = job.marks[0], job.marks[-1]
        yield Round(
            with_checkpoints((ended - began) / (last - first), job.saved - job.stopped, interval),
            began - job.started,
            job.epoch_losses[: case.recipe.epochs],
            device_bytes=torch.cuda.max_memory_reserved() if case.device == "cuda" else None,
            note=" ".join(job.warnings) or ("it ran eagerly" if compile == "on" and not job.compiled else None),
        )
