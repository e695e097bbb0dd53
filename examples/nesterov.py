"""onnxcustom's forward-backward tutorial: a scikit-learn network, trained anew by SGD with Nesterov momentum."""

import argparse
from pathlib import Path

import numpy as np
from _models import SEED_NOTE, TUTORIAL_SPEC, tutorial_data, tutorial_network, weights_of
from _service import service
from skl2onnx import to_onnx

from onnxfit.drawing.plot import Panel, Series, plot_svg

EPOCHS = 100
SPEC = TUTORIAL_SPEC | {
    "losses": [{"kind": "mse", "weight": 0.5}],
    "optimizer": {"kind": "sgd", "learning_rate": 1e-4, "momentum": 0.9, "nesterov": True},
    "epochs": EPOCHS,
}
PENALTIES = {"plain": {}, "elastic penalty": {"l2": 1e-4, "mode": "decay"}}
PUBLISHED = {"plain": "3,399 to 0.088", "elastic penalty": "3,121 to 0.101"}


def main(folder: Path) -> None:
    features, target = tutorial_data()
    network = tutorial_network(features, target, EPOCHS)
    losses, weights = {}, {}
    with service() as client:
        model = client.upload_model(to_onnx(network, features[:1]))
        dataset = client.upload_dataset((features, target))
        for run, penalty in PENALTIES.items():
            fitted = client.fit(model, dataset, penalty=penalty, **SPEC)
            losses[run], weights[run] = fitted.curves["train/loss"].value, weights_of(fitted.model)

    print(f"\n{'Trainable weights':32}{'norm, plain':>12}{'with penalty':>14}")
    for name in (each.name for each in model.weights if each.trainable):
        plain, penalised = (weights[run][name] for run in PENALTIES)
        print(f"  {name:15}{plain.shape!s:15}{np.linalg.norm(plain):12.3f}{np.linalg.norm(penalised):14.3f}")

    print("\nHalf the mean squared error, from the first epoch to the last:")
    for run, curve in losses.items():
        print(f"  {run:17}{curve[0]:,.0f} to {curve[-1]:.3f}   published: {PUBLISHED[run]}")
    print(SEED_NOTE)

    curves = {f"onnxfit, {run}": curve for run, curve in losses.items()}
    curves["scikit-learn, from its own start and rate"] = network.loss_curve_
    series = [Series(name, np.arange(1, len(curve) + 1), np.array(curve)) for name, curve in curves.items()]
    plot = plot_svg("SGD with Nesterov momentum", "epoch", [Panel("Half the mean squared error", series)])
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "losses.svg").write_text(plot, encoding="utf-8")
    print(f"\nThe curves, beside scikit-learn's: {folder / 'losses.svg'}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out/nesterov"), help="for the plot (default: %(default)s)")
    main(parser.parse_args().out)
