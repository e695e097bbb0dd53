"""The model and the data that a command was given, checked before any service is called."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxfit.cli.specs import pairs
from onnxfit.client.data_sources import stage_data
from onnxfit.client.files import check_writable
from onnxfit.client.ids import is_id, stored_model_id
from onnxfit.client.model_sources import stage_model
from onnxfit.client.specs import checked_options
from onnxfit.client.staging import Staged
from onnxfit.errors import InvalidInput
from onnxfit.schemas.companions import VOCABULARY

Given = Staged | str  # a file, or an id


@dataclass(frozen=True)
class Inputs:
    """The files, ids and upload options that `onnxfit train` was given."""

    model: Given
    data: Given
    validation: Given | None
    preserved: Given | None
    options: dict[str, Any]
    spec_file: Path | None

    def files(self) -> list[Path | None]:
        """List the local files, with the model's first. None stands for an input that is not a file."""
        paths: list[Path | None] = []
        for given in (self.model, self.data, self.validation, self.preserved):
            if isinstance(given, Staged):
                paths += [staged.path for _, staged in given.parts("file")]
            else:
                paths.append(None)
        return [*paths, self.spec_file]

    def identity(self) -> list[object]:
        """Return the options and each input's hash or id, by which a repeated command is recognised."""
        inputs = [self.model, self.data, self.validation]
        if self.preserved:
            inputs.append(self.preserved)
        return [self.options, *(given.digest() if isinstance(given, Staged) else given for given in inputs)]


def model_given(
    text: str, url: str | None, scratch: Path, tokenizer: Path | None = None, vocabulary: Path | None = None
) -> Given:
    if stored_model_id(text, tokenizer):
        if vocabulary:
            raise InvalidInput("A vocabulary is uploaded with its model, so it cannot go with a model's id.")
        return id_on_service(url, text)
    return stage_model(text, scratch, tokenizer, configs={VOCABULARY: vocabulary})


def data_given(texts: list[str], url: str | None, scratch: Path) -> Given:
    if len(texts) == 1 and is_id(texts[0], "data"):
        return id_on_service(url, texts[0])
    return stage_data(texts, scratch)


def options_given(texts: list[str] | None) -> dict[str, Any]:
    return checked_options(dict(pairs("--upload-option", texts)))


def check_sheet_path(path: Path) -> None:
    """Refuse a path for a contact sheet that cannot be written. Its suffix keeps it from replacing a model or data."""
    if path.suffix.lower() != ".png":
        raise InvalidInput(f"The images are written as PNG, so end the name {str(path)!r} with .png.")
    check_writable(path)


def id_on_service(url: str | None, id: str) -> str:
    if not url:
        raise InvalidInput(f"{id} is an id, so say with --url which service has it.")
    return id
