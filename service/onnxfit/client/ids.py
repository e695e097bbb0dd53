"""Tells what is stored on the service from what is still to be uploaded, and finds its route."""

import re
from pathlib import Path
from typing import Any

from onnxfit.client.staging import FileSource
from onnxfit.errors import InvalidInput
from onnxfit.schemas.resources import Dataset, Job, Model

_COLLECTIONS = {"model": "/v1/models", "data": "/v1/datasets", "job": "/v1/jobs"}


def kind_of(id: str) -> str:
    """Return an id's prefix: `job`, `model` or `data`."""
    if (kind := id.partition("_")[0]) not in _COLLECTIONS:
        raise InvalidInput(f"{id[:100]!r} is no id. Ids start with job_, model_ or data_.")
    return kind


def is_id(text: object, kind: str) -> bool:
    """Whether `text` is an id of this `kind`, in a place that also takes paths. An existing file takes precedence."""
    return isinstance(text, str) and bool(re.fullmatch(rf"{kind}_[0-9a-z]{{16,}}", text)) and not Path(text).exists()


def id_of(item: Job | Model | Dataset | str) -> str:
    if isinstance(item, Job | Model | Dataset):
        return item.id
    if not isinstance(item, str):
        raise InvalidInput(
            f"This needs something that is stored on the service, or its id; not a {type(item).__name__}."
        )
    return item


def path_of(item: Job | Model | Dataset | str, kind: str) -> str:
    """Return the URL path of a stored item, which must be of this `kind`."""
    id = id_of(item)
    if not re.fullmatch(rf"{kind}_\w+", id, re.ASCII):
        raise InvalidInput(f"{id[:100]!r} is no {kind} id, which is like {kind}_4a9e1f6c27d0b853.")
    return f"{_COLLECTIONS[kind]}/{id}"


def stored_id(item: Any, kind: str) -> str | None:
    """Return the id of a model or a dataset that is stored on the service, or None for content to upload."""
    if isinstance(item, Model | Dataset):
        return item.id
    return item if is_id(item, kind) else None


def stored_model_id(model: object, tokenizer: FileSource | None) -> str | None:
    if (id := stored_id(model, "model")) and tokenizer is not None:
        raise InvalidInput("A tokenizer is uploaded with its model, so it cannot be added to a stored one.")
    return id
