"""Replicas on a real Ray cluster of two nodes, under a real worker."""

import logging
import os
import re
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec

import numpy as np
import onnx
import psutil
import pytest

import onnxfit
from onnxfit.processes.child import Limits
from onnxfit.schemas.job_protocol import ClusterSize
from onnxfit.settings import Settings
from onnxfit.store.jobs import matching, records
from onnxfit.worker import cluster as watching
from tests import models
from tests.end_to_end.faults.rig import ENDLESS, Rig, Sample
from tests.launchers.ray_cluster import NO_ROUTE_PROBE, RayCluster, free_port
from tests.service import environment, eventually, is_gone

pytestmark = pytest.mark.skipif(not find_spec("ray"), reason="Ray is not tested: pip install '.[ray]'")

SPEC = {"epochs": 20, "batch_size": 21, "shuffle": True, "optimizer": {"kind": "sgd", "learning_rate": 1e-5}}


class LargeSample(Sample):
    """Its model and its checkpoints take more than one chunk. The right ending is that of torch's own launcher."""

    def __init__(self, bench):
        self.bench, self.model, self.data = bench, models.mlp((10, 1100, 1100, 1)), models.regression()
        self.checked = bench.check(self.model, self.data, replicas=2, **SPEC)
        calm = bench.train(self.model, self.data, replicas=2, **SPEC)
        self.retrained, self.curves = calm.path.read_bytes(), {"epoch": calm.curves, "step": calm.step_curves}


@pytest.fixture(scope="module")
def shared_bench(tmp_path_factory):
    from tests.jobs import Bench

    folder = tmp_path_factory.mktemp("sample")
    return Bench(folder, folder / "cache")


@pytest.fixture(scope="module")
def cluster(shared_bench):
    """Its nodes get the bench's cache, which holds the choice between libraries that round differently."""
    made = RayCluster(shared_bench.cache_dir)
    try:
        with pytest.MonkeyPatch.context() as patch:
            for name, value in (made.token | NO_ROUTE_PROBE).items():
                patch.setenv(name, value)
            patch.setenv("RES_OPTIONS", "attempts:0")
            made.start()
            yield made
    finally:
        made.close()


@pytest.fixture(scope="module")
def sample(cluster, request, shared_bench):
    request.getfixturevalue("forking")  # after the cluster, so that the forkserver has its token
    return LargeSample(shared_bench)


@pytest.fixture
def rig(sample, cluster, tmp_path):
    with Rig(sample, tmp_path, None) as made:
        made.settings = made.settings.model_copy(update={"ray_address": cluster.address})
        yield made
    cluster.wait_until_nothing_is_left()


def why_waiting(rig, id):
    offers = eventually(lambda: rig.ask(matching.on_offer))
    return matching.why_waiting(rig.job(id).spec, offers)


def driver():
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if process.name() == "replicate" and not is_gone(process):
                return process
    return None


@pytest.mark.slow
def test_two_nodes_take_the_steps_of_one_replica_though_a_rank_is_killed(rig, cluster, sample):
    id = rig.submit()
    with rig.worker():
        rig.wait(id, lambda job: job.ranks)
        (first, its_node), (second, other_node) = cluster.replicas()
        rig.wait_for_checkpoints(id)
        first.suspend()  # so that the job is still on its way
        for process, node in cluster.replicas():
            copies = [path.read_bytes() for path in node.scratch_files() if path.parent.name == "inputs"]
            assert rig.path(rig.job(id).spec.model_id).read_bytes() in copies
            in_use = [each.path for each in [*process.memory_maps(), *process.open_files()]]
            assert not [path for path in in_use if path.startswith(str(rig.settings.data_dir))]
        second.kill()
        first.resume()
        job = rig.assert_ends_as_if_undisturbed(id)

    assert its_node is not other_node
    assert (job.attempt, rig.retries()) == (2, {"crashed": 1})
    assert re.search(rf"Replica \d on {job.ranks[1].host} died", rig.log(id))
    assert rig.log(id).count("from step 0.") == 1
    assert [(each.rank, each.device) for each in job.ranks] == [(0, "cpu"), (1, "cpu")]
    assert sum(each.rows for each in job.ranks) == 2000
    assert cluster.token["RAY_AUTH_TOKEN"] not in rig.log(id)
    start, found = models.initializers(sample.model), models.initializers(onnx.load(rig.path(job.result.model_id)))
    alone = models.initializers(onnx.load(sample.bench.train(sample.model, sample.data, **SPEC).path))
    for name, weights in alone.items():
        assert np.linalg.norm(found[name] - weights) < 0.01 * np.linalg.norm(weights - start[name]), name


