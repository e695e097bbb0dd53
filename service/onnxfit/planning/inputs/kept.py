"""Work on a job's data that is done once, at its submission, and kept until the job ends."""

import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path

from onnxfit.schemas.job_protocol import PREPARED


def kept_file(key: object, files: Mapping[str, Path], scratch: Path, write: Callable[[Path], None]) -> Path:
    """Return the job's file for `key`, and write it first if the job does not have it yet.

    `key` is JSON, and holds all that the content depends on within one job. Change it when the file's format changes.
    """
    name = PREPARED + hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]
    if name in files:
        return files[name]
    path = scratch / name
    if not path.exists():
        unfinished = scratch / f"unfinished-{name}"
        write(unfinished)
        unfinished.rename(path)
    return path


def files_to_keep(scratch: Path) -> dict[str, Path]:
    """What `kept_file` has written in this folder, by the keys that it will look for among the job's files."""
    return {path.name: path for path in scratch.glob(f"{PREPARED}*")}
