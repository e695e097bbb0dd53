"""What a backup's folder holds: a manifest, the rows as a SQLite file, and each stored file under its hash."""

import json
from pathlib import Path
from typing import Self

from pydantic import AwareDatetime, BaseModel, ValidationError

from onnxfit.errors import Conflict, InvalidInput
from onnxfit.store.blobs.storage import Content
from onnxfit.store.db.migrate import refuse_newer

FORMAT = 1
MANIFEST = "backup.json"
DATABASE = "database.sqlite"
FILES = "files"


class Contents(BaseModel):
    """How much a backup holds."""

    models: int
    datasets: int
    jobs: int
    files: int
    file_bytes: int

    def __str__(self) -> str:
        counts = {"model": self.models, "dataset": self.datasets, "job": self.jobs, "file": self.files}
        named = (f"{count:,} {noun}{'' if count == 1 else 's'}" for noun, count in counts.items())
        return "{}, {} and {}, with {} of {:,} bytes".format(*named, self.file_bytes)


class Manifest(BaseModel):
    """A backup's `backup.json`: its versions, the hash of its database file, and its contents."""

    format: int
    schema_revision: str
    onnxfit_version: str
    created_at: AwareDatetime
    database: Content
    contents: Contents

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read a backup's manifest. One that is missing, damaged or from a newer release is refused."""
        try:
            fields = json.loads((folder / MANIFEST).read_bytes())
            # The format is checked before the rest, since a newer one may have other fields.
            version = fields.get("format") if isinstance(fields, dict) else None
            if isinstance(version, int) and version > FORMAT:
                raise Conflict(
                    f"The backup has format {version}, from a newer onnxfit; this one knows up to {FORMAT}. "
                    "Upgrade onnxfit to use it.",
                    "newer_format",
                )
            manifest = cls.model_validate(fields)
        except (FileNotFoundError, NotADirectoryError):
            raise InvalidInput(f"{folder} is not a backup: it has no {MANIFEST}.") from None
        except (ValueError, ValidationError):
            raise damaged(folder / MANIFEST, "cannot be read") from None
        refuse_newer("The backup", manifest.schema_revision)
        return manifest


def damaged(file: Path, how: str) -> InvalidInput:
    return InvalidInput(f"The backup is damaged: {file} {how}. Nothing was restored.", "damaged_backup")
