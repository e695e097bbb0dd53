"""A GPU that torch cannot use is not offered, and whoever would have got it is told why."""

import os
import subprocess
from pathlib import Path

import pytest
import torch

from onnxfit.errors import InvalidInput, TrainingFailed
from onnxfit.schemas.tasks import FindGpus
from onnxfit.settings import Settings
from onnxfit.spec import JobSpec
from onnxfit.store.jobs.matching import why_waiting
from onnxfit.training.torch_setup import choose_device
from onnxfit.worker import hardware
from tests import models
from tests.service import PROGRAM, as_bytes, environment

SPEC = {"optimizer": {"kind": "sgd", "learning_rate": 0.01}, "epochs": 1}
BUILT_FOR = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]  # as on PyPI
VOLTA, HOPPER = (7, 0), (9, 0)
# In torch's own words.
TOO_OLD = "The NVIDIA driver on your system is too old (found version 12020). Please update"
MISMATCHED = (
    "Unexpected error from cudaGetDeviceCount(). Did you run some cuda functions? Error 803: unsupported driver"
)


@pytest.fixture
def plug_in(monkeypatch):
    """Gives torch GPUs of these compute capabilities. A worker then looks for them in the test's own process."""

    def plug_in(*capabilities, built_for=BUILT_FOR, failure=None):
        def start():
            if failure:
                raise RuntimeError(failure)

        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "is_available", lambda: not failure)
        monkeypatch.setattr(torch.cuda, "init", start)
        monkeypatch.setattr(torch.cuda, "set_device", lambda _: start())
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: built_for)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: f"Card {index}")
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capabilities[index])
        monkeypatch.setattr(hardware, "run_task", lambda *_: FindGpus().run())

    return plug_in


@pytest.fixture(params=["driver is too old", "compute capability 7.0", "does not start: Error 803"])
def reason(request, plug_in):
    """What must be said of the machine's one GPU."""
    if "too old" in request.param:
        plug_in(HOPPER, failure=TOO_OLD)
    elif "803" in request.param:
        plug_in(failure=MISMATCHED)  # NVML fails too, and lists no GPU
    else:
        plug_in(VOLTA)
    return request.param


def worker_with(**settings):
    return hardware.find_hardware(Settings(**settings))[0]


def spec_with(**fields):
    return JobSpec(model_id="m", dataset_id="d", **fields)


@pytest.mark.parametrize(
    ("capability", "built_for", "is_offered"),
    [
        ((6, 1), BUILT_FOR, False),
        ((7, 0), BUILT_FOR, False),
        ((7, 5), BUILT_FOR, True),
        ((8, 9), BUILT_FOR, True),
        ((12, 1), BUILT_FOR, True),
        ((13, 0), BUILT_FOR, False),
        ((13, 0), [*BUILT_FOR, "compute_120"], True),
        ((7, 0), ["sm_50", "sm_70"], True),
        ((10, 0), ["sm_100a"], True),
        ((10, 3), ["sm_100a"], False),
        ((9, 4), ["gfx942"], True),
    ],
)
def test_a_gpu_is_offered_if_torch_has_code_for_it(plug_in, capability, built_for, is_offered):
    plug_in(capability, built_for=built_for)

    assert ("cuda:0" in worker_with().capacity.devices) == is_offered


def test_a_worker_offers_only_the_cpu_and_logs_why(reason, caplog):
    capacity = worker_with().capacity

    assert (capacity.devices, capacity.cuda_replicas) == (["cpu"], 0)
    assert reason in caplog.text


@pytest.mark.parametrize("settings", [{"device": "cuda:0"}, {"worker_per_gpu": True}])
def test_a_worker_that_is_told_to_use_it_refuses_to_start(reason, settings):
    with pytest.raises(InvalidInput, match=reason):
        worker_with(**settings)


