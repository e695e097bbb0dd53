"""Retrain a scikit-learn network, of which only the ONNX file is left, on data that has drifted."""

import argparse
from pathlib import Path

import numpy as np
from _service import service
from skl2onnx import to_onnx
from sklearn.neural_network import MLPRegressor

ROWS = 4000
OLD_EFFECTS = np.array([1.0, -0.5, 0.8, 0.0, 0.3, -1.0])
NEW_EFFECTS = np.array([0.4, -0.5, 1.2, 0.7, 0.3, -0.6])
NOISE = 0.1


def observe(effects: np.ndarray, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Rows whose target is linear in the features, plus one interaction and noise."""
    features = random.normal(size=(ROWS, len(effects)))
    target = features @ effects + 0.5 * features[:, 0] * features[:, 1] + random.normal(scale=NOISE, size=ROWS)
    return features.astype(np.float32), target.astype(np.float32)


def write_model_and_data(folder: Path) -> None:
    random = np.random.default_rng(0)
    features, target = observe(OLD_EFFECTS, random)
    network = MLPRegressor(hidden_layer_sizes=(32, 32), learning_rate_init=0.01, random_state=0).fit(features, target)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.onnx").write_bytes(to_onnx(network, features[:1]).SerializeToString())
    header = ",".join([*(f"x{number + 1}" for number in range(len(NEW_EFFECTS))), "target"])
    np.savetxt(
        folder / "data.csv", np.column_stack(observe(NEW_EFFECTS, random)), "%.4f", ",", header=header, comments=""
    )


def main(folder: Path) -> None:
    print("Fitting a scikit-learn MLPRegressor on old data, and saving it as ONNX.")
    write_model_and_data(folder)

    print(f"The data has drifted. Retraining the file on {ROWS} new rows.")
    with service() as client:
        fitted = client.fit(folder / "model.onnx", folder / "data.csv")
    fitted.save(folder / "retrained.onnx")

    print(f"\nMean squared error on held-out rows, by onnxruntime (noise alone gives {NOISE**2:.4f}):")
    print(f"  before  {fitted.before['loss']:.4f}")
    print(f"  after   {fitted.after['loss']:.4f}")
    print(f"\nOld model        {folder / 'model.onnx'}")
    print(f"New data         {folder / 'data.csv'}")
    print(f"Retrained model  {folder / 'retrained.onnx'}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--out", type=Path, default=Path("out/demo"), help="folder for the files (default: %(default)s)"
    )
    main(parser.parse_args().out)
