"""The compiler's process, on a GPU that is made up: `python made_up_gpu.py FOLDER`.

Inductor and Triton do all their work, down to machine code. Only the loading of that code onto a device is left out.
"""

import runpy
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

A100 = SimpleNamespace(
    name="NVIDIA A100",
    gcnArchName="NVIDIA A100",
    major=8,
    minor=0,
    multi_processor_count=108,
    regs_per_multiprocessor=65_536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=40 * 2**30,
    L2_cache_size=40 * 2**20,
    shared_memory_per_block=49_152,
    shared_memory_per_block_optin=166_912,
    shared_memory_per_multiprocessor=167_936,
)


class OnTheHost(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = {name: "cpu" if name == "device" else each for name, each in (kwargs or {}).items()}
        return function(*args, **kwargs)


def make_up_a_gpu():
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_properties": A100,
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
        "set_rng_state": None,
        "_exchange_device": 0,
        "_maybe_exchange_device": 0,
        "_lazy_init": None,
    }
    for name, answer in answers.items():
        patch.object(torch.cuda, name, lambda *_, answer=answer, **__: answer).start()
    target = GPUTarget("cuda", 10 * A100.major + A100.minor, A100.warp_size)
    triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: target))

    # Inductor must find the GPU when it is imported.
    from torch._inductor.fx_passes.joint_graph import UniformValueConstantFolder
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    def fold_constants(folder):
        with OnTheHost():  # it computes with real numbers
            return fold(folder)

    fold = UniformValueConstantFolder.run
    patch.object(UniformValueConstantFolder, "run", fold_constants).start()
    patch.object(CachingAutotuner, "precompile", lambda kernel, *_, **__: kernel._precompile_worker()).start()
    patch("torch._inductor.runtime.triton_helpers.set_driver_to_gpu").start()
    patch("torch._subclasses.fake_tensor.init_gpu_context").start()
    patch("torch._subclasses.FakeTensorMode.avoid_device_init", True).start()  # fake tensors ask no driver


if __name__ == "__main__":
    make_up_a_gpu()
    runpy.run_module("onnxfit.training.compiling", run_name="__main__")
