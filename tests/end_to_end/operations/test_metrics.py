from collections import defaultdict

import pytest
import sqlalchemy as sa
from prometheus_client.parser import text_string_to_metric_families

from onnxfit.store import statistics
from onnxfit.store.catalog import keys
from onnxfit.store.db import tables
from onnxfit.store.jobs import records
from tests import models
from tests.service import eventually, expect, refusal


def scrape(http, **options):
    """By name and label values. What is absent is 0."""
    text = expect(http.get("/metrics", **options), 200).text
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return defaultdict(
        float, {" ".join([each.name.removeprefix("onnxfit_"), *each.labels.values()]): each.value for each in samples}
    )


def test_real_jobs_are_counted(service):
    ids = service.upload_model(models.mlp())["id"], service.upload_dataset(models.regression(rows=100))["id"]
    before = scrape(service.http)

    job, _ = service.train(*ids, epochs=3, batch_size=32, optimizer={"learning_rate": 0.01})
    between = scrape(service.http)
    service.wait(service.submit(*ids, optimizer={"kind": "sgd", "learning_rate": 1e6}))
    after = scrape(service.http)

    assert [between[name] - before[name] for name in ("steps_trained_total", "rows_trained_total")] == [12, 300]
    rises = {
        "jobs_submitted_total": 2,
        "jobs_ended_total succeeded": 1,
        "jobs_ended_total failed": 1,
        "job_failures_total diverged": 1,
        "job_wait_seconds_count": 2,
        "job_run_seconds_bucket +Inf": 2,
        "http_requests_total POST /v1/jobs 202": 2,
        "http_request_seconds_count POST /v1/jobs": 2,
    }
    assert {name: after[name] - before[name] for name in rises} == rises
    assert after["http_requests_total GET /v1/jobs/{id}?wait 200"] >= 2
    assert (after["database_up"], after["workers"], after["jobs_queued"], after["jobs_running"]) == (1, 1, 0, 0)
    assert after["disk_free_bytes"] > 0
    assert not any(word in name for name in after for word in ("default", job["id"], *ids))


def test_every_process_tells_the_queue_as_the_database_has_it(bench, serve):
    *_, cancelled = [bench.submit() for _ in range(5)]
    bench.do(lambda tx: tx.execute(sa.update(tables.jobs).values(queued_at=tables.jobs.c.queued_at - 5000)))
    bench.do(records.cancel, cancelled)
    bench.expire(bench.claim())
    bench.checkpoint(bench.claim(), 7)

    for http in (serve(), serve()):
        told = scrape(http)

        assert (told["jobs_queued"], told["jobs_running"], told["jobs_ended_total cancelled"]) == (3, 1, 1)
        assert told["job_retries_total worker_lost"] == 1
        assert 5000 <= told["oldest_queued_job_seconds"] < 6000
        assert [told[f"job_wait_seconds_bucket {bound}"] for bound in (3600, 14400, "+Inf")] == [1, 2, 2]
        assert 5000 <= told["job_wait_seconds_sum"] < 6000
        assert told["stored_bytes"] == sum(map(len, bench.stored()))
    bench.model(b"one more")
    eventually(lambda: scrape(http)["stored_bytes"] == sum(map(len, bench.stored())))


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_jobs_that_have_ended_are_not_read(bench):
    def work():
        ticks = []
        with bench.store.database.read() as tx:
            statistics.read(tx)
            tx.connection.driver_connection.set_progress_handler(lambda: ticks.append(1), 1)
            statistics.read(tx)
            tx.connection.driver_connection.set_progress_handler(None, 1)
        return len(ticks)

    bench.do(records.cancel, bench.submit())
    with_one = work()
    with bench.store.database.write() as tx:
        row = tx.execute(sa.select(tables.jobs)).mappings().one()
        tx.execute(sa.insert(tables.jobs), [{**row, "seq": seq, "id": f"job_{seq}"} for seq in range(2, 500)])

    assert work() == with_one


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_labels_are_bounded_and_a_key_is_needed_where_the_service_needs_one(bench, serve):
    http = serve(require_keys=True)
    key = {"Authorization": f"Bearer {bench.do(keys.create, 'vision')[1]}"}
    refusal(http.get("/metrics"), 401)
    for number in range(3):
        http.get(f"/nowhere/{number}")
        http.get(f"/v1/jobs/job_{number}", headers=key)
    http.request("PROPFIND", "/v1/models")

    counts = {name.partition(" ")[2]: n for name, n in scrape(http, headers=key).items() if "requests_total" in name}

    assert counts == {"GET /metrics 401": 1, "GET other 404": 3, "GET /v1/jobs/{id} 404": 3, "other /v1/models 405": 1}


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_it_answers_while_the_database_is_down(bench, serve, tmp_path):
    open_to_all, with_keys = serve(), serve(require_keys=True)
    key = {"Authorization": f"Bearer {bench.do(keys.create, 'vision')[1]}"}
    bench.store.database.engine.dispose()
    (tmp_path / "test.db").rename(tmp_path / "away.db")
    (tmp_path / "test.db").mkdir()

    told = scrape(open_to_all)
    assert dict(told).keys() == {"database_up", "disk_free_bytes"}
    assert told["database_up"] == 0
    assert scrape(with_keys, headers=key) == {"database_up": 0}
    refusal(with_keys.get("/metrics"), 401)

    (tmp_path / "test.db").rmdir()
    (tmp_path / "away.db").rename(tmp_path / "test.db")
    assert scrape(with_keys, headers=key)["database_up"] == 1
