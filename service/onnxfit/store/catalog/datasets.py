"""Stored datasets."""

import sqlalchemy as sa

from onnxfit.schemas.descriptions import DatasetDescription
from onnxfit.schemas.resources import Dataset, Page
from onnxfit.store.blobs import references
from onnxfit.store.blobs.storage import Content
from onnxfit.store.catalog import inputs
from onnxfit.store.db.database import Now, owning_project
from onnxfit.store.db.queries import page_of, row_of
from onnxfit.store.db.tables import datasets

_INSERT = sa.insert(datasets).values(created_at=Now())


def add(
    tx: sa.Connection, id: str, name: str, description: DatasetDescription, *, uploaded: Content, converted: Content
) -> Dataset:
    """Record a dataset whose converted file is being added to the storage.

    Users know it by the hash and size of what they uploaded, but only its converted columns are kept.
    """
    row = {
        "id": id,
        "project": owning_project(tx),
        "name": name,
        "sha256": uploaded.sha256,
        "size_bytes": uploaded.size_bytes,
        "description": description,
    }
    tx.execute(_INSERT, row)
    references.attach(tx, id, references.FILE, converted)
    return get(tx, id)


def get(tx: sa.Connection, id: str) -> Dataset:
    return _dataset(row_of(tx, datasets, id))


def page(tx: sa.Connection, cursor: str | None, limit: int) -> Page[Dataset]:
    return page_of(tx, sa.select(datasets), _dataset, cursor, limit)


def delete(tx: sa.Connection, id: str) -> None:
    """Delete a dataset, unless an unfinished job needs it."""
    inputs.delete_unless_needed(tx, datasets, id)


def _dataset(row: sa.RowMapping) -> Dataset:
    return Dataset.model_validate({**row, **row["description"]})
