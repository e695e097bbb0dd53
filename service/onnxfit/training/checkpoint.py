"""A trainer's whole state, as one safetensors file. Random draws follow from the seed and the step."""

import json
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from onnxfit.errors import TrainingFailed, first_line
from onnxfit.training.loop import Trainer

FORMAT_VERSION = 1


def save(trainer: Trainer, path: Path) -> None:
    position = {
        "version": FORMAT_VERSION,
        "steps_done": trainer.steps_done,
        "rows_trained": trainer.rows_trained,
        "updates": trainer.step.updates,
        "epoch_sums": trainer.tally.sums.tolist(),
        "threads": torch.get_num_threads(),
    }
    tensors = {name: tensor.detach().cpu() for name, tensor in _tensors(trainer).items()}
    save_file(tensors, path, {"onnxfit": json.dumps(position)})


@torch.no_grad()
def restore(trainer: Trainer, path: Path) -> None:
    try:
        with safe_open(path, "pt") as file:
            position = json.loads(file.metadata()["onnxfit"])
            if position["version"] > FORMAT_VERSION:
                raise TrainingFailed(
                    "A newer onnxfit wrote this job's checkpoint. Upgrade the worker.", "bad_checkpoint"
                )
            for name, tensor in _tensors(trainer).items():
                tensor.copy_(file.get_tensor(name))
    except SafetensorError as error:
        raise TrainingFailed(f"The job's checkpoint cannot be read: {first_line(error)}", "bad_checkpoint") from error
    trainer.steps_done, trainer.rows_trained = position["steps_done"], position["rows_trained"]
    trainer.step.updates = position["updates"]
    trainer.tally.sums = np.array(position["epoch_sums"])
    torch.set_num_threads(position["threads"])  # the count changes how sums are rounded


def _tensors(trainer: Trainer) -> dict[str, Tensor]:
    tensors = {f"weight/{name}": trainer.step.module.weights[name] for name in trainer.plan.changing}
    for group in trainer.step.groups:
        tensors |= {f"{slot}/{name}": each for name, slots in group.slots.items() for slot, each in slots.items()}
        tensors |= {f"step/{name}": count for name, count in group.step_counts.items()}
    return tensors
