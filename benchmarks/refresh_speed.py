"""How long a refresh with no settings takes on a warm `onnxfit serve`: `refresh_speed.py [small] [logistic] [trees]`.

The time runs from the job's request to its downloaded model, with the files uploaded before. The peer is one fit on
the same rows, already in memory, with the library's defaults. The large jobs run on a tenth of the rows too. Memory
is the peak of the service's largest child, with the pages of the files that it maps.
"""

import io
import os
import statistics
import sys
import tempfile
import threading
import time
import warnings
from contextlib import suppress
from pathlib import Path

import _drift as drift
import numpy as np
import psutil
from _machine import processor
from _service import serving
from lightgbm import LGBMRegressor
from sklearn import ensemble
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import accuracy_score, r2_score
from xgboost import XGBClassifier

from onnxfit.graph.onnxruntime import open_session

SMALL = {
    "Ridge": Ridge(),
    "Logistic": LogisticRegression(),
    "XGBoost, 100 trees": XGBClassifier(max_depth=4),
    "LightGBM, 100 trees": LGBMRegressor(verbose=-1),
    "Forest, 40 trees": ensemble.RandomForestRegressor(40, min_samples_leaf=5, random_state=0),
}


def rows(count, width, seed, is_new, classifies):
    """Features that are correlated, and a target that is a curved function of them. The drift turns its slope."""
    fixed, random = np.random.default_rng(0), np.random.default_rng(seed)
    mixing = np.eye(width, dtype=np.float32) + np.float32(fixed.normal(0, 0.5 * width**-0.5, (width, width)))
    slope, change = fixed.normal(0, 2 * width**-0.5, (2, width))
    x = random.standard_normal((count, width), np.float32) @ mixing
    y = x @ np.float32(slope + 0.5 * is_new * change) + np.sin(2 * x[:, 0]) * x[:, 1] + random.logistic(0, 0.5, count)
    return x, (y > 0).astype(np.int64) if classifies else np.float32(y)


class Peak:
    """Watches the processes below the service."""

    def __init__(self, service):
        self.bytes, self._service, self._done = 0, service, threading.Event()
        self._thread = threading.Thread(target=self._watch)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self._thread.join()

    def _watch(self):
        while not self._done.wait(0.25):
            for child in self._service.process.children(recursive=True):
                with suppress(OSError, psutil.Error, IndexError):
                    status = Path(f"/proc/{child.pid}/status").read_text()
                    self.bytes = max(self.bytes, 1024 * int(status.partition("VmHWM:")[2].split()[0]))


def compare(service, name, estimator, width, count, old_rows, rounds):
    classifies = hasattr(estimator, "predict_proba")
    old, new, test = (
        rows(*each, classifies) for each in [(old_rows, width, 1, 0), (count, width, 2, 1), (20_000, width, 3, 1)]
    )
    model = drift.as_onnx(clone(estimator).fit(*old), old[0])
    np.savez(data := io.BytesIO(), X=new[0], target=new[1])
    ids = {
        f"{kind}_id": service.http.post(f"/{kind}s", files={"file": file}).raise_for_status().json()["id"]
        for kind, file in (("model", ("model.onnx", model)), ("dataset", ("data.npz", data.getvalue())))
    }
    ours, theirs, peak = [], [], 0
    for seed in range(rounds):
        time.sleep(1)
        with Peak(service) as watched:
            start = time.perf_counter()
            job = service.succeeded(service.submit(ids | {"seed": seed}))
            retrained = service.http.get(f"/jobs/{job['id']}/model").raise_for_status().content
            ours.append(time.perf_counter() - start)
        peak, start = max(peak, watched.bytes), time.perf_counter()
        refitted = clone(estimator).fit(*new)
        theirs.append(time.perf_counter() - start)
    score = accuracy_score if classifies else r2_score
    own_score = score(test[1], open_session(retrained).run(None, {"X": test[0]})[0].reshape(-1))
    own, peer = statistics.median(ours), statistics.median(theirs)
    print(
        f"{name:22} {count:9,} rows: {own:6.2f} s, one fit {peer:6.2f} s ({own / peer:.2f}x), {peak / 1e9:.2f} GB. "
        f"Scores {own_score:.3f} and {score(test[1], refitted.predict(test[0])):.3f}",
        flush=True,
    )


def main(parts):
    print(f"{processor()}, {os.cpu_count()} cores. Medians.")
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(Path(folder)) as service,
        warnings.catch_warnings(action="ignore"),
    ):
        service.succeeded(service.submit(service.tiny_spec()))
        for name, estimator in SMALL.items() if "small" in parts else ():
            compare(service, name, estimator, 20, 2000, 2000, rounds=5)
        for count in (100_000, 1_000_000):
            if "logistic" in parts:
                compare(service, "Logistic, 100 features", LogisticRegression(), 100, count, 20_000, rounds=3)
            if "trees" in parts:
                compare(
                    service,
                    "LightGBM, 500 trees",
                    LGBMRegressor(n_estimators=500, verbose=-1),
                    100,
                    count,
                    100_000,
                    rounds=1,
                )


if __name__ == "__main__":
    main(sys.argv[1:] or ["small", "logistic", "trees"])
