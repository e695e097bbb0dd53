"""How near a learning rate of `auto` comes to the best rate of a grid: `auto_rate.py [FOLDER]`.

FOLDER has a subfolder for each case, with `model.onnx` and `data.npz`. Without it, a few scikit-learn models are made.
Each rate of the grid runs with the schedule that `auto` uses.
"""

import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
from _harness import run_job
from skl2onnx import to_onnx
from sklearn.neural_network import MLPClassifier, MLPRegressor

from onnxfit.errors import InvalidInput, TrainingFailed
from onnxfit.schemas.tasks import InspectModel

GRID = [1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3, 1.0]
FLOOR = 1e-12  # a loss can round to exactly 0
SPEC = {"epochs": 30, "batch_size": 16, "compile": "off", "metrics": [], "validation": None}


def made_cases():
    random = np.random.default_rng(0)
    x = random.standard_normal((400, 10), np.float32)
    for width in (8, 32, 128):
        old, new = (np.tanh(x @ random.standard_normal((10, 3), np.float32)) for _ in range(2))
        for estimator, rule in ((MLPRegressor, lambda y: y.sum(1)), (MLPClassifier, lambda y: y.argmax(1))):
            with warnings.catch_warnings(action="ignore"):
                fitted = estimator(hidden_layer_sizes=[width], max_iter=50, random_state=0).fit(x, rule(old))
            yield f"{estimator.__name__} of {width}", to_onnx(fitted, x[:1]), {"X": x, "target": rule(new)}


def stored_cases(folder, scratch):
    for path in sorted(folder.glob("*/model.onnx")):
        side_files = {each.name: each for each in path.parent.glob("*.data")}
        if InspectModel(path, side_files, scratch).run().description.trainable:
            yield path.parent.name, path, dict(np.load(path.with_name("data.npz")))


def final_loss(model, data, scratch, **spec):
    try:
        return run_job(model, data, scratch, **SPEC, **spec).result.after.loss
    except (TrainingFailed, InvalidInput):
        return np.inf


def main():
    ratios = []
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        for case, model, data in stored_cases(Path(sys.argv[1]), scratch) if sys.argv[1:] else made_cases():
            auto = run_job(model, data, scratch, **SPEC)
            schedule = auto.spec.schedule.model_dump()
            grid = {
                rate: final_loss(model, data, scratch, optimizer={"learning_rate": rate}, schedule=schedule)
                for rate in GRID
            }
            best, loss = min(grid, key=grid.get), auto.result.after.loss
            ratios.append(max(loss, FLOOR) / max(grid[best], FLOOR))
            chosen = f"auto {auto.spec.optimizer.learning_rate:<7g} {loss:<9.3g}"
            print(f"{case:30} {chosen} grid {best:<6g} {grid[best]:<9.3g} {ratios[-1]:.3g}x", flush=True)
    low, median, high = np.percentile(ratios, [25, 50, 75])
    spread = f"median {median:.2f} (quartiles {low:.2f} and {high:.3g})"
    print(f"auto's final loss over the grid's best, on {len(ratios)} cases: {spread}")


if __name__ == "__main__":
    main()
