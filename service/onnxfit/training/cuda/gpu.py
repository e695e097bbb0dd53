"""All that training asks of CUDA itself: streams, capture and memory. Tests put a stand-in here."""

import gc
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from onnxfit.graph.stored import Array
from onnxfit.runtime.values import from_numpy
from onnxfit.torch_internals.cuda import stop_allocating_to_pool

Work = Callable[[], None]

# After a capture that CUDA has refused, torch's allocators may still point at the graph, so it is never freed.
_BROKEN_GRAPHS: list[torch.cuda.CUDAGraph] = []


@cache
def _stream_for(purpose: str, device: torch.device) -> torch.cuda.Stream:
    """The device's one stream for this purpose.

    All of a job's trials and folds share it, as torch keeps free memory and cuBLAS's workspaces for each stream.
    """
    return torch.cuda.Stream(device)


class Gpu:
    """One CUDA device: its memory, and uploads to it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._copies = _stream_for("copies", device)

    def free_bytes(self) -> int:
        """The memory that torch could still use, including what it has cached."""
        unused = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + unused

    def peak_bytes(self) -> int:
        return torch.cuda.max_memory_allocated(self.device)

    def wait(self) -> None:
        torch.cuda.synchronize(self.device)

    def release_unused(self) -> None:
        gc.collect()
        self.wait()
        torch.cuda.empty_cache()

    def start_upload(self, arrays: list[Array]) -> list[Tensor]:
        """Start copying arrays to the device, beside the steps under way. Call `await_uploads` before using them."""
        with torch.cuda.stream(self._copies):
            # torch keeps a pinned block from reuse until the copy out of it has ended.
            tensors = [from_numpy(each).pin_memory().to(self.device, non_blocking=True) for each in arrays]
        for each in tensors:
            each.record_stream(torch.cuda.current_stream(self.device))
        return tensors

    def await_uploads(self) -> None:
        """Have later kernels wait for the uploads. The host does not wait."""
        torch.cuda.current_stream(self.device).wait_stream(self._copies)

    def recorder(self) -> "GraphRecorder":
        return GraphRecorder(self.device)


def gpu_for(device: torch.device) -> Gpu | None:
    return Gpu(device) if device.type == "cuda" else None


class GraphRecorder:
    """Captures CUDA graphs that share one pool of memory.

    That is sound if none of them leaves a result in the pool, and all are freed together.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = _stream_for("steps", device)
        self._pool = torch.cuda.graph_pool_handle()

    def warm_up(self, work: Work) -> str | None:
        """Do the work on the stream that will capture it. Returns why a graph could not repeat it, or None."""
        main_stream = torch.cuda.current_stream(self.device)
        host_random_state = torch.get_rng_state()
        debug_mode = torch.cuda.get_sync_debug_mode()
        self._stream.wait_stream(main_stream)
        with warnings.catch_warnings(record=True) as caught, torch.cuda.stream(self._stream):
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")  # an error would end a real step half way
            try:
                work()
            finally:
                torch.cuda.set_sync_debug_mode(debug_mode)
                main_stream.wait_stream(self._stream)
        if any("called a synchronizing" in str(warning.message) for warning in caught):
            return "the model needs the host in the middle of a step"
        if not torch.equal(host_random_state, torch.get_rng_state()):
            return "the model draws random numbers on the host"
        return None

    def capture(self, work: Work) -> Work:
        """Capture the work without running it, and return the function that replays it.

        After a failure, no graph of this recorder may run again.
        """
        gc.collect()  # to free an older graph during a capture would break it
        torch.cuda.synchronize(self.device)
        torch.cuda.empty_cache()
        graph = torch.cuda.CUDAGraph()
        # `torch.cuda.graph` would leave the capturing stream as the current one after a failure.
        with torch.cuda.stream(self._stream):
            try:
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                work()
            finally:
                self._end_capture(graph)
        return _ReplayableGraph(graph, tensors_on(self.device))

    def _end_capture(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            _BROKEN_GRAPHS.append(graph)
            stop_allocating_to_pool(self.device, self._pool)
            # The generator may still take a capture to be under way, and refuse to draw. A copy of its state does not.
            generator = torch.cuda.default_generators[self.device.index]
            generator.graphsafe_set_state(generator.clone_state())
            with suppress(RuntimeError):  # CUDA may report the failure once more, at the next launch
                torch.ones(1, device=self.device)
            raise


@dataclass(frozen=True)
class _ReplayableGraph:
    """A captured graph, with the tensors that it may read."""

    graph: torch.cuda.CUDAGraph
    # A graph holds bare addresses, some of them of constants that the runtime's caches drop when shapes change.
    kept_alive: list[Tensor]

    def __call__(self) -> None:
        self.graph.replay()


def tensors_on(device: torch.device) -> list[Tensor]:
    """Every tensor on this device that Python holds."""
    return [each for each in gc.get_objects() if type(each) is Tensor and each.device == device]
