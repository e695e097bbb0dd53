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


def new_id(prefix: str) -> str:
    """A random id, as in `job_0123456789abcdef`."""
    return f"{prefix}_{secrets.token_hex(8)}"


def row_of(tx: sa.Connection, table: sa.Table, id: str) -> sa.RowMapping:
    """Look up a resource's row, or raise `NotFound`.

    Another project's resource is treated as one that does not exist.
    """
    project = viewing_project(tx)
    row = tx.execute(_look_up(table, bool(project)), {"id": id, "project": project}).mappings().first()
    if row is None:
        raise not_found(table, id)
    return row


def not_found(table: sa.Table, id: str) -> NotFound:
    noun = table.name.removesuffix("s")
    return NotFound(f"There is no {noun} {id[:100]!r}. GET /v1/{table.name} lists those that exist.")


def page_of(
    tx: sa.Connection, query: sa.Select[Any], convert: Callable[[sa.RowMapping], Item], cursor: str | None, limit: int
) -> Page[Item]:
    """Run `query` for one page of the project's rows, newest first, and `convert` each row.

    If `query` picks rows by one column's value, an index must have that column between `project` and `seq`.
    """
    columns = query.selected_columns
    equal: dict[sa.ColumnElement[Any], Any] = {}
    if "project" in columns and (project := viewing_project(tx)):
        equal[columns.project] = project
    match query.whereclause:
        case sa.BinaryExpression(operator=operator.eq, left=column, right=value):
            query = sa.select(*columns)  # `walk` applies the filter, as part of the index's key
            equal[column] = value
    past = sa.literal(int(cursor), sa.BigInteger) if cursor else None
    query = walk(tx.dialect.name, query, equal, columns.seq, limit + 1, past, backwards=True)
    rows = tx.execute(query).mappings().all()  # one more than the limit, which shows whether another page follows
    next_cursor = str(rows[limit - 1]["seq"]) if len(rows) > limit else None
    return Page(items=[convert(row) for row in rows[:limit]], next_cursor=next_cursor)


def walk(
    dialect: str,
    query: sa.Select[Any],
    equal: Mapping[sa.ColumnElement[Any], Any],
    along: sa.ColumnElement[Any],
    limit: int | sa.ColumnElement[int],
    past: Any = None,
    backwards: bool = False,
) -> sa.Select[Any]:
    """Restrict `query` to its first `limit` rows along an index, in a form that makes the database use that index.

    The rows have the values in `equal`, are ordered by `along`, and begin beyond `past` if that is given. An index must
    begin with the columns of `equal`, in their order, and go on with `along`, which `query` must select. `backwards`
    needs `along` to be a whole number.
    """

    def order(*columns: sa.ColumnElement[Any]) -> list[sa.ColumnElement[Any]]:
        return [column.desc() if backwards else column for column in columns]

    query = query.correlate_except(along.table)
    if dialect != "postgresql" or not equal:
        query = query.where(*(column == value for column, value in equal.items()))
        if past is not None:
            query = query.where(along < past if backwards else along > past)
        return query.order_by(*order(along)).limit(limit)

    # PostgreSQL may answer equalities through another index. A comparison of whole keys fits only this one. It can run
    # past the rows that are wanted, so an outer query filters those out.
    if past is None:
        key, start = sa.tuple_(*equal), sa.tuple_(*equal.values())
        bound = key <= start if backwards else key >= start
    elif backwards:  # the planner guesses by the first column alone, and for `<` would leave out that value's own rows
        bound = sa.tuple_(*equal, along) <= sa.tuple_(*equal.values(), past - 1)
    else:
        bound = sa.tuple_(*equal, along) > sa.tuple_(*equal.values(), past)
    keys = [column.label(f"key_{column.name}") for column in equal]
    scanned = query.add_columns(*keys).where(bound).order_by(*order(*equal, along)).limit(limit).subquery()
    matches = (scanned.c[key.name] == value for key, value in zip(keys, equal.values(), strict=True))
    wanted = sa.select(*(scanned.c[name] for name in query.selected_columns.keys()))  # noqa: SIM118
    return wanted.where(*matches).order_by(*order(scanned.c[along.name])).correlate_except(scanned)


def inline(value: str | int) -> sa.ColumnElement[Any]:
    """A literal that the planner sees even in a prepared statement. Use it only for values from a small, fixed set."""
    typed = sa.literal(value)
    return sa.literal_column(str(typed.compile(compile_kwargs={"literal_binds": True})), typed.type)


@cache
def _look_up(table: sa.Table, in_project: bool) -> sa.Select[Any]:
    """The statement of `row_of`.

    It is cached, since every poll runs it and building it takes longer than running it.
    """
    query = sa.select(table).where(table.c.id == sa.bindparam("id"))
    if in_project:
        query = query.where(table.c.project == sa.bindparam("project"))
    return query
