"""Totals over the life of the service, for its metrics. They are kept in SQL so that every process reports the same."""

import bisect
import random
from collections.abc import Mapping
from functools import cache

import sqlalchemy as sa

from onnxfit.store.db.tables import counters

CounterKey = tuple[str, str]  # a name, and the value of its one label or ""

BUCKET_SECONDS = (0.1, 1, 5, 15, 60, 300, 900, 3600, 4 * 3600, 24 * 3600, 7 * 24 * 3600)
BOUNDS = (*map(str, BUCKET_SECONDS), "+Inf")  # the labels of a histogram
_SHARDS = 64  # a row stays locked until its transaction ends, so on PostgreSQL one row would make workers take turns


def add(tx: sa.Connection, amounts: Mapping[CounterKey, float]) -> None:
    """Add to counters when this transaction commits.

    They are written last, and in one order, so that they cannot cause a deadlock.
    """
    pending: dict[CounterKey, float] = tx.get_execution_options()["counts"]
    for counter, amount in amounts.items():
        pending[counter] = pending.get(counter, 0) + amount


def observe(tx: sa.Connection, name: str, seconds: float) -> None:
    """Count a duration in a histogram: `name` in the smallest bucket that holds it, and `<name>_sum`."""
    bound = BOUNDS[bisect.bisect_left(BUCKET_SECONDS, seconds)]
    add(tx, {(name, bound): 1, (f"{name}_sum", ""): max(seconds, 0)})


def flush(tx: sa.Connection, amounts: Mapping[CounterKey, float]) -> None:
    """Write a transaction's pending amounts. `Database.write` calls it just before the commit."""
    shard = random.randrange(_SHARDS) if tx.dialect.name == "postgresql" else 0
    values: dict[str, object] = {"shard": shard}
    for row, ((name, label), amount) in enumerate(sorted(amounts.items())):
        values |= {f"name{row}": name, f"label{row}": label, f"amount{row}": float(amount)}
    tx.execute(_upsert(len(amounts)), values)


def totals(tx: sa.Connection) -> dict[CounterKey, float]:
    """Every counter's value, summed over its shards."""
    query = sa.select(counters.c.name, counters.c.label, sa.func.sum(counters.c.value))
    return {(name, label): total for name, label, total in tx.execute(query.group_by("name", "label"))}


@cache
def _upsert(rows: int) -> sa.TextClause:
    """The statement that adds to so many counters.

    It is text, which both databases read alike, because SQLAlchemy would compile its own upsert anew for each call.
    """
    values = ", ".join(f"(:name{row}, :label{row}, :shard, :amount{row})" for row in range(rows))
    return sa.text(
        f"INSERT INTO counters (name, label, shard, value) VALUES {values} "
        "ON CONFLICT (name, label, shard) DO UPDATE SET value = counters.value + excluded.value"
    )
