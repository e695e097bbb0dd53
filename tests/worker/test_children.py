import os
import subprocess
import sys
import threading
from contextlib import suppress

import psutil
import pytest

from onnxfit.children import Child, Limits, Returned, forkserver, run_task
from onnxfit.errors import InvalidModel, OnnxfitError, TaskDied
from tests.service import eventually, is_gone

TASK = "tests.worker.sample_task"
AMPLE = Limits(seconds=None, memory_bytes=2**40, setting_prefix="ONNXFIT_TASK")


@pytest.fixture(scope="module", autouse=True)
def _forkserver():
    with pytest.MonkeyPatch.context() as patch:
        for name in ("PYTHONSAFEPATH", "OPENBLAS_NUM_THREADS"):
            patch.setenv(name, "")  # so that it is restored for other tests
        with forkserver("pytest", spares=1):
            yield


def assert_all_end(pids):
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(pid)
            eventually(lambda process=process: is_gone(process), seconds=60)


def test_task_runs_in_another_process_and_returns_its_value():
    name, pid = run_task(TASK, AMPLE, action="echo", name="x" * 1_000_000)

    assert name == "x" * 1_000_000
    assert pid != os.getpid()


def spares():
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if process.name() == "spare" and process.parent().ppid() == os.getpid() and not is_gone(process):
                found.append(process)
    return found


@pytest.mark.skipif(sys.platform != "linux", reason="spares are found by their name")
def test_spare_serves_one_task_and_a_dead_one_is_passed_over():
    def pid_of_a_task():
        return run_task(TASK, AMPLE, action="echo", name="")[1]

    def settled_spare():
        (spare,) = eventually(spares)
        eventually(lambda: all(thread.name != "spares" for thread in threading.enumerate()))
        return spare

    pid_of_a_task()
    first = settled_spare()
    assert pid_of_a_task() == first.pid
    assert_all_end([first.pid])

    second = settled_spare()
    second.kill()
    eventually(lambda: not second.is_running())
    assert pid_of_a_task() != second.pid


def test_task_goes_on_while_no_one_reads_its_reports(tmp_path):
    with Child(TASK, {"action": "report_much", "done": tmp_path / "done"}, AMPLE, reports=True) as child:
        eventually((tmp_path / "done").exists)
        reports = [eventually(child.poll) for _ in range(5)]
        assert eventually(child.poll) == Returned(None)

    assert [set(report.curves[0].value) for report in reports] == [{0}, {1}, {2}, {3}, {4}]


def test_task_is_held_to_its_threads():
    assert run_task(TASK, Limits(None, 2**40, "ONNXFIT_JOB", threads=3), action="pools") == (3, 3, "3", "1")


def test_refusal_arrives_with_its_class_code_and_detail():
    with pytest.raises(InvalidModel) as raised:
        run_task(TASK, AMPLE, action="refuse")

    assert (raised.value.code, raised.value.detail) == ("odd_node", "Node 7 is odd.")


def test_bug_is_an_internal_error_with_its_traceback_in_the_log(caplog):
    with pytest.raises(OnnxfitError, match="ZeroDivisionError") as raised:
        run_task(TASK, AMPLE, action="divide_by_zero")

    assert raised.value.status == 500
    assert "in divide_by_zero" in caplog.text


def test_crash_is_named_even_while_a_fork_of_the_task_lives():
    with pytest.raises(TaskDied, match="SIGKILL"):
        run_task(TASK, AMPLE, action="crash_beside_a_fork")


def test_time_limit_is_named():
    with pytest.raises(TaskDied, match="ONNXFIT_TASK_SECONDS"):
        run_task(TASK, Limits(0.1, 2**40, "ONNXFIT_TASK"), action="hang")


def test_memory_limit_covers_subprocesses_and_is_named():
    with pytest.raises(TaskDied, match="ONNXFIT_TASK_MEMORY"):
        run_task(TASK, Limits(60, 150_000_000, "ONNXFIT_TASK"), action="hoard")


def test_task_hands_over_each_checkpoint_and_stops_on_request(tmp_path):
    with Child(TASK, {"action": "checkpoint_until_stopped", "folder": tmp_path}, AMPLE, reports=True) as child:
        reports = [eventually(child.poll), eventually(child.poll)]
        child.request_stop()
        assert eventually(child.poll) == Returned("stopped")

    assert [report.checkpoint.read_text() for report in reports] == ["first", "second"]


def test_subprocesses_end_with_their_task():
    assert_all_end(run_task(TASK, AMPLE, action="start_subprocesses"))


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere it ends once the native call returns")
def test_task_and_its_subprocesses_die_with_their_supervisor(pytestconfig):
    supervise = f"from onnxfit.children import *; run_task({TASK!r}, {AMPLE!r}, action='hang_in_native_code')"
    variables = os.environ | {"PYTHONPATH": str(pytestconfig.rootpath)}
    with subprocess.Popen([sys.executable, "-c", supervise], env=variables, stdout=subprocess.PIPE) as parent:
        pids = [int(pid) for pid in parent.stdout.readline().split()]
        parent.kill()

    assert len(pids) == 2
    assert_all_end(pids)
