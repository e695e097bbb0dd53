"""How often a job with no settings hands back a model that is worse on untouched rows: `never_worse.py [--jobs N]`.

Each job draws a dataset, a scikit-learn model, a drift and a number of new rows from its seed. The model is fitted on
old rows, retrained on the new ones, and scored by onnxruntime on rows that neither saw. All of the data is honest, so
any refusal is a false one. It fails on any refusal, or if over 1% of the results are worse.
"""

import argparse
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from _harness import run_job
from skl2onnx import to_onnx
from sklearn import datasets
from sklearn.base import clone
from sklearn.linear_model import Lasso, LogisticRegression, Ridge
from sklearn.metrics import r2_score
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from onnxfit.errors import OnnxfitError
from onnxfit.graph.onnxruntime import open_session

ROWS = (20, 30, 50, 100, 200, 500, 1000, 3000)
WORSE, SHARE_ALLOWED = 0.03, 0.01


def curved(seed):
    return datasets.make_friedman1(8000, noise=1.0, random_state=seed)


def straight(seed):
    return datasets.make_regression(8000, 15, n_informative=6, noise=60, bias=40, random_state=seed)


def heavy_tailed(seed):
    random = np.random.default_rng(seed)
    x = random.lognormal(sigma=0.6, size=(8000, 6)) * [1, 10, 100, 0.1, 5, 1000]
    return x, (x / x.std(0)) @ random.normal(size=6) + random.standard_t(3, 8000)


def blobs(seed):
    return datasets.make_classification(8000, 16, n_informative=8, n_classes=4, flip_y=0.05, random_state=seed)


def rare(seed):
    return datasets.make_classification(8000, 10, n_informative=5, weights=[0.9], flip_y=0.03, random_state=seed)


def moons(seed):
    return datasets.make_moons(8000, noise=0.3, random_state=seed)


def bundled(load):
    return lambda seed: load(return_X_y=True)


REGRESSIONS = {
    "curved": curved,
    "straight": straight,
    "heavy_tailed": heavy_tailed,
    "diabetes": bundled(datasets.load_diabetes),
}
CLASSIFICATIONS = {
    "blobs": blobs,
    "rare": rare,
    "moons": moons,
    "cancer": bundled(datasets.load_breast_cancer),
    "digits": bundled(datasets.load_digits),
    "wine": bundled(datasets.load_wine),
}
REGRESSORS = {
    "ridge": Ridge(),
    "lasso": Lasso(0.1),
    "network": MLPRegressor(hidden_layer_sizes=(32, 16), learning_rate_init=0.01, max_iter=100, random_state=0),
}
CLASSIFIERS = {
    "logistic": LogisticRegression(max_iter=500),
    "balanced": LogisticRegression(max_iter=500, class_weight="balanced"),
    "network": MLPClassifier((32,), learning_rate_init=0.01, max_iter=100, random_state=0),
}


def drifted(kind, x, y, is_regression, random):
    """The rows as they are after the drift."""
    some = random.random(x.shape[1]) < 0.5
    if kind == "gauge":
        return x * np.where(some, random.uniform(1.05, 1.5), 1), y
    if kind == "offset":
        return x + some * x.std(0) * random.normal(0, 0.7, x.shape[1]), y
    if kind == "noise":
        return x + x.std(0) * random.normal(0, 0.5, x.shape), y
    if kind == "rule":
        feature = x[:, random.choice(np.flatnonzero(x.std(0)))]
        if is_regression:
            return x, y * random.uniform(1, 1.5) + 0.5 * y.std() * (feature - feature.mean()) / feature.std()
        return x, np.where(feature > np.quantile(feature, 0.8), 0, y)
    return x, y


def score(model, x, y, is_regression):
    predicted = open_session(model).run(None, {"X": np.float32(x)})[0].reshape(-1)
    return r2_score(y, predicted) if is_regression else np.mean(predicted == y)


