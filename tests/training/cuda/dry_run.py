"""Takes models' steps on fake CUDA tensors: `python -m tests.training.cuda.dry_run FOLDER`.

Each folder in FOLDER has a `model.onnx` and a `data.npz`, and may have a `case.json` with `loss` and `output`.
"""

import json
import sys
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from onnxfit.errors import InvalidInput, first_line
from onnxfit.planning.planner import make_plan
from onnxfit.runtime.values import on_device
from onnxfit.spec import JobSpec
from onnxfit.training.cuda.steps import AutogradStep
from onnxfit.training.objective.module import build_module
from onnxfit.training.step.step import Step
from tests.jobs import Bench
from tests.training.cuda.fake_cuda import CUDA, fake_cuda

VARIANTS = {
    "adamw, clipped": {"optimizer": {"kind": "adamw"}, "clip_norm": 1, "clip_value": 1},
    "adam, fp16": {"optimizer": {"kind": "adam", "amsgrad": True}, "precision": "fp16"},
    "sgd, bf16": {"optimizer": {"kind": "sgd", "momentum": 0.9}, "precision": "bf16", "penalty": {"l2": 0.1}},
    "rmsprop, accumulated": {
        "optimizer": {"kind": "rmsprop"},
        "accumulation": 2,
        "penalty": {"l1": 0.1, "mode": "decay"},
    },
    "adagrad": {"optimizer": {"kind": "adagrad"}},
    "adam, sparse": {"optimizer": {"kind": "adam", "sparse": True}, "clip_norm": 1},
}


def upload(bench, model, data):
    return {"model_id": bench.model_id(model), "dataset_id": bench.dataset_id(data)}


def plan_for(bench, ids, spec):
    spec = JobSpec.model_validate(ids | {"batch_size": 4, "optimizer": {"kind": "adam"}} | spec)
    return make_plan(spec, bench.files, bench.scratch())


def dry_run(plan):
    """What would keep the step, uncompiled or as the compiler takes it, from being captured. Any other fault raises."""
    arrays, rates = plan.train.take(plan.train.rows[: plan.length.rows_per_step]), np.ones((1, len(plan.groups)))
    with fake_cuda() as watch:
        step = Step(plan, build_module(plan, CUDA))
        step.objective.network.train()
        uncompiled, batch = AutogradStep(plan, step), on_device(arrays, CUDA)
        factors, whole_factors = uncompiled.factors(rates)[0], step.factors(rates)[0]
        try:
            uncompiled.take(batch, factors)  # the first step may copy constants to the device
            watch.waits.clear()
            measures = uncompiled.take(batch, factors), step.whole(step.state(), batch, whole_factors)[0]
        except Exception:
            if reads := [each for each in watch.waits[-1:] if "from the host" not in each]:
                return reads
            raise
        assert all(each.device == CUDA for each in (*measures, *step.state()))
        if any(isinstance(each, np.ndarray) for each in batch):
            return ["a part of each batch stays on the host"]
        return list(dict.fromkeys(watch.waits))


def check_folder(folder, bench):
    """Yields a variant, its outcome and the details."""
    case = json.loads((folder / "case.json").read_text()) if (folder / "case.json").exists() else {}
    losses = {"losses": [{"kind": case["loss"], "output": case["output"]}]} if case.get("loss") else {}
    ids = upload(bench, folder / "model.onnx", folder / "data.npz")
    for name, spec in VARIANTS.items():
        try:
            waits = dry_run(plan_for(bench, ids, losses | spec))
        except InvalidInput as refusal:  # such as `sparse` for a model with no table
            yield name, "refused", refusal.detail
        except Exception as error:
            yield name, "failed", first_line(error)
        else:
            yield name, "waits" if waits else "capturable", "; ".join(waits)


def main(root):
    totals = Counter()
    for model in sorted(root.glob("*/model.onnx")):
        with TemporaryDirectory() as scratch:
            for variant, outcome, detail in check_folder(model.parent, Bench(Path(scratch), Path(scratch))):
                totals[outcome] += 1
                print(f"{model.parent.name:32} {variant:22} {outcome:11} {detail}", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in totals.items()))
    return totals["failed"] > 0 or not totals


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
