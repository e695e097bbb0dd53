"""The room that a job needs on the disk, beyond what its plan has taken already."""

import math
import shutil
from pathlib import Path

from onnxfit.errors import StorageFull
from onnxfit.planning.plan import Plan
from onnxfit.spec import Lbfgs
from onnxfit.training.optim.rules import rule_for


def require_room(plan: Plan, scratch: Path, checkpoints_to_come: int = 2) -> None:
    """Raise `StorageFull` unless the job can end on this disk.

    A checkpoint is written while the one before it still stands. The result is written, and opened beside the last one.
    So is each fold's model, while the result stands.
    """
    checkpoint, model = checkpoint_bytes(plan), plan.source.stat().st_size
    with_result = max(0, checkpoints_to_come - 1) * checkpoint + (4 if plan.folds else 2) * model
    needed = max(checkpoints_to_come * checkpoint, with_result)
    if needed > shutil.disk_usage(scratch).free:
        raise StorageFull(
            f"The job needs {math.ceil((needed + model) / 1e6):,} MB of disk for its checkpoints and its result, and "
            "less is free. Delete models, datasets or jobs, or add space. Training fewer weights (`freeze`, `lora`), "
            "or with `sgd`, needs less."
        )


def checkpoint_bytes(plan: Plan) -> int:
    """The weights that change, the optimizer's state, and the best weights so far."""
    stored, spec = plan.program.stored, plan.spec
    # Half precision is trained as float32.
    sizes = {name: math.prod(stored[name].shape) * max(stored[name].dtype.itemsize, 4) for name in plan.changing}
    if isinstance(spec.optimizer, Lbfgs):
        return 3 * sum(sizes.values())  # with their coordinates, which are doubles
    keeps_best = spec.back_off or (plan.validation and (spec.early_stopping or spec.keep_best))
    state = sum(len(rule_for(group.optimizer).slots()) * sizes[name] for group in plan.groups for name in group.weights)
    return (2 if keeps_best else 1) * sum(sizes.values()) + state