def one_job(seed, folder):
    """What it was, and the scores of the upload, of onnxfit's model (None if refused) and of a refit."""
    random = np.random.default_rng(seed)
    name = random.choice([*REGRESSIONS, *CLASSIFICATIONS])
    is_regression = name in REGRESSIONS
    x, y = (REGRESSIONS | CLASSIFICATIONS)[name](seed)
    kind, estimator = list((REGRESSORS if is_regression else CLASSIFIERS).items())[random.integers(3)]
    if random.random() < 0.7:
        kind, estimator = f"scaled {kind}", make_pipeline(StandardScaler(), estimator)
    drift = random.choice(["none", "none", "none", "gauge", "offset", "noise", "rule"])
    order, third = random.permutation(len(x)), len(x) // 3
    old, new, test = order[: min(third, 1000)], order[third:-third][: random.choice(ROWS)], order[-third:]

    def exported(rows, targets):
        return to_onnx(clone(estimator).fit(rows, targets), np.float32(rows[:1])).SerializeToString()

    (folder / "old.onnx").write_bytes(upload := exported(x[old], y[old]))
    x, y = drifted(drift, x, y, is_regression, random)
    job = {"what": f"{seed:4} {name}, {kind}, {len(new)} rows, drift: {drift}", "drifted": drift != "none"}
    job["old"] = score(upload, x[test], y[test], is_regression)
    job["refit"] = score(exported(x[new], y[new]), x[test], y[test], is_regression) if len(set(y[new])) > 1 else 0
    start = time.perf_counter()
    try:
        run = run_job(folder / "old.onnx", {"X": x[new], "target": y[new]}, folder, checked=True)
    except OnnxfitError as refusal:
        return job | {"ours": None, "note": f"REFUSED {refusal.code}: {refusal.detail}"}
    job |= {"seconds": time.perf_counter() - start, "kept": run.result.kept_original}
    note = "kept" if job["kept"] else f"rate {run.spec.optimizer.learning_rate:g}, {run.spec.epochs} epochs"
    return job | {"ours": score(run.model, x[test], y[test], is_regression), "note": f"{job['seconds']:.1f} s, {note}"}


def summarise(jobs):
    """Print the counts, and say whether they meet the targets."""
    done = [job for job in jobs if job["ours"] is not None]
    worse = sum(job["ours"] < job["old"] - WORSE for job in done)
    print(f"{len(jobs)} jobs: {len(jobs) - len(done)} refused, {worse} worse than the upload by more than {WORSE}")
    print(f"The largest loss is {max(job['old'] - job['ours'] for job in done):.3f}.")
    for title, group in (("No drift", False), ("Drift", True)):
        part = [job for job in done if job["drifted"] == group]
        # One hopeless model's R² would swamp a mean.
        means = {key: np.mean([max(job[key], 0) for job in part]) for key in ("old", "ours", "refit")}
        scores = "upload {old:.3f}, onnxfit {ours:.3f}, refit {refit:.3f}".format(**means)
        print(f"{title}: {len(part)} jobs, {sum(job['kept'] for job in part)} kept the original. Mean score: {scores}")
    print(f"A job takes a median of {np.median([job['seconds'] for job in done]):.1f} s.")
    return len(done) == len(jobs) and worse <= SHARE_ALLOWED * len(jobs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=400)
    parser.add_argument("--first-seed", type=int, default=11_000)
    given = parser.parse_args()
    torch.set_num_threads(1)
    jobs = []
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        for seed in range(given.first_seed, given.first_seed + given.jobs):
            jobs.append(job := one_job(seed, Path(folder)))
            ours = "-" if job["ours"] is None else f"{job['ours']:.3f}"
            print(
                f"{job['what']:64} {job['old']:7.3f} to {ours:>6}, refit {job['refit']:6.3f}  {job['note']}", flush=True
            )
    sys.exit(0 if summarise(jobs) else 1)


if __name__ == "__main__":
    main()
