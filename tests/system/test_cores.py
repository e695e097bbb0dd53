import os
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from onnxfit.settings import Settings
from onnxfit.store import Store
from onnxfit.store.jobs import workers
from onnxfit.system.cgroups import cpu_quotas, usable_memory
from onnxfit.system.cores import Cores
from onnxfit.worker import run_workers
from onnxfit.worker.hardware import share_of_cores
from tests.service import Program, eventually

VERSION_2 = "30 20 0:26 {root} {mount} rw,nosuid shared:4 - cgroup2 cgroup2 rw\n"
VERSION_1 = (
    "31 20 0:27 {root} {mount}/cpuset rw - cgroup cgroup rw,cpuset\n"
    "32 20 0:28 {root} {mount}/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
    "33 20 0:29 {root} {mount}/memory rw - cgroup cgroup rw,memory\n"
)


@pytest.fixture
def process(tmp_path):
    """Makes a stand-in for /proc/self, with a tree of control groups."""

    def make(membership, mounts, files, root="/"):
        mount = tmp_path / "control groups"
        for name, text in files.items():
            (mount / name).parent.mkdir(parents=True, exist_ok=True)
            (mount / name).write_text(f"{text}\n")
        (tmp_path / "cgroup").write_text(membership)
        (tmp_path / "mountinfo").write_text(mounts.format(root=root, mount=str(mount).replace(" ", r"\040")))
        return tmp_path

    return make


def test_version_2_limits_come_from_the_own_group_and_those_above(process):
    files = {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000", "cpu.max": "400000 50000"}
    files |= {"a/b/memory.max": 9000, "a/memory.max": 5000, "memory.max": "max"}
    files |= {"other/cpu.max": "1000 100000", "other/memory.max": 1}
    own = process("0::/a/b\n", VERSION_2, files)

    assert (sorted(cpu_quotas(own).values()), usable_memory(own)) == ([2.5, 8], 5000)


def test_version_1_limits_are_found_in_a_container_that_sees_only_its_own_group(process):
    files = {"cpu/cpu.cfs_quota_us": 150000, "cpu/cpu.cfs_period_us": 100000}
    files |= {"cpu/job/cpu.cfs_quota_us": -1, "cpu/job/cpu.cfs_period_us": 100000}
    files |= {"memory/memory.limit_in_bytes": 2**63 - 4096, "memory/memory.stat": "hierarchical_memory_limit 7000"}
    membership = "5:cpuset:/\n4:cpu,cpuacct:/docker/1/job\n3:memory:/docker/1\n0::/\n"
    own = process(membership, VERSION_1, files, root="/docker/1")

    assert (list(cpu_quotas(own).values()), usable_memory(own)) == ([1.5], 7000)


def test_group_out_of_sight_or_no_groups_at_all_set_no_limit(process, tmp_path):
    outside = process("0::/../other\n", VERSION_2, {"cpu.max": "1000 100000", "memory.max": 1})

    for own in (outside, tmp_path / "missing"):
        assert (cpu_quotas(own), usable_memory(own)) == ({}, psutil.virtual_memory().total)


def cores(numbers=range(12), machine="a", **quotas):
    return Cores(machine=machine, numbers=frozenset(numbers), quotas=quotas)


@pytest.mark.parametrize(
    ("own", "others", "threads"),
    [
        (cores(), [], 12),
        (cores(), [cores(), cores()], 4),
        (cores(), [cores()] * 20, 1),
        (cores(), [cores(machine="b")], 12),
        (cores(range(6)), [cores(range(6, 12))], 6),
        (cores(), [cores(range(4))], 10),
        (cores(box=2.5), [], 2),
        (cores(box=0.5), [], 1),
        (cores(box=4), [cores(box=4)], 2),
        (cores(box=4), [cores(another=4)], 4),
        (cores(box=4, pod=6), [cores(another=4, pod=6)], 3),
    ],
)
def test_cores_and_quotas_are_divided_among_those_that_can_use_them(own, others, threads):
    assert own.share_beside(others) == threads


@pytest.mark.parametrize(("given", "threads"), [(None, 4), (7, 7)])
def test_workers_of_one_process_divide_its_cores_unless_told_a_number(tmp_path, monkeypatch, given, threads):
    monkeypatch.setattr(Cores, "of_this_process", cores)
    settings = Settings(data_dir=tmp_path, database_url=None, storage_url=None, device="cpu", threads=given)
    with Store(settings) as store, ThreadPoolExecutor(1) as pool:

        def listed():
            with store.database.read() as tx:
                return [each.threads for each in workers.page(tx, None, 9).items]

        running = pool.submit(run_workers, store, settings, 3, stop := threading.Event())
        try:
            eventually(lambda: listed() == [threads] * 3, seconds=60)
        finally:
            stop.set()
        running.result()


def test_worker_process_takes_a_share_for_as_long_as_it_lives(tmp_path):
    real = Cores.of_this_process()
    own = real.model_copy(update={"quotas": {}})
    with Store(Settings(data_dir=tmp_path / "data", database_url=None, storage_url=None)) as store:

        def ask(function, *arguments):
            with store.database.read() as tx:
                return function(tx, *arguments)

        with Program(tmp_path, "worker", "--device", "cpu") as worker:
            (listed,) = eventually(lambda: ask(workers.page, None, 9).items)
            assert listed.threads == real.share_beside([])
            assert ask(share_of_cores, store, "worker_new", own) == max(1, len(own.numbers) // 2)
            worker.kill()

        assert ask(workers.page, None, 9).items
        assert ask(share_of_cores, store, "worker_new", own) == len(own.numbers)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="only Linux has affinity")
def test_affinity_is_heeded():
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(before)])
    try:
        assert Cores.of_this_process().share_beside([]) == 1
    finally:
        os.sched_setaffinity(0, before)
