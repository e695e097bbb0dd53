"""What the tables of resources have in common: ids, look-up and paging."""

import secrets
from collections.abc import Callable
from typing import Any

import sqlalchemy as sa

from onnxfit.errors import NotFound
from onnxfit.store.resources import Item, Page


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(8)}"


def row_of(tx: sa.Connection, table: sa.Table, id: str) -> sa.RowMapping:
    row = tx.execute(sa.select(table).where(table.c.id == id)).mappings().first()
    if row is None:
        noun = table.name.removesuffix("s")
        raise NotFound(f"There is no {noun} {id[:100]!r}. GET /v1/{table.name} lists those that exist.")
    return row


def page_of(
    tx: sa.Connection, query: sa.Select[Any], convert: Callable[[sa.RowMapping], Item], cursor: str | None, limit: int
) -> Page[Item]:
    seq = query.selected_columns.seq
    if cursor:
        query = query.where(seq < int(cursor))
    rows = tx.execute(query.order_by(seq.desc()).limit(limit + 1)).mappings().all()
    next_cursor = str(rows[limit - 1]["seq"]) if len(rows) > limit else None
    return Page(items=[convert(row) for row in rows[:limit]], next_cursor=next_cursor)
