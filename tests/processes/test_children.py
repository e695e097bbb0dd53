import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace

import psutil
import pytest

from onnxfit.errors import InvalidModel, OnnxfitError, TaskDied
from onnxfit.processes import forkserver
from onnxfit.processes.child import Child, Limits, Returned, run_task
from tests.calls import Call, ReportingCall
from tests.processes import sample_task
from tests.service import eventually, is_gone

AMPLE = Limits(seconds=None, memory_bytes=2**40, setting_prefix="ONNXFIT_TASK")


@pytest.fixture(scope="module", autouse=True)
def _forkserver():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENBLAS_NUM_THREADS", "2")  # which the forkserver must override
        with forkserver(spares=1):
            yield


def assert_all_end(pids):
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(pid)
            eventually(lambda process=process: is_gone(process), seconds=60)


def test_task_runs_in_another_process_and_returns_its_value():
    name, pid = run_task(Call(sample_task.echo, name="x" * 1_000_000), AMPLE)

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
        return run_task(Call(sample_task.echo, name=""), AMPLE)[1]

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
    with Child(ReportingCall(sample_task.report_much, done=tmp_path / "done"), AMPLE) as child:
        eventually((tmp_path / "done").exists)
        reports = [eventually(child.poll) for _ in range(5)]
        assert eventually(child.poll) == Returned(None)

    assert [set(report.curves[0].value) for report in reports] == [{0}, {1}, {2}, {3}, {4}]


def test_task_is_held_to_its_threads():
    assert run_task(Call(sample_task.pools), Limits(None, 2**40, "ONNXFIT_JOB", threads=3)) == (3, 3, "3", "1")


def test_refusal_arrives_with_its_class_code_and_detail():
    with pytest.raises(InvalidModel) as raised:
        run_task(Call(sample_task.refuse), AMPLE)

    assert (raised.value.code, raised.value.detail) == ("odd_node", "Node 7 is odd.")


def test_bug_is_an_internal_error_with_its_traceback_in_the_log(caplog):
    with pytest.raises(OnnxfitError, match="ZeroDivisionError") as raised:
        run_task(Call(sample_task.divide_by_zero), AMPLE)

    assert raised.value.status == 500
    assert "in divide_by_zero" in caplog.text


def test_crash_is_named_even_while_a_fork_of_the_task_lives():
    with pytest.raises(TaskDied, match="SIGKILL"):
        run_task(Call(sample_task.crash_beside_a_fork), AMPLE)


def test_output_is_bounded_keeps_its_start_and_the_crash_and_never_comes_raw(caplog, capfd):
    with pytest.raises(TaskDied, match="Segmentation fault"):
        run_task(Call(sample_task.print_much_and_crash), AMPLE)

    for expected in ("to stdout", "to stderr", "UserWarning: a warning", "left out", "in print_much_and_crash"):
        assert expected in caplog.text
    assert len(caplog.text) < 300_000
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("action", [sample_task.hang, sample_task.spin])
def test_task_without_progress_is_ended_and_shows_where_it_stood(action, caplog):
    with pytest.raises(TaskDied, match="ONNXFIT_HANG_SECONDS") as raised:
        run_task(Call(action), replace(AMPLE, hang_seconds=1))

    assert raised.value.code == "hung"
    assert "most recent call first" in caplog.text


def test_task_that_stops_within_a_message_is_ended():
    child = Child(ReportingCall(sample_task.stop_within_a_message), replace(AMPLE, hang_seconds=1))
    with child, pytest.raises(TaskDied, match="no progress"):
        eventually(child.poll)


def test_ticks_and_a_working_subprocess_are_signs_of_life():
    assert run_task(Call(sample_task.work_in_silence, seconds=4), replace(AMPLE, hang_seconds=3)) == "done"


def test_time_limit_is_named():
    with pytest.raises(TaskDied, match="ONNXFIT_TASK_SECONDS"):
        run_task(Call(sample_task.hang), Limits(0.1, 2**40, "ONNXFIT_TASK"))


def test_memory_limit_covers_subprocesses_and_is_named():
    with pytest.raises(TaskDied, match="ONNXFIT_TASK_MEMORY"):
        run_task(Call(sample_task.hoard), Limits(60, 150_000_000, "ONNXFIT_TASK"))


def test_reports_from_before_a_limit_was_passed_still_arrive(tmp_path):
    task = ReportingCall(sample_task.checkpoint_until_stopped, folder=tmp_path)
    reports = []
    with Child(task, replace(AMPLE, seconds=0.3)) as child:
        eventually(lambda: list(tmp_path.iterdir()))
        time.sleep(1)  # as when the supervisor is busy with the store
        with pytest.raises(TaskDied, match="time limit"):
            reports.extend(iter(child.poll, ...))

    assert [report.checkpoint.read_text() for report in reports] == ["first", "second"]


def test_task_hands_over_each_checkpoint_and_stops_on_request(tmp_path):
    with Child(ReportingCall(sample_task.checkpoint_until_stopped, folder=tmp_path), AMPLE) as child:
        reports = [eventually(child.poll), eventually(child.poll)]
        child.request_stop()
        assert eventually(child.poll) == Returned("stopped")

    assert [report.checkpoint.read_text() for report in reports] == ["first", "second"]


def test_subprocesses_end_with_their_task():
    assert_all_end(run_task(Call(sample_task.start_subprocesses), AMPLE))


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere it ends once the native call returns")
def test_task_and_its_subprocesses_die_with_their_supervisor(pytestconfig, tmp_path):
    (told := tmp_path / "pids").touch()
    arguments = f"Call(hang_in_native_code, pids={str(told)!r}), Limits(None, 2**40, '')"
    imports = (
        "from onnxfit.processes.child import *; from tests.calls import *; from tests.processes.sample_task import *"
    )
    supervise = f"{imports}; run_task({arguments})"
    variables = os.environ | {"PYTHONPATH": str(pytestconfig.rootpath)}
    with subprocess.Popen([sys.executable, "-c", supervise], env=variables) as parent:
        pids = [int(pid) for pid in eventually(told.read_text).split()]
        parent.kill()

    assert len(pids) == 2
    assert_all_end(pids)
