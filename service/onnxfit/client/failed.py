"""The error for a job that ended without a model."""

from typing import Any

from onnxfit.errors import OnnxfitError
from onnxfit.resources import Job


class JobFailed(OnnxfitError):
    """`code` and `detail` are those of the `job`'s error, or `cancelled`."""

    def __init__(self, job: Job) -> None:
        if job.error:
            super().__init__(job.error.detail, job.error.code)
        else:
            super().__init__(f"Job {job.id} was cancelled.", "cancelled")
        self.job = job

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.job,)
