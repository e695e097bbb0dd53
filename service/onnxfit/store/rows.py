"""What the tables of resources have in common: ids, look-up and paging."""

import operator
import secrets
from collections.abc import Callable
from functools import cache
from typing import Any

import sqlalchemy as sa

from onnxfit.errors import NotFound
from onnxfit.resources import Item, Page
from onnxfit.store.database import viewing_project
from onnxfit.store.index_walks import walk


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(8)}"


def row_of(tx: sa.Connection, table: sa.Table, id: str) -> sa.RowMapping:
    """Another project's resource is refused just as one that does not exist."""
    project = viewing_project(tx)
    row = tx.execute(_look_up(table, bool(project)), {"id": id, "project": project}).mappings().first()
    if row is None:
        raise not_found(table, id)
    return row


def not_found(table: sa.Table, id: str) -> NotFound:
    noun = table.name.removesuffix("s")
    return NotFound(f"There is no {noun} {id[:100]!r}. GET /v1/{table.name} lists those that exist.")


@cache
def _look_up(table: sa.Table, in_project: bool) -> sa.Select[Any]:
    """Every poll runs this, and building a statement takes longer than running it."""
    query = sa.select(table).where(table.c.id == sa.bindparam("id"))
    return query.where(table.c.project == sa.bindparam("project")) if in_project else query


def page_of(
    tx: sa.Connection, query: sa.Select[Any], convert: Callable[[sa.RowMapping], Item], cursor: str | None, limit: int
) -> Page[Item]:
    """If `query` picks rows by one column's value, an index must have that column between `project` and `seq`."""
    columns = query.selected_columns
    equal: dict[sa.ColumnElement[Any], Any] = {}
    if "project" in columns and (project := viewing_project(tx)):
        equal[columns.project] = project
    match query.whereclause:
        case sa.BinaryExpression(operator=operator.eq, left=column, right=value):
            query, equal[column] = sa.select(*columns), value
    past = sa.literal(int(cursor), sa.BigInteger) if cursor else None
    query = walk(tx.dialect.name, query, equal, columns.seq, limit + 1, past, backwards=True)
    rows = tx.execute(query).mappings().all()
    next_cursor = str(rows[limit - 1]["seq"]) if len(rows) > limit else None
    return Page(items=[convert(row) for row in rows[:limit]], next_cursor=next_cursor)
