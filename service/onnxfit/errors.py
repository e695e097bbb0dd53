"""Every failure that a user is told about. The API turns one into a problem document, the worker into a job's error."""

import sys
from collections.abc import Iterable, Mapping


class OnnxfitError(Exception):
    """`code` is stable, for programs. `detail` names the thing at fault and what to do about it."""

    status = 500
    code = "internal_error"

    def __init__(self, detail: str, code: str | None = None) -> None:
        super().__init__(detail)
        self.detail = detail
        if code:
            self.code = code


class InvalidInput(OnnxfitError):
    status = 422
    code = "invalid_input"


class InvalidModel(InvalidInput):
    code = "invalid_model"


class InvalidDataset(InvalidInput):
    code = "invalid_dataset"


class InvalidSpec(InvalidInput):
    code = "invalid_spec"


class Unauthorized(OnnxfitError):
    status = 401
    code = "unauthorized"


class Forbidden(OnnxfitError):
    status = 403
    code = "forbidden"


class NotFound(OnnxfitError):
    status = 404
    code = "not_found"


class Conflict(OnnxfitError):
    status = 409
    code = "conflict"


class TooLarge(OnnxfitError):
    status = 413
    code = "too_large"


class QueueFull(OnnxfitError):
    status = 429
    code = "queue_full"


class Unavailable(OnnxfitError):
    status = 503
    code = "unavailable"


class StorageAway(Unavailable):
    """The storage cannot be reached, which says nothing of the files in it."""


class ClusterAway(Unavailable):
    """The Ray cluster cannot take a job at present, which is no fault of the job."""


class CannotStart(Unavailable):
    """No child process could be started, which is no fault of the task."""


class StorageFull(Unavailable):
    status = 507
    code = "storage_full"
    advice = "The storage is full. Delete models, datasets or jobs, or add space."


class TrainingFailed(OnnxfitError):
    """A job cannot go on, and another attempt would end the same way."""

    code = "training_failed"


class TaskDied(OnnxfitError):
    """A child process crashed, or was ended for passing a limit. As a rule the input is to blame."""

    status = 422
    code = "crashed"


class ReplicaLost(TaskDied):
    code = "replica_lost"


def missing_extra(subject: str, extra: str) -> InvalidInput:
    """The advice names a folder. onnxfit is not on PyPI, so to install it by name could fetch a stranger's package."""
    return InvalidInput(
        f"{subject} needs onnxfit's `{extra}` extra. In the clone that the service was installed from, run: "
        f"pip install '.[{extra}]'",
        "missing_package",
    )


def refuse_windows() -> None:
    """Call it before importing any part of the service, which needs modules that Windows lacks."""
    if sys.platform == "win32":
        raise Unavailable("The service does not run on Windows. Use WSL, or give the URL of one.", "no_service")


def listed(names: Iterable[object], most: int = 10) -> str:
    """Quote names for a message, cutting a long list short."""
    quoted = [repr(name) for name in names]
    rest = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest if quoted else "none"


def about_unusable(gpus: Mapping[str, str]) -> list[str]:
    """A sentence for each reason why torch cannot use some of these GPUs."""
    by_reason: dict[str, list[str]] = {}
    for name, reason in gpus.items():
        by_reason.setdefault(reason, []).append(name)
    return [f"The device {listed(names)} cannot be used: {reason}." for reason, names in by_reason.items()]


def first_line(error: BaseException, most: int = 400) -> str:
    """The gist of a library's error, which may run to pages."""
    lines = str(error).strip().splitlines()
    return lines[0][:most] if lines else type(error).__name__