@pytest.mark.slow
def test_cancel_keeps_a_checkpoint_and_a_job_larger_than_the_cluster_says_why_it_waits(rig, cluster):
    too_large, single, id = rig.submit(replicas=3), rig.submit(replicas=1, epochs=1), rig.submit(**ENDLESS)
    with rig.worker(checkpoint_seconds=3600):
        rig.wait(id, lambda job: job.progress.step)
        assert "The most on offer are 2 on CPUs" in why_waiting(rig, too_large).detail
        rig.do(records.cancel, id)
        job = rig.wait(id)
        assert rig.wait(single).status == "succeeded"

    assert (job.status, rig.job(too_large).status) == ("cancelled", "queued")
    assert f"A checkpoint was saved at step {job.progress.step:,}." in rig.log(id)
    assert "printed" not in rig.log(id)


@pytest.mark.parametrize("token", ["wrong", "missing"])
@pytest.mark.slow
def test_worker_without_the_token_is_refused(cluster, tmp_path, token):
    variables = environment(ray_address=cluster.address, data_dir=tmp_path) | {"HOME": str(tmp_path)}
    variables["RAY_AUTH_TOKEN"] = secret = "0123abcd" * 8
    if token == "missing":
        del variables["RAY_AUTH_TOKEN"]
    command = [sys.executable, "-c", "from onnxfit.cli import main; main()", "worker"]
    ended = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=180)

    assert ended.returncode != 0
    assert f"The Ray cluster at {cluster.address} needs its token" in " ".join(ended.stderr.split())
    assert "Traceback" not in ended.stderr
    assert secret not in ended.stdout + ended.stderr


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("ray.__version__ = '2.0.0'", r"InvalidInput: .* need the same Ray and Python\..* Ray: 2\.0\.0 "),
        (
            "psutil.process_iter = lambda *_: []; cluster._JOIN_SECONDS = 3",  # Ray looks for a node's processes
            r"ClusterUnavailable: .* no node on this machine.* `ray start --address=",
        ),
    ],
    ids=["another Ray", "no node here"],
)
@pytest.mark.slow
def test_worker_that_cannot_join_is_told_why(cluster, tmp_path, fault, expected):
    script = f"""
import os, pathlib, ray, psutil
from onnxfit.launchers.ray import cluster
{fault}
try:
    cluster.RayConnection({cluster.address!r}, pathlib.Path({str(tmp_path)!r}))
except Exception as error:
    print(f"{{type(error).__name__}}: {{error}}", flush=True)
os._exit(0)
"""
    ended = subprocess.run(
        [sys.executable, "-c", script], env=environment(), capture_output=True, text=True, timeout=180
    )
    assert re.search(expected, ended.stdout), ended.stdout + ended.stderr


@pytest.mark.slow
def test_unreachable_cluster_costs_no_retry_and_leaves_other_jobs_alone(rig, monkeypatch, caplog):
    nowhere = {"ray_address": f"127.0.0.2:{free_port('127.0.0.2')}"}
    id, single = rig.submit(), rig.submit(replicas=1, epochs=1)
    with caplog.at_level(logging.WARNING), rig.worker(**nowhere):
        assert rig.wait(single).status == "succeeded"
        assert why_waiting(rig, id).code == "no_suitable_worker"
    assert "cannot be reached" in caplog.text
    assert "attempt" not in rig.log(id).lower()

    monkeypatch.setattr(watching, "run_task", lambda *_, **__: ClusterSize(2, 0))  # as if it has just gone
    with rig.worker(**nowhere):
        rig.wait(id, lambda _: "queued again" in rig.log(id))
    assert "cannot be reached" in rig.log(id)
    assert rig.retries() == {}


@pytest.mark.slow
def test_killed_driver_leaves_nothing_and_a_stopped_worker_hands_back(rig, cluster):
    id = rig.submit()
    with rig.worker():
        rig.wait_for_checkpoints(id)
        everyone = cluster.actors()
        assert len(everyone) >= 2
        cluster.replicas()[1][0].suspend()  # even one that cannot end itself
        driver().kill()
        eventually(lambda: all(map(is_gone, everyone)), 90)
        rig.wait(id, lambda job: job.attempt == 2)
        saved = rig.log(id).count("A checkpoint was saved")
        rig.wait_for_checkpoints(id, saved + 1)
    assert rig.job(id).status == "queued"
    with rig.worker():
        rig.assert_ends_as_if_undisturbed(id)
    assert rig.retries() == {"crashed": 1}


