"""A worker takes only the jobs that it can run, and the others say why they wait."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from onnxfit.errors import InvalidInput
from onnxfit.schemas.descriptions import Notice
from onnxfit.schemas.job_protocol import Gpus
from onnxfit.schemas.resources import Capacity
from onnxfit.spec import JobSpec
from onnxfit.store.db import tables
from onnxfit.store.jobs import queue, records, workers
from onnxfit.store.jobs.matching import Runnable, wanted_with_room
from onnxfit.system.cores import Cores
from onnxfit.worker import hardware, run_workers
from tests.service import eventually

LAPTOP = Capacity(devices=["cpu"], cpu_replicas=4)
SERVER = Capacity(devices=["cpu", "cuda:0", "cuda:1"], cpu_replicas=8, cuda_replicas=2)
WANTS = [("cuda", 4), ("cpu", 8), ("cuda", 2), ("cuda:1", 1), ("auto", 5), ("cuda", 1), ("auto", 4), ("cpu", 1)]


def offer(store, capacity, seconds=60):
    store.do(workers.beat, repr(capacity), workers.Offer("host", "p", capacity, Cores.of_this_process(), 1), seconds)


def test_each_worker_takes_the_oldest_jobs_that_it_can_run(bench):
    wants = {bench.submit(device=device, replicas=replicas): (device, replicas) for device, replicas in WANTS}

    def claims(capacity):
        return [wants[lease.job_id] for lease in iter(lambda: bench.claim(devices=Runnable(capacity)), None)]

    assert claims(LAPTOP) == WANTS[6:]
    assert claims(SERVER) == WANTS[1:6]


def test_a_job_says_why_it_waits_for_as_long_as_no_worker_can_run_it(bench):
    plain, gpu, wide = bench.submit(), bench.submit(device="cuda"), bench.submit(replicas=6)
    assert {bench.job(id).waiting.code for id in (plain, gpu, wide)} == {"no_worker"}

    offer(bench, LAPTOP)
    offer(bench, SERVER, seconds=-1)
    listed = {job.id: job.waiting for job in bench.do(records.page, None, 9).items}
    assert listed[plain] is None
    assert "no worker has the device 'cuda'" in listed[gpu].detail.lower()
    assert all(part in listed[wide].detail for part in ("6 replicas", "4 on CPUs", "0 on GPUs"))

    offer(bench, SERVER)
    assert [bench.job(id).waiting for id in (plain, gpu, wide)] == [None] * 3


@pytest.mark.parametrize(
    ("device", "replicas", "given"), [("auto", 2, "cuda"), ("auto", 3, "cpu"), ("cpu", 2, "cpu"), ("cuda", 1, "auto")]
)
def test_auto_takes_gpus_where_there_is_one_for_each_replica(device, replicas, given):
    spec = JobSpec(model_id="m", dataset_id="d", device=device, replicas=replicas)

    assert hardware.Hardware("auto", SERVER).device_for(spec) == given


def test_each_gpu_gets_a_worker_of_its_own(bench, monkeypatch):
    monkeypatch.setattr(hardware, "_gpus", lambda *_: Gpus(["cuda:0", "cuda:1", "cuda:2"]))
    per_gpu = bench.settings.model_copy(update={"worker_per_gpu": True, "cache_dir": bench.store.scratch.share})

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(run_workers, bench.store, per_gpu, 1, stop := threading.Event())
        found = eventually(lambda: running.done() or bench.do(workers.page, None, 9).items)
        stop.set()
    running.result()

    assert sorted(each.devices for each in found) == [["cpu", f"cuda:{index}"] for index in range(3)]
    assert {each.cuda_replicas for each in found} == {1}


def test_a_worker_per_gpu_without_any_is_an_error(bench, monkeypatch):
    monkeypatch.setattr(hardware, "_gpus", lambda *_: Gpus())

    with pytest.raises(InvalidInput, match="found no GPU"):
        hardware.find_hardware(bench.settings.model_copy(update={"worker_per_gpu": True}))


def test_any_number_of_jobs_that_stepped_aside_for_room_are_taken_once_there_is_some(bench):
    aside, plain = bench.submit(), bench.submit()
    bench.do(queue.set_aside, bench.claim(), Notice(code="storage_full", detail="Full."), 5000, 3600)
    with bench.store.database.write() as tx:
        row = dict(tx.execute(sa.select(tables.jobs).filter_by(id=aside)).mappings().one())
        del row["seq"]
        lines = (wanted_with_room("auto", 5001 + place, 3600) for place in range(2100))
        tx.execute(sa.insert(tables.jobs), [row | {"id": f"job_{each}", "wanted_device": each} for each in lines])

    def claim(free_bytes):
        lease = bench.claim(devices=Runnable(LAPTOP, lambda: free_bytes))
        return lease and lease.job_id

    offer(bench, LAPTOP)
    assert bench.job(aside).waiting.code == "storage_full"
    assert [claim(4999), claim(4999), claim(9000)] == [plain, None, aside]
