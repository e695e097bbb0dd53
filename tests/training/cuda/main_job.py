"""Retrains a model through a real service, as a user does: `python -m tests.training.cuda.main_job DEVICE`.

The service chooses the device itself, and must choose DEVICE.
"""

import sys
import time

import numpy as np
import onnxruntime

import onnxfit
from tests import models

JOBS = {"no settings": {}, "compiled": {"compile": "on", "optimizer": {"kind": "adam", "learning_rate": 0.01}}}
SETBACKS = {"gpu_unusable", "not_captured", "not_compiled", "not_repeatable", "kept_original"}


def error_of(model, data):
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    return float(np.mean((session.run(None, {"X": data["X"]})[0] - data["target"]) ** 2))


def faults_of(client, device, spec):
    model, unseen = models.mlp((10, 32, 32, 1)), models.regression(1000, seed=1)
    started = time.monotonic()
    fitted = client.fit(model, models.regression(4000), device="cpu" if device == "cpu" else "auto", **spec)
    job, before, after = fitted.job, error_of(model, unseen), error_of(fitted.model, unseen)
    print(f"  {job.progress.step} steps on {job.device} in {time.monotonic() - started:.0f} s")
    print(f"  mean squared error on unseen rows, by onnxruntime: {before:.4f} before, {after:.4f} after")

    faults = [f"{each.code}: {each.detail}" for each in fitted.warnings if each.code in SETBACKS]
    if not job.device.startswith(device):
        faults.append(f"It ran on {job.device}, and not on {device}.")
    if not after < before / 20:
        faults.append("It has not learned the data.")
    if spec.get("compile") == "on" and not job.progress.compiled:
        faults.append("It did not run compiled.")
    return faults


def main(device):
    failed = False
    with onnxfit.Client.local() as client:
        for name, spec in JOBS.items():
            print(f"{name}:")
            try:
                faults = faults_of(client, device, spec)
            except onnxfit.OnnxfitError as error:
                faults = [f"{error.code}: {error.detail}"]
            for fault in faults:
                print(f"  FAULT: {fault}")
                failed = True
    return failed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
