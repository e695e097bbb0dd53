"""Reads uploaded models and datasets in child processes, and gets them ready to be stored."""

import hashlib
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import sqlalchemy as sa

from onnxfit.api.context import Context, scratch_in
from onnxfit.api.http.bodies import FormField, Upload, UploadedPart
from onnxfit.api.http.parameters import MAX_NAME_LENGTH
from onnxfit.api.http.together import both
from onnxfit.api.uploading.creation import Stored
from onnxfit.errors import InvalidInput, TooLarge
from onnxfit.schemas.companions import COMPANIONS, TOKENIZER
from onnxfit.schemas.job_protocol import DatasetFile, ModelFile
from onnxfit.schemas.resources import Dataset, Model
from onnxfit.schemas.tasks import InspectModel, InspectTokenizer, ReadDataset
from onnxfit.spec.tables import TableOptions
from onnxfit.store.blobs.storage import Content
from onnxfit.store.catalog import datasets, models

MOST_DATA_FILES = 500  # each is open while they are joined
EXTERNAL_DATA = FormField(
    "external_data", "The model's data files, each under the name that the model uses.", repeats=True
)
COMPANION_PARTS = [FormField(part, f"The model's `{file.path}`, {file.purpose}.") for part, file in COMPANIONS.items()]


@dataclass(frozen=True)
class NewModel:
    """An uploaded model that has been checked, and is not stored yet."""

    id: str
    name: str
    file: ModelFile
    companions: dict[str, Path]  # by the name of their part

    @property
    def paths(self) -> list[Path]:
        return [self.file.path, *self.companions.values()]

    def insert(self, tx: sa.Connection, stored: Stored) -> Model:
        companions = {name: stored[path].sha256 for name, path in self.companions.items()}
        return models.add(tx, self.id, self.name, self.file, stored[self.file.path], companions)


@dataclass(frozen=True)
class NewDataset:
    """An uploaded dataset that has been converted, and is not stored yet."""

    id: str
    name: str
    file: DatasetFile
    uploaded: Content

    @property
    def paths(self) -> list[Path]:
        return [self.file.path]

    def insert(self, tx: sa.Connection, stored: Stored) -> Dataset:
        converted = stored[self.file.path]
        return datasets.add(tx, self.id, self.name, self.file.description, uploaded=self.uploaded, converted=converted)


async def inspect_model(
    service: Context, folder: Path, id: str, name: str, part: UploadedPart, upload: Upload
) -> NewModel:
    """Check and describe the ONNX file `part`. The files that go with it are taken from `upload`."""
    external_data: dict[str, Path] = {}
    for data in upload.all(EXTERNAL_DATA):
        if data.filename in external_data:
            raise InvalidInput(f"Two external_data parts have the file name {data.filename!r}. Send each file once.")
        external_data[data.filename] = data.path
    most_bytes = int(service.settings.max_unpacked_size)
    companions = {field.name: given.path for field in COMPANION_PARTS if (given := upload.optional(field))}
    task = InspectModel(part.path, external_data, scratch_in(folder), most_bytes, companions)
    inspect = partial(service.run_task, task)
    if TOKENIZER in companions:
        _, file = await both(partial(service.run_task, InspectTokenizer(companions[TOKENIZER])), inspect)
    else:
        file = await inspect()
    if TOKENIZER in file.companions:
        await service.run_task(InspectTokenizer(file.companions[TOKENIZER]))
    return NewModel(id, name, file, companions | file.companions)


async def read_dataset(
    service: Context, folder: Path, id: str, parts: list[UploadedPart], options: TableOptions, name: str | None = None
) -> NewDataset:
    """Convert all of `parts` into one dataset. Without a `name`, it is named after the first file."""
    if len(parts) > MOST_DATA_FILES:
        raise TooLarge(f"The dataset has {len(parts):,} files, and the limit is {MOST_DATA_FILES}. Join some of them.")
    first, *others = parts
    task = ReadDataset(
        file=first.path,
        filename=name if name and not others else first.filename,
        scratch=scratch_in(folder),
        options=options,
        most_bytes=int(service.settings.max_unpacked_size),
        more=[(part.path, part.filename) for part in others],
    )
    file = await service.run_task(task)
    if not others:
        return NewDataset(id, name or first.filename, file, first.content)
    rest = f" and {len(others)} more"
    digest = hashlib.sha256("".join(part.content.sha256 for part in parts).encode())
    content = Content(digest.hexdigest(), sum(part.content.size_bytes for part in parts))
    return NewDataset(id, name or first.filename[: MAX_NAME_LENGTH - len(rest)] + rest, file, content)
