"""The model and the data that a command was given, checked before any service is started or called."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxfit.cli.specs import pairs
from onnxfit.client import Client
from onnxfit.client.data_sources import stage_data
from onnxfit.client.ids import is_id, stored_model_id
from onnxfit.client.model_sources import stage_model
from onnxfit.client.specs import checked_options
from onnxfit.client.staging import Staged
from onnxfit.errors import InvalidInput

Given = Staged | str  # a file, or an id


@dataclass(frozen=True)
class Inputs:
    model: Given
    data: Given
    validation: Given | None
    preserved: Given | None
    options: dict[str, Any]
    spec_file: Path | None

    def files(self) -> list[Path | None]:
        """The model's, and then all others."""
        paths: list[Path | None] = []
        for given in (self.model, self.data, self.validation, self.preserved):
            paths += [each.path for _, each in given.parts("file")] if isinstance(given, Staged) else [None]
        return [*paths, self.spec_file]

    def identity(self) -> list[object]:
        given = (self.model, self.data, self.validation, *filter(None, [self.preserved]))
        return [self.options, *(each.digest() if isinstance(each, Staged) else each for each in given)]


def model_given(text: str, url: str | None, scratch: Path, tokenizer: Path | None = None) -> Given:
    return _on(url, text) if stored_model_id(text, tokenizer) else stage_model(text, scratch, tokenizer)


def data_given(texts: list[str], url: str | None, scratch: Path) -> Given:
    if len(texts) == 1 and is_id(texts[0], "data"):
        return _on(url, texts[0])
    return stage_data(texts, scratch)


def options_given(texts: list[str] | None) -> dict[str, Any]:
    return checked_options(dict(pairs("--upload-option", texts)))


def client_for(url: str | None, progress: bool) -> Client:
    return Client(url, progress=progress) if url else Client.local(progress=progress)


def _on(url: str | None, id: str) -> str:
    if not url:
        raise InvalidInput(f"{id} is an id, so say with --url which service has it.")
    return id
