"""Lists the devices that a worker can train on."""

from pathlib import Path

import torch


def run(scratch: Path) -> list[str]:
    return ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
