"""Scores a quantised job's present weights as a file, in onnxruntime.

The module rounds a few values to other levels than onnxruntime does, and keeps a LoRA update apart from the levels that
it must fit into. So only the file shows which epoch is best.
"""

import shutil
from pathlib import Path

from onnxfit.graph.files import StoredModel, new_folder
from onnxfit.graph.quantised.rounding import has_quantised_parts
from onnxfit.planning.examples import Examples
from onnxfit.planning.plan import Plan
from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.reference import reference_runner_for
from onnxfit.training.evaluation.scoring import Measurement, evaluate_file
from onnxfit.training.writing.values import file_values


def is_validated_as_a_file(plan: Plan) -> bool:
    """Whether the part that runs in each step is quantised. Float layers after a cached trunk are not."""
    return has_quantised_parts(plan.program)


def evaluate_as_a_file(plan: Plan, module: OnnxModule, examples: Examples, scratch: Path) -> Measurement:
    """Write the module's weights into a copy of the file, and score that. All are of the whole model."""
    folder = new_folder(scratch)
    try:
        path = plan.source.write_back(file_values(plan, module), {}, folder)
        runner = reference_runner_for(StoredModel(path, configs=plan.source.configs).open(), plan.readings)
        return evaluate_file(plan, module, runner, examples)
    finally:
        shutil.rmtree(folder)
