"""Writes a user's file whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from onnxfit.errors import InvalidInput


def check_writable(path: Path) -> None:
    """So that a typo shows before the training, and not after it."""
    with _explaining_failures(path), _draft_for(path):
        pass


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """`path` is untouched unless the block ends well."""
    with _explaining_failures(path), _draft_for(path) as (file, target):
        yield file
        file.flush()
        os.fsync(file.fileno())
        with suppress(FileNotFoundError):
            shutil.copymode(target, file.name)
        file.close()
        Path(file.name).replace(target)


def named_for(path: str | os.PathLike[str], zipped: bool) -> Path:
    """A zip must not pass for an ONNX file."""
    if os.fspath(path).endswith(("/", os.sep)):  # which Path would drop
        raise InvalidInput(f"{os.fspath(path)!r} is a folder. Name a file.", "unwritable_file")
    path = Path(path).expanduser()
    return path.with_name(f"{path.name}.zip") if zipped and path.suffix != ".zip" else path


@contextmanager
def _draft_for(path: Path) -> Iterator[tuple[BinaryIO, Path]]:
    if path.exists() and not path.is_file():
        raise InvalidInput(f"{str(path)!r} is a folder or a device. Name a file.", "unwritable_file")
    target = Path(os.path.realpath(path))  # a link stays a link
    draft = target.with_name(f".onnxfit-{secrets.token_hex(6)}.part")
    try:
        with draft.open("xb") as file:
            yield file, target
    finally:
        with suppress(OSError):
            draft.unlink()


@contextmanager
def _explaining_failures(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = "its folder does not exist" if isinstance(error, FileNotFoundError) else error.strerror
        raise InvalidInput(f"The file {str(path)!r} cannot be written: {cause}.", "unwritable_file") from None
