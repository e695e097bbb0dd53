"""What a job's `precision` asks of a GPU."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from onnxfit.errors import TrainingFailed


def require_precision(device: torch.device, precision: str) -> None:
    """Refuse bf16 on a GPU before compute capability 8, where torch would emulate it slowly or fail in a step."""
    if device.type == "cuda" and precision == "bf16" and not torch.cuda.is_bf16_supported(including_emulation=False):
        name = torch.cuda.get_device_name(device)
        raise TrainingFailed(
            f"This GPU ({name}) has no bf16. Set `precision` to fp16 or fp32.", "unsupported_precision"
        )


def allow_tf32(wanted: bool) -> None:
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = wanted


@contextmanager
def training_in(device: torch.device, precision: str) -> Iterator[None]:
    """Allow TF32 if the job asks for it. That holds only within this, so checks against onnxruntime never use it."""
    allow_tf32(device.type == "cuda" and precision == "tf32")
    try:
        yield
    finally:
        allow_tf32(False)
