"""Queries for the first few rows in an index's order, written so that the database walks that index.

Asked for `a = 1 ORDER BY seq LIMIT 10`, PostgreSQL may walk the primary key and filter, as if such rows were spread
evenly. They are not: a small project's jobs, or the queued ones, may lie behind 100,000 others. So it is asked for the
next 10 in the order of the whole key, which no other index gives, and those with another `a` are dropped afterwards.
"""

from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa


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