@pytest.mark.slow
def test_job_outlives_a_node(rig, cluster, monkeypatch):
    monkeypatch.setattr(watching, "_SECONDS_BETWEEN_QUESTIONS", 3)
    monkeypatch.setattr(watching, "_SECONDS_BETWEEN_QUESTIONS_IF_STEADY", 6)
    id = rig.submit()
    with rig.worker():
        rig.wait_for_checkpoints(id)
        cluster.nodes[-1].kill()
        eventually(lambda: rig.job(id).status == "queued" and why_waiting(rig, id))
        cluster.add_node()
        rig.assert_ends_as_if_undisturbed(id)
    assert re.search(r"Replica \d on .* (was lost|died)", rig.log(id))
    assert rig.retries() == {"crashed": 1}


@pytest.mark.slow
def test_compiler_counts_as_a_sign_of_life(rig, cluster, tmp_path):
    unseen = {"batch_size": 2 * int.from_bytes(os.urandom(1)) % 40 + 8, "compile": "on", "epochs": 3}
    id = rig.submit(**unseen)
    with rig.worker(retries=0):
        job = rig.wait(id)
    assert (job.status, job.progress.compiled) == ("succeeded", True), rig.log(id)


@pytest.mark.slow
def test_limits_and_errors_of_a_rank_keep_their_codes(rig):
    with rig.worker(retries=0, max_nodes=2):
        job = rig.wait(rig.submit())
    assert "ONNXFIT_MAX_NODES" in job.error.detail


@pytest.mark.slow
def test_memory_limit_holds_for_each_replica(rig, monkeypatch):
    """Only the replicas get the low limit, since the supervisor would otherwise kill the driver first."""
    generous = Limits.for_jobs(rig.settings, 1)
    monkeypatch.setattr(Limits, "for_jobs", lambda *_: generous)
    with rig.worker(retries=0, job_memory=50 * 2**20):
        job = rig.wait(rig.submit(**ENDLESS))
    assert job.error.code == "out_of_memory"
    assert re.search(r"Replica \d passed its memory limit of 50 MiB", job.error.detail)


@pytest.mark.slow
def test_job_waits_for_a_busy_cluster_and_can_be_cancelled_meanwhile(rig):
    first, second = rig.submit(**ENDLESS), rig.submit(**ENDLESS)
    with rig.worker(checkpoint_seconds=3600):
        rig.wait(first, lambda job: job.progress.step)
        with rig.worker():
            rig.wait(second, lambda _: "is busy" in rig.log(second))
            rig.do(records.cancel, second)
            assert rig.wait(second).status == "cancelled"
    assert rig.retries() == {}


@pytest.mark.slow
def test_node_with_other_code_of_the_same_version_is_named(rig, cluster, tmp_path):
    """It comes last, since Ray takes a while to notice that its extra node has gone."""
    (tmp_path / "onnxfit").mkdir()
    (tmp_path / "onnxfit" / "__init__.py").write_text(f"__version__ = {onnxfit.__version__!r}")
    cluster.add_node(4, PYTHONPATH=str(tmp_path))
    try:
        with rig.worker():
            job = rig.wait(rig.submit(replicas=3))
    finally:
        cluster.nodes.pop().kill()
    assert (job.error.code, rig.retries()) == ("training_failed", {})
    code = rf"onnxfit {onnxfit.__version__} \(source \w+\)"
    assert re.match(rf"The Ray node \S+ has {code}, and the worker has {code}. Install the same", job.error.detail)


def test_rank_sees_the_jobs_gpus_on_its_node_and_trains_on_its_own(tmp_path):
    from onnxfit.launchers.ray.driver import device_of
    from onnxfit.launchers.ray.rank import RankPlace

    places = [RankPlace(node, [gpu], tmp_path) for node, gpu in [("a", "5"), ("b", "2"), ("a", "2")]]
    devices = [device_of(place, places) for place in places]
    assert devices == [("cuda:1", ["2", "5"]), ("cuda:0", ["2"]), ("cuda:0", ["2", "5"])]


def test_steady_cluster_is_joined_less_often_until_a_job_finds_it_away(monkeypatch):
    questions = []
    monkeypatch.setattr(watching, "run_task", lambda task, _: questions.append(task) or ClusterSize(2, 0))
    cluster = watching.Cluster(Settings(ray_address="127.0.0.2:1"))
    for _ in range(5):
        cluster.ask_if_due()
    assert len(questions) == 2

    cluster.withdraw()
    cluster.ask_if_due()
    assert len(questions) == 3
