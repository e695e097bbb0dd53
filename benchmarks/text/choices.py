"""Prints what an onnxfit job chose, so that a peer can do the same work. No job lists its rows, so it plans it again.

Usage: python -m benchmarks.text.choices JOB_JSON MODEL_FOLDER DATA
"""

import json
import sys
import tempfile
from pathlib import Path

from onnxfit.planning.planner import make_plan
from onnxfit.schemas.companions import COMPANIONS
from onnxfit.schemas.tasks import InspectModel, ReadDataset
from onnxfit.spec import JobSpec


def choices(spec, model, data, scratch):
    companions = {name: model / each.path for name, each in COMPANIONS.items() if (model / each.path).exists()}
    files = companions | {
        spec.model_id: InspectModel(model / "onnx/model.onnx", {}, scratch, companions=companions).run().path,
        spec.dataset_id: ReadDataset(data, data.name, scratch).run().path,
    }
    plan = make_plan(spec, files, scratch)
    if plan.validation is None:
        sys.exit("The job held no rows out, so a peer has none to validate on. Give it more rows.")
    return {
        "training": plan.train.rows.tolist(),
        "validation": plan.validation.rows.tolist(),
        "rows": plan.train.dataset.rows,
        "batch_size": plan.length.rows_per_step,
        "epochs": plan.length.steps / plan.length.steps_per_epoch,
    }


if __name__ == "__main__":
    job, model_folder, data_file = map(Path, sys.argv[1:])
    resolved = JobSpec.model_validate(json.loads(job.read_text())["spec"])
    with tempfile.TemporaryDirectory() as temporary:
        print(json.dumps(choices(resolved, model_folder, data_file, Path(temporary))))
