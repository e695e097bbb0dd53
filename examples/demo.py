"""Retrain a scikit-learn network, of which only the ONNX file is left, on data that has drifted."""

import argparse
import sys
from pathlib import Path

import numpy as np
from _service import ServiceError, retrain, service
from skl2onnx import to_onnx
from sklearn.neural_network import MLPRegressor

ROWS = 4000
OLD_EFFECTS = np.array([1.0, -0.5, 0.8, 0.0, 0.3, -1.0])
NEW_EFFECTS = np.array([0.4, -0.5, 1.2, 0.7, 0.3, -0.6])
NOISE = 0.1


def observe(effects: np.ndarray, random: np.random.Generator) -> dict[str, np.ndarray]:
    """Rows whose target is linear in the features, plus one interaction and noise."""
    features = random.normal(size=(ROWS, len(effects)))
    target = features @ effects + 0.5 * features[:, 0] * features[:, 1] + random.normal(scale=NOISE, size=ROWS)
    return {"X": features.astype(np.float32), "target": target.astype(np.float32)}


def fit_and_export(columns: dict[str, np.ndarray]) -> bytes:
    network = MLPRegressor(hidden_layer_sizes=(32, 32), learning_rate_init=0.01, random_state=0)
    network.fit(columns["X"], columns["target"])
    return to_onnx(network, columns["X"][:1]).SerializeToString()


def main(folder: Path) -> None:
    random = np.random.default_rng(0)
    print("Fitting a scikit-learn MLPRegressor on old data, and saving it as ONNX.")
    model = fit_and_export(observe(OLD_EFFECTS, random))
    new_data = observe(NEW_EFFECTS, random)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.onnx").write_bytes(model)
    np.savez(folder / "data.npz", **new_data)

    with service() as client:
        print(f"The data has drifted. Retraining the file on {ROWS} new rows at {client.base_url}")
        job, retrained = retrain(client, model, new_data, epochs=30, validation={"fraction": 0.2})
    (folder / "retrained.onnx").write_bytes(retrained)

    print(f"\nMean squared error on held-out rows, by onnxruntime (noise alone gives {NOISE**2:.4f}):")
    print(f"  before  {job['result']['before']['loss']:.4f}")
    print(f"  after   {job['result']['after']['loss']:.4f}")
    print(f"\nOld model        {folder / 'model.onnx'}")
    print(f"New data         {folder / 'data.npz'}")
    print(f"Retrained model  {folder / 'retrained.onnx'}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--out", type=Path, default=Path("out/demo"), help="folder for the files (default: %(default)s)"
    )
    try:
        main(parser.parse_args().out)
    except ServiceError as error:
        sys.exit(str(error))
