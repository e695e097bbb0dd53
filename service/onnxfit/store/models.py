"""Stored models."""

import sqlalchemy as sa

from onnxfit.messages import ModelFile
from onnxfit.store import files, inputs
from onnxfit.store.database import Now
from onnxfit.store.resources import Model, Page
from onnxfit.store.rows import page_of, row_of
from onnxfit.store.storage import Content
from onnxfit.store.tables import models


def add(
    tx: sa.Connection,
    id: str,
    name: str,
    file: ModelFile,
    content: Content,
    parent_id: str | None = None,
    tokenizer_sha256: str | None = None,
) -> Model:
    tx.execute(
        sa.insert(models).values(
            id=id,
            created_at=Now(),
            name=name,
            sha256=content.sha256,
            size_bytes=content.size_bytes,
            description=file.description.model_dump() | {"tokenizer_sha256": tokenizer_sha256},
            zipped=file.zipped,
            parent_id=parent_id,
        )
    )
    files.attach(tx, id, files.FILE, content)
    if tokenizer_sha256:
        files.refer(tx, id, files.TOKENIZER, tokenizer_sha256)
    return get(tx, id)


def get(tx: sa.Connection, id: str) -> Model:
    return _model(row_of(tx, models, id))


def page(tx: sa.Connection, cursor: str | None, limit: int) -> Page[Model]:
    return page_of(tx, sa.select(models), _model, cursor, limit)


def delete(tx: sa.Connection, id: str) -> None:
    inputs.delete_unless_needed(tx, models, id)


def _model(row: sa.RowMapping) -> Model:
    return Model.model_validate({**row, **row["description"]})
