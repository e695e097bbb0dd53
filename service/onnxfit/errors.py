"""Every failure that a user is told about. The API turns one into a problem document, the worker into a job's error."""

import sys
from collections.abc import Iterable, Mapping


class OnnxfitError(Exception):
    """The base class of all errors that a user is told about.

    `code` is stable, for programs. `detail` names the thing at fault and what to do about it. `status` is the HTTP
    status that the API answers with.
    """

    status = 500
    code = "internal_error"

    def __init__(self, detail: str, code: str | None = None) -> None:
        super().__init__(detail)
        self.detail = detail
        if code:
            self.code = code


class InvalidInput(OnnxfitError):
    """Something that the user gave was refused."""

    status = 422
    code = "invalid_input"


class InvalidModel(InvalidInput):
    """The model cannot be read, or cannot be used as asked."""

    code = "invalid_model"


class InvalidDataset(InvalidInput):
    """The data cannot be read, or cannot be used as asked."""

    code = "invalid_dataset"


class InvalidSpec(InvalidInput):
    """The spec is malformed, or does not fit its model and data."""

    code = "invalid_spec"


class Unauthorized(OnnxfitError):
    """The request lacks a valid key."""

    status = 401
    code = "unauthorized"


class Forbidden(OnnxfitError):
    """The request is not allowed from where it comes."""

    status = 403
    code = "forbidden"


class NotFound(OnnxfitError):
    """What was asked for does not exist in the caller's project."""

    status = 404
    code = "not_found"


class Conflict(OnnxfitError):
    """The request does not fit the present state of a job, a model or a dataset."""

    status = 409
    code = "conflict"


class TooLarge(OnnxfitError):
    """Something exceeds a size limit."""

    status = 413
    code = "too_large"


class QueueFull(OnnxfitError):
    """The project has as many unfinished jobs as it may."""

    status = 429
    code = "queue_full"


class Unavailable(OnnxfitError):
    """The service, or something that it depends on, cannot be used at present."""

    status = 503
    code = "unavailable"


class StorageUnreachable(Unavailable):
    """The storage cannot be reached, which says nothing of the files in it."""


class ClusterUnavailable(Unavailable):
    """The Ray cluster cannot take a job at present, which is no fault of the job."""


class CannotStart(Unavailable):
    """No child process could be started, which is no fault of the task."""


class StorageFull(Unavailable):
    """The storage has no room left."""

    status = 507
    code = "storage_full"
    advice = "The storage is full. Delete models, datasets or jobs, or add space."


class TrainingFailed(OnnxfitError):
    """A job cannot go on, and another attempt would end the same way."""

    code = "training_failed"


class TaskDied(OnnxfitError):
    """A child process crashed, or was killed for exceeding a limit. The input is usually to blame."""

    status = 422
    code = "crashed"


class ReplicaLost(TaskDied):
    """One of a job's replicas has died, or cannot be reached."""

    code = "replica_lost"


def missing_extra(subject: str, extra: str) -> InvalidInput:
    """Make the error for a feature whose optional dependencies are not installed.

    The advice names a folder. onnxfit is not on PyPI, so to install it by name could fetch a stranger's package.
    """
    return InvalidInput(
        f"{subject} needs onnxfit's `{extra}` extra. In the clone that the service was installed from, run: "
        f"pip install '.[{extra}]'",
        "missing_package",
    )


def refuse_windows() -> None:
    """Raise on Windows. Call it before importing any part of the service, which needs modules that Windows lacks."""
    if sys.platform == "win32":
        raise Unavailable("The service does not run on Windows. Use WSL, or give the URL of one.", "no_service")


def listed(names: Iterable[object], most: int = 10) -> str:
    """Quote names for a message, cutting a long list short."""
    quoted = [repr(name) for name in names]
    if not quoted:
        return "none"
    rest = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest


def explain_unusable_gpus(gpus: Mapping[str, str]) -> list[str]:
    """Return a sentence for each reason why torch cannot use some of these GPUs."""
    by_reason: dict[str, list[str]] = {}
    for name, reason in gpus.items():
        by_reason.setdefault(reason, []).append(name)
    return [f"The device {listed(names)} cannot be used: {reason}." for reason, names in by_reason.items()]


def first_line(error: BaseException, most: int = 400) -> str:
    """Return the first line of a library's error, which may run to pages."""
    lines = str(error).strip().splitlines()
    return lines[0][:most] if lines else type(error).__name__
