import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from onnxfit.schemas.descriptions import Notice
from onnxfit.store.db import tables
from onnxfit.store.db.queries import new_id
from onnxfit.store.jobs import queue

DONE = Notice(code="done", detail="It is over.")


@pytest.fixture
def submit(bench):
    """Queues jobs for a project, and returns their ids."""
    bench.submit(device="cuda:99")
    like = dict(bench.do(lambda tx: tx.execute(sa.select(tables.jobs)).mappings().one()))
    del like["seq"]

    def copies(project, count, device="auto"):
        rows = [like | {"id": new_id("job"), "project": project, "wanted_device": device} for _ in range(count)]
        bench.do(lambda tx: tx.execute(tables.jobs.insert(), rows))
        return [row["id"] for row in rows]

    return copies


def run_one(bench):
    lease = bench.claim()
    bench.do(queue.fail, lease, DONE)
    return lease


def test_one_worker_serves_projects_in_turn_and_each_in_order(bench, submit):
    long = submit("long", 50)
    assert run_one(bench).job_id == long[0]
    second, third = submit("second", 2), submit("third", 1)

    order = [run_one(bench).job_id for _ in range(7)]

    assert order == [second[0], third[0], long[1], second[1], *long[2:5]]


def test_next_free_worker_goes_to_the_project_that_has_none(bench, submit):
    submit("long", 50)
    running = [bench.claim() for _ in range(4)]
    submit("short", 10)

    for _ in range(6):
        bench.do(queue.fail, running.pop(0), DONE)
        running.append(bench.claim())
        assert "short" in {lease.project for lease in running}

    assert Counter(lease.project for lease in running) == {"long": 2, "short": 2}


def test_project_whose_jobs_need_another_device_holds_nobody_up(bench, submit):
    on_gpu, on_cpu = submit("first", 20, "cuda"), submit("second", 2, "cpu")

    assert [bench.claim().job_id, bench.claim().job_id, bench.claim()] == [*on_cpu, None]
    assert bench.claim(devices=["auto", "cuda"]).job_id == on_gpu[0]


def test_claims_follow_the_rule_through_random_work(bench, submit):
    draw, waiting, running, served = random.Random(0), [], [], {}
    for turn in range(1, 150):
        project, device = draw.choice("abcd"), draw.choice(["auto", "cpu", "cuda"])
        if draw.random() < 0.45:
            waiting += [(id, project, device) for id in submit(project, 1, device)]
        elif running and draw.random() < 0.4:
            bench.do(queue.fail, running.pop(draw.randrange(len(running))), DONE)
        else:
            devices, busy = ["auto", device], Counter(lease.project for lease in running)
            fitting = [job for job in waiting if job[2] in devices]
            expected = min(fitting, key=lambda job: (busy[job[1]], served.get(job[1], 0)), default=None)
            lease = bench.claim(devices=devices)
            assert (lease and lease.job_id) == (expected and expected[0])
            if lease:
                waiting.remove(expected)
                running.append(lease)
                served[lease.project] = turn
                # SQLite's clock has only milliseconds.
                claimed = tables.jobs.update().filter_by(id=lease.job_id).values(claimed_at=turn)
                bench.do(sa.Connection.execute, claimed)


def test_racing_workers_of_several_projects_take_each_job_once(bench, submit):
    submitted = [id for project in "abc" for device in ("auto", "cpu") for id in submit(project, 12, device)]

    with ThreadPoolExecutor(6) as pool:
        claimed = list(pool.map(lambda _: list(iter(bench.claim, None)), range(6)))

    assert sorted(lease.job_id for leases in claimed for lease in leases) == sorted(submitted)
    assert {lease.attempt for leases in claimed for lease in leases} == {1}
