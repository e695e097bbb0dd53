from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from onnxfit.errors import InvalidInput
from onnxfit.schemas.descriptions import Notice
from onnxfit.store.catalog import idempotency, models
from onnxfit.store.catalog.idempotency import KeyedRequest
from onnxfit.store.jobs import records


def test_pages_run_newest_first_and_do_not_shift_when_items_come_and_go(bench):
    ids = [bench.model() for _ in range(4)]

    first = bench.do(models.page, None, 2)
    bench.model()
    bench.do(models.delete, ids[2])
    second = bench.do(models.page, first.next_cursor, 2)

    assert [model.id for model in first.items + second.items] == ids[::-1]
    assert second.next_cursor is None


def test_jobs_are_listed_by_status(bench):
    running, _ = bench.submit(), bench.submit()
    bench.claim()

    assert [job.id for job in bench.do(records.page, None, 10, "running").items] == [running]


def test_times_are_in_utc(bench):
    created_at = bench.job(bench.submit()).created_at

    assert created_at.utcoffset() == timedelta(0)
    assert abs(created_at - datetime.now(UTC)) < timedelta(minutes=29)  # less than any time zone's offset


def test_racing_uses_of_a_key_all_get_the_first_answer(bench):
    request = KeyedRequest("Job", "key", "body")

    def answer(tx, number):
        if idempotency.first_answer(tx, request) is None:
            idempotency.remember(tx, request, Notice(code="number", detail=str(number)))
        return idempotency.first_answer(tx, request)["detail"]

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(lambda number: bench.do(answer, number), range(8)))) == 1
    with pytest.raises(InvalidInput, match="another body"):
        bench.do(idempotency.first_answer, KeyedRequest("Job", "key", "other body"))
