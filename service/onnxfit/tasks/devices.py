"""Lists the devices that a worker can train on."""

import torch


def run() -> list[str]:
    return ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
