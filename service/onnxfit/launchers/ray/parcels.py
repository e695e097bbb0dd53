"""The files that an assignment or a message names. Each gets another path on the machine that it travels to."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from onnxfit.launchers.relay import Message
from onnxfit.processes.inside import Returned
from onnxfit.schemas.job_protocol import Assignment, Report, Retrained


def files_of(assignment: Assignment) -> list[Path]:
    """Each once, since equal paths tell the planner of equal content."""
    return sorted({*assignment.files.values(), *filter(None, [assignment.checkpoint])})


def with_files(assignment: Assignment, moved: Mapping[Path, Path]) -> Assignment:
    files = {id: moved[path] for id, path in assignment.files.items()}
    return replace(assignment, files=files, checkpoint=assignment.checkpoint and moved[assignment.checkpoint])


def file_of(message: object) -> Path | None:
    match message:
        case Report():
            return message.checkpoint
        case Returned(Retrained(model)):
            return model.path
    return None


def with_file(message: Message, path: Path) -> Message:
    if isinstance(message, Report):
        return replace(message, checkpoint=path)
    assert isinstance(message, Returned)
    assert message.value
    return Returned(replace(message.value, model=replace(message.value.model, path=path)))
