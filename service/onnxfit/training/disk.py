"""Disk space: how much a job needs beyond what its plan has taken, and arrays that live in files."""

import math
import os
import shutil
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np

from onnxfit.errors import StorageFull
from onnxfit.graph.stored import Array
from onnxfit.planning.plan import Plan
from onnxfit.spec import Lbfgs
from onnxfit.training.optim.rules import rule_for


def require_room(plan: Plan, scratch: Path, checkpoints_to_come: int = 2) -> None:
    """Raise `StorageFull` unless the disk has room for the job to finish.

    A checkpoint is written while the one before it still exists. The result is written beside the last
    checkpoint, and so is each fold's model, beside the result.
    """
    checkpoint, model = checkpoint_bytes(plan), plan.source.path.stat().st_size
    model_copies = 2 if plan.folds else 1
    with_result = max(0, checkpoints_to_come - 1) * checkpoint + model_copies * model
    needed = max(checkpoints_to_come * checkpoint, with_result)
    if needed > shutil.disk_usage(scratch).free:
        raise StorageFull(
            f"The job needs {math.ceil(needed / 1e6):,} MB of disk for its checkpoints and its result, and "
            "less is free. Delete models, datasets or jobs, or add space. Training fewer weights (`freeze`, `lora`), "
            "or with `sgd`, needs less."
        )


def checkpoint_bytes(plan: Plan) -> int:
    """Estimate a checkpoint's size: the weights that change, the optimizer's state, and the best weights."""
    stored, spec = plan.program.stored, plan.spec
    # Half precision is trained as float32.
    sizes = {name: math.prod(stored[name].shape) * max(stored[name].dtype.itemsize, 4) for name in plan.changing}
    if isinstance(spec.optimizer, Lbfgs):
        return 3 * sum(sizes.values())  # with their coordinates, which are doubles
    keeps_best = spec.back_off or (plan.validation and (spec.early_stopping or spec.keep_best))
    state = sum(len(rule_for(group.optimizer).slots()) * sizes[name] for group in plan.groups for name in group.weights)
    weight_copies = 2 if keeps_best else 1
    return weight_copies * sum(sizes.values()) + state


def mapped_array(shape: tuple[int, ...], dtype: np.dtype[Any], scratch: Path) -> Array | None:
    """Allocate an array in a temporary file that is deleted with it. Returns None if the disk lacks room."""
    try:
        with TemporaryFile(dir=scratch) as file:
            if hasattr(os, "posix_fallocate"):  # a write to a mapped file on a full disk would kill the process
                os.posix_fallocate(file.fileno(), 0, math.prod(shape) * dtype.itemsize)
            return np.asarray(np.memmap(file, dtype, "r+", shape=shape))
    except OSError:
        return None