@pytest.mark.parametrize("fields", [{"device": "cuda"}, {"device": "cuda:0"}, {"device": "cuda", "replicas": 2}])
def test_a_job_that_asks_for_it_says_why_it_waits(reason, fields):
    assert reason in why_waiting(spec_with(**fields), [worker_with().capacity]).detail


def test_auto_trains_on_the_cpu_and_says_why(reason, bench):
    job = bench.train(models.mlp(), models.regression(), **SPEC)

    assert job.spec.device == "cpu"
    assert reason in job.warnings["gpu_unusable"]


def test_replicas_on_cpus_are_told_why_by_their_worker(reason):
    (warning,) = worker_with().warnings_for(spec_with(replicas=2))

    assert reason in warning.detail
    assert not worker_with().warnings_for(spec_with(replicas=2, device="cpu"))
    assert not worker_with(device="cpu").warnings_for(spec_with(replicas=2))


def test_nothing_is_said_to_a_job_that_asks_for_the_cpu_or_finds_no_gpu(plug_in, bench):
    plug_in(VOLTA)
    assert "gpu_unusable" not in bench.train(models.mlp(), models.regression(), device="cpu", **SPEC).warnings
    plug_in(failure="Found no NVIDIA driver on your system.")
    assert "gpu_unusable" not in bench.train(models.mlp(), models.regression(), **SPEC).warnings


def test_nothing_is_said_of_gpus_that_are_hidden(reason, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    assert not worker_with().capacity.unusable_gpus


def test_a_job_that_was_given_it_before_the_driver_changed_fails_with_the_reason(reason):
    with pytest.raises(TrainingFailed, match=reason) as failure:
        choose_device("auto", "cuda:0")

    assert failure.value.code == "unusable_device"


@pytest.mark.parametrize("wanted", ["auto", "cuda"])
def test_a_usable_gpu_is_found_behind_an_old_one(plug_in, wanted):
    plug_in(VOLTA, HOPPER)

    assert worker_with().capacity.devices == ["cpu", "cuda:1"]
    assert choose_device(wanted, "auto") == torch.device("cuda:1")


@pytest.mark.slow
@pytest.mark.skipif(not (torch.version.cuda or "").startswith("13"), reason="the stub is too old only for CUDA 13")
def test_the_command_line_on_a_stub_of_an_old_driver(tmp_path):
    for library in ("libcuda.so.1", "libnvidia-ml.so.1"):
        source = Path(__file__).with_name("stub_driver.c")
        subprocess.run(["gcc", "-shared", "-fPIC", source, "-o", tmp_path / library], check=True)
    (tmp_path / "model.onnx").write_bytes(as_bytes(models.mlp()))
    (tmp_path / "data.npz").write_bytes(as_bytes(models.regression()))
    (tmp_path / "two.json").write_text('{"replicas": 2}')
    variables = environment() | {"LD_LIBRARY_PATH": f"{tmp_path}:{os.environ.get('LD_LIBRARY_PATH', '')}"}
    variables.pop("CUDA_VISIBLE_DEVICES", None)

    def train(*options):
        command = [PROGRAM, "train", "model.onnx", "data.npz", "--epochs", "1", "--lr", "0.01", *options]
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        return done.returncode, " ".join((done.stdout + done.stderr).split())

    for options in ([], ["--spec", "two.json"]):
        status, said = train("-o", f"trained-{len(options)}.onnx", *options)
        assert status == 0, said
        assert "runs on the CPU. The device 'cuda:0' cannot be used: the NVIDIA driver is too old" in said
    status, said = train("-o", "never.onnx", "--device", "cuda")
    assert status != 0
    assert "the NVIDIA driver is too old" in said


@pytest.mark.gpu
def test_a_real_gpu_is_offered_and_taken(bench):
    job = bench.train(models.mlp(), models.regression(), **SPEC)

    assert FindGpus().run().usable
    assert job.spec.device == "cuda"
    assert "gpu_unusable" not in job.warnings
