"""Trains an LSTM on the hourly bike hires twice: from the CSV as it was published, and from windows made with pandas.

Both jobs have no settings but the target and the order, and see the first 80% of the hours. onnxruntime then scores
both on the windows of the last 20%. The table is `hour.csv` of the UCI Bike Sharing dataset.
"""

import argparse
import io
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import pandas as pd
import torch
from _harness import run_job
from onnxruntime import InferenceSession

LENGTH, TRAINING_SHARE = 24, 0.8


class Forecaster(torch.nn.Module):
    """An untrained LSTM that takes and gives the table's own units."""

    def __init__(self, features, horizon):
        super().__init__()
        self.register_buffer("mean", torch.tensor(features.mean().to_numpy(np.float32)))
        self.register_buffer("spread", torch.tensor(features.std().to_numpy(np.float32)))
        self.hires = float(features.cnt.mean()), float(features.cnt.std())
        self.lstm = torch.nn.LSTM(features.shape[1], 32, batch_first=True)
        self.head = torch.nn.Linear(32, horizon)

    def forward(self, past):
        states, _ = self.lstm((past - self.mean) / self.spread)
        return self.head(states[:, -1]) * self.hires[1] + self.hires[0]


def exported(features, horizon, seed):
    torch.manual_seed(seed)
    example, file = torch.zeros(1, LENGTH, features.shape[1]), io.BytesIO()
    names = {"input_names": ["past"], "output_names": ["hires"], "dynamic_axes": {"past": {0: "N"}, "hires": {0: "N"}}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(Forecaster(features, horizon), (example,), file, dynamo=False, **names)
    return onnx.load_from_string(file.getvalue())


def by_hand(table, horizon):
    """The windows of hours that follow each other."""
    hours = pd.to_datetime(table.dteday, format="mixed") + pd.to_timedelta(table.hr, "h")
    features, steps = table.drop(columns=["instant", "dteday"]).to_numpy(np.float32), LENGTH + horizon
    ends = np.flatnonzero(hours.diff(steps - 1) == pd.Timedelta(hours=steps - 1))
    windows = np.stack([features[end - steps + 1 : end + 1] for end in ends])
    return {"past": windows[:, :LENGTH], "target": windows[:, LENGTH:, -1]}


def rmse(model, windows):
    predicted = InferenceSession(model).run(None, {"past": windows["past"]})[0]
    return np.sqrt(np.mean((predicted - windows["target"]) ** 2))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, nargs="?", help="the CSV; without it, nothing is measured")
    parser.add_argument("--horizons", type=int, nargs="+", default=[1, 12])
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    if not arguments.table:
        print("Skipped: give the path of the bike hires' CSV.")
        return
    table, lines = pd.read_csv(arguments.table), arguments.table.read_bytes().splitlines(keepends=True)
    cut = int(TRAINING_SHARE * len(table))
    print("| horizon | seed | RMSE from the CSV | from windows made by hand | ratio | of the last value |")
    print("| --- " * 6 + "|")
    with TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "hours.csv").write_bytes(b"".join(lines[: cut + 1]))
        for horizon in arguments.horizons:
            earlier, later = by_hand(table[:cut], horizon), by_hand(table[cut:], horizon)
            last_value = np.sqrt(np.mean((later["past"][:, -1:, -1] - later["target"]) ** 2))
            for seed in range(arguments.seeds):
                model = exported(table[:cut].drop(columns=["instant", "dteday"]), horizon, seed)
                spec = {"target": "cnt", "window": {"order_by": "dteday"}}
                ours = rmse(run_job(model, folder / "hours.csv", folder, checked=True, **spec).model, later)
                theirs = rmse(run_job(model, earlier, folder, checked=True).model, later)
                print(
                    f"| {horizon} | {seed} | {ours:.1f} | {theirs:.1f} | {ours / theirs:.2f} | {last_value:.1f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
