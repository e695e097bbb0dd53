"""The calls into torch that only a GPU's job makes, as far as they run without one."""

import contextlib
import io
import warnings
import weakref
from unittest.mock import MagicMock, create_autospec

import pytest
import torch

from onnxfit.cpp.code_cache import CodeCache
from onnxfit.training.compiling.loading import load
from onnxfit.training.compiling.request import CONSTANTS, WRAPPER
from onnxfit.training.cuda import gpu

CPU = torch.device("cpu", 0)
WAITED = "called a synchronizing CUDA operation"  # torch's own words


def test_a_step_of_triton_kernels_is_loaded_with_its_constants(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))  # loading sets it
    torch.save({"factor": torch.tensor(3)}, constants := io.BytesIO())
    entry = {WRAPPER: b"factor = None\ncall = lambda given: [factor * given[0]]", CONSTANTS: constants.getvalue()}

    assert load(entry, CodeCache(tmp_path, 2**20))([torch.tensor(2)]) == [6]


@pytest.fixture
def graph(monkeypatch):
    """CUDA's graph, with torch's signatures but no effect."""
    made = create_autospec(torch.cuda.CUDAGraph, instance=True)
    for name in ("Stream", "current_stream", "graph_pool_handle", "synchronize", "empty_cache"):
        monkeypatch.setattr(torch.cuda, name, MagicMock())
    for name in ("get_sync_debug_mode", "set_sync_debug_mode", "default_generators"):
        monkeypatch.setattr(torch.cuda, name, MagicMock())
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: made)
    return made


def test_a_warm_up_objects_to_waits_and_to_draws_on_the_host(graph):
    recorder = gpu.GraphRecorder(CPU)

    assert recorder.warm_up(lambda: warnings.warn("something else", stacklevel=1)) is None
    assert "needs the host" in recorder.warm_up(lambda: warnings.warn(WAITED, stacklevel=1))
    assert "random" in recorder.warm_up(lambda: torch.rand(1))


def test_the_runs_of_a_job_share_their_streams(graph):
    for _ in range(3):
        gpu.Gpu(torch.device("cpu", 1)).recorder()

    assert torch.cuda.Stream.call_count == 2


def test_a_graph_keeps_alive_what_a_cache_drops(graph):
    cache = [torch.ones(3)]
    kept = weakref.ref(cache[0])
    replay = gpu.GraphRecorder(cache[0].device).capture(lambda: None)
    cache.clear()
    replay()

    assert kept() is not None
    graph.replay.assert_called_once()


def test_a_capture_is_ended_whatever_fails_in_it(graph):
    with pytest.raises(ZeroDivisionError):
        gpu.GraphRecorder(CPU).capture(lambda: 1 / 0)

    graph.capture_end.assert_called_once()
