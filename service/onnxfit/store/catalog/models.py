"""Stored models."""

from collections.abc import Mapping

import sqlalchemy as sa
from pydantic import ValidationError

from onnxfit.schemas.companions import TOKENIZER
from onnxfit.schemas.job_protocol import ModelFile, Survey
from onnxfit.schemas.resources import Model, Page
from onnxfit.store.blobs import references
from onnxfit.store.blobs.storage import Content
from onnxfit.store.catalog import inputs, lineage
from onnxfit.store.db.database import Now, owning_project
from onnxfit.store.db.queries import page_of, row_of
from onnxfit.store.db.tables import models

_INSERT = sa.insert(models).values(created_at=Now())


def add(
    tx: sa.Connection,
    id: str,
    name: str,
    file: ModelFile,
    content: Content,
    companions: Mapping[str, str] | None = None,
    parent_id: str | None = None,
    job_id: str | None = None,
) -> Model:
    """Record a model whose file is being added to the storage. A retrained one names its parent and its job.

    `companions` has the hash of each file that comes with it, such as its tokenizer.
    """
    companions = companions or {}
    description = file.description.model_dump()
    description |= {"tokenizer_sha256": companions.get(TOKENIZER), "companions": dict(companions)}
    if file.survey:
        description["survey"] = file.survey.model_dump()
    row = {
        "id": id,
        "project": owning_project(tx),
        "name": name,
        "sha256": content.sha256,
        "size_bytes": content.size_bytes,
        "description": description,
        "zipped": file.zipped,
        "parent_id": parent_id,
        "job_id": job_id,
    }
    tx.execute(_INSERT, row)
    references.attach(tx, id, references.FILE, content)
    for companion, sha256 in companions.items():
        references.refer(tx, id, companion, sha256)
    return get(tx, id)


def get(tx: sa.Connection, id: str) -> Model:
    return _model(row_of(tx, models, id))


def with_survey(tx: sa.Connection, id: str) -> tuple[Model, Survey | None]:
    """Get a model and its survey. A small one has none, and another release may have stored none, or another form."""
    row = row_of(tx, models, id)
    try:
        return _model(row), Survey.model_validate(row["description"].get("survey"))
    except ValidationError:
        return _model(row), None


def page(tx: sa.Connection, cursor: str | None, limit: int, parent_id: str | None = None) -> Page[Model]:
    query = sa.select(models)
    if parent_id:
        query = query.where(models.c.parent_id == parent_id)
    return page_of(tx, query, _model, cursor, limit)


def delete(tx: sa.Connection, id: str) -> None:
    """Delete a model, unless an unfinished job needs it. It stays in the lineage of its descendants."""
    row = row_of(tx, models, id)
    inputs.delete_unless_needed(tx, models, id)
    lineage.note_deletion(tx, row)


def _model(row: sa.RowMapping) -> Model:
    return Model.model_validate({**row, **row["description"]})
