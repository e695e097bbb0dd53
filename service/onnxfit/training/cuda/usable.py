"""Which of this machine's GPUs torch can compute on, and why it cannot on the others."""

import os
import re
import warnings

import torch

from onnxfit.errors import first_line
from onnxfit.schemas.job_protocol import Gpus

Capability = tuple[int, int]

# As in `sm_86`, `sm_90a` and `compute_120`. AMD's names do not match.
_ARCHITECTURE = re.compile(r"(sm|compute)_(\d+)(\d)([af]?)")
_TOO_OLD = "driver on your system is too old"
_DRIVER_FAULTS = (_TOO_OLD, "driver initialization failed", "CUDA unknown error", "Unexpected error from cudaGetDevice")


def find_gpus() -> Gpus:
    """List the usable GPUs, and the unusable ones with their reasons.

    Where there are any, this starts CUDA, which a process that is forked afterwards cannot use.
    """
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return Gpus()
    with warnings.catch_warnings(action="ignore"):  # they say at length what is worked out here
        # torch counts through NVML, which also lists the GPUs of a driver that CUDA refuses.
        names = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
        try:
            torch.cuda.init()
        except Exception as error:
            # NVML may fail with the driver, as after an upgrade without a restart, and then it lists none.
            if not names and any(fault in str(error) for fault in _DRIVER_FAULTS):
                names = ["cuda:0"]
            return Gpus(unusable=dict.fromkeys(names, _why_cuda_does_not_start(error)))
    reasons = {name: _why_unusable(index) for index, name in enumerate(names)}
    return Gpus(
        usable=[name for name, reason in reasons.items() if not reason],
        unusable={name: reason for name, reason in reasons.items() if reason},
    )


def _why_cuda_does_not_start(error: Exception) -> str:
    if _TOO_OLD in str(error):  # torch's own text gives the driver's version as a bare number, among links
        return (
            f"the NVIDIA driver is too old for torch {torch.__version__}, which needs CUDA {torch.version.cuda}. "
            "Update the driver, or install a torch that is built for an older CUDA"
        )
    cuda_error = re.search(r"Error \d+: .*", str(error))  # torch puts a guess of its own before it
    cause = cuda_error[0] if cuda_error else first_line(error)
    return f"CUDA does not start: {cause.rstrip('.')}"


def _why_unusable(index: int) -> str | None:
    try:
        name, capability = torch.cuda.get_device_name(index), torch.cuda.get_device_capability(index)
    except Exception as error:
        return f"CUDA cannot open it: {first_line(error).rstrip('.')}"
    built_for = [match for match in map(_ARCHITECTURE.fullmatch, torch.cuda.get_arch_list()) if match]
    if not built_for or any(_runs_on(each, capability) for each in built_for):
        return None
    versions = ", ".join(dict.fromkeys(f"{each[2]}.{each[3]}" for each in built_for))
    return (
        f"this GPU ({name}) has compute capability {capability[0]}.{capability[1]}, and torch {torch.__version__} has "
        f"code only for {versions}. Install a torch that is built for it"
    )


def _runs_on(architecture: re.Match[str], capability: Capability) -> bool:
    """Whether code that was built for this architecture runs on a GPU of this compute capability."""
    kind, major, minor, suffix = architecture.groups()
    built_for = int(major), int(minor)
    if suffix == "a":  # it uses instructions of that one chip
        return capability == built_for
    if kind == "compute" and not suffix:  # the driver compiles it for any later GPU
        return capability >= built_for
    return capability >= built_for and capability[0] == built_for[0]
