"""Tracks which model was retrained from which.

A deleted model leaves a tombstone in `deleted_models` for as long as a descendant exists, so that no lineage is cut.
"""

from typing import Any

import sqlalchemy as sa

from onnxfit.schemas.resources import Lineage, Relative
from onnxfit.store.db.database import lock, owning_project
from onnxfit.store.db.queries import row_of
from onnxfit.store.db.tables import deleted_models, models

MOST_RELATIVES = 100  # in each direction
_KEPT = ("id", "project", "name", "created_at", "parent_id", "job_id")


def of(tx: sa.Connection, id: str) -> Lineage:
    """A model's nearest ancestors and descendants."""
    model = row_of(tx, models, id)
    ancestors: list[Relative] = []
    parent_id = model["parent_id"]
    while parent_id and len(ancestors) < MOST_RELATIVES:
        ancestors.append(_relative(tx, parent_id))
        parent_id = ancestors[-1].parent_id

    descendants = _children(tx, model["project"], id)
    for descendant in descendants:  # the list grows, as the children of a deleted model are added
        if descendant.deleted and len(descendants) <= MOST_RELATIVES:
            descendants += _children(tx, model["project"], descendant.id)
    return Lineage(
        ancestors=ancestors,
        descendants=descendants[:MOST_RELATIVES],
        has_more_descendants=len(descendants) > MOST_RELATIVES,
    )


def note_deletion(tx: sa.Connection, model: sa.RowMapping) -> None:
    """Leave a tombstone for a deleted model that has children. If it has none, drop the tombstones kept only for it."""
    lock(tx, f"lineage of {owning_project(tx)}")  # or two deletions could each count on the other's model
    project = model["project"]
    if _children(tx, project, model["id"], limit=1):
        tx.execute(sa.insert(deleted_models).values({column: model[column] for column in _KEPT}))
        return
    parent_id = model["parent_id"]
    while parent_id and not _children(tx, project, parent_id, limit=1):
        forget = sa.delete(deleted_models).filter_by(id=parent_id)
        parent_id = tx.scalar(forget.returning(deleted_models.c.parent_id))


def _relative(tx: sa.Connection, id: str) -> Relative:
    for table in (models, deleted_models):
        if row := tx.execute(_select(table).filter_by(id=id)).mappings().first():
            return Relative.model_validate(row)
    return Relative(id=id, deleted=True)  # an earlier release deleted it, and left no tombstone


def _children(tx: sa.Connection, project: str, parent_id: str, limit: int = MOST_RELATIVES + 1) -> list[Relative]:
    """A model's children, newest first: those that exist, and then those that were deleted."""
    children = []
    for table in (models, deleted_models):
        query = _select(table).filter_by(project=project, parent_id=parent_id).order_by(table.c.seq.desc())
        children += [Relative.model_validate(row) for row in tx.execute(query.limit(limit)).mappings()]
    return children


def _select(table: sa.Table) -> sa.Select[Any]:
    return sa.select(*table.c[_KEPT], sa.literal(table is deleted_models).label("deleted"))
