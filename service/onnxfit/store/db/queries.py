"""Queries that the tables of resources share: ids, look-up and paging.

A page is the first few rows in an index's order, and its query is written so that the database walks that index.
"""

import operator
import secrets
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import sqlalchemy as sa

from onnxfit.errors import NotFound
from onnxfit.schemas.resources import Item, Page
from onnxfit.store.db.database import viewing_project


def walk(
    dialect: str,
    query: sa.Select[Any],
    equal: Mapping[sa.ColumnElement[Any], Any],
    along: sa.ColumnElement[Any],
    limit: int | sa.ColumnElement[int],
    past: Any = None,
    backwards: bool = False,
) -> sa.Select[Any]:
    """The first rows with the values of `equal`, in the order of `along`, from beyond `past` if that is given.

    An index must begin with the columns of `equal`, in their order, and go on with `along`, which `query` must select.
    Only a whole number can be gone along backwards.
    """

    def order(*columns: sa.ColumnElement[Any]) -> list[sa.ColumnElement[Any]]:
        return [column.desc() if backwards else column for column in columns]

    query = query.correlate_except(along.table)
    if dialect != "postgresql" or not equal:
        query = query.where(*(column == value for column, value in equal.items()))
        if past is not None:
            query = query.where(along < past if backwards else along > past)
        return query.order_by(*order(along)).limit(limit)
    if past is None:
        key, start = sa.tuple_(*equal), sa.tuple_(*equal.values())
        bound = key <= start if backwards else key >= start
    elif backwards:  # the planner guesses by the first column alone, and for `<` would leave out that value's own rows
        bound = sa.tuple_(*equal, along) <= sa.tuple_(*equal.values(), past - 1)
    else:
        bound = sa.tuple_(*equal, along) > sa.tuple_(*equal.values(), past)
    keys = [column.label(f"key_{column.name}") for column in equal]
    found = query.add_columns(*keys).where(bound).order_by(*order(*equal, along)).limit(limit).subquery()
    belongs = (found.c[key.name] == value for key, value in zip(keys, equal.values(), strict=True))
    wanted = sa.select(*(found.c[name] for name in query.selected_columns.keys()))  # noqa: SIM118
    return wanted.where(*belongs).order_by(*order(found.c[along.name])).correlate_except(found)


def inline(value: str | int) -> sa.ColumnElement[Any]:
    """A value that the planner sees even in a prepared statement. Use it only for one of a few."""
    typed = sa.literal(value)
    return sa.literal_column(str(typed.compile(compile_kwargs={"literal_binds": True})), typed.type)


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
