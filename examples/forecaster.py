"""Trains an LSTM to forecast a week of each shop's sales, from one long CSV with made-up rows in no order."""

import argparse
import csv
from datetime import date, timedelta
from pathlib import Path

import numpy as np
from _service import service
from onnx import ModelProto, TensorProto, helper, numpy_helper

SHOPS, DAYS = ("north", "south", "harbour"), 400
LENGTH, HORIZON, HIDDEN = 14, 7, 16


def write_table(path: Path, random: np.random.Generator) -> None:
    """Sales, in thousands, follow the week and rise on the days of an offer. One shop closes for ten days."""
    rows = []
    for size, shop in enumerate(SHOPS, start=1):
        for number in range(DAYS):
            day, offer = date(2025, 1, 1) + timedelta(number), int(random.random() < 0.2)
            sales = size * (1 + 0.4 * np.sin(2 * np.pi * number / 7)) + 0.5 * offer + random.normal(0, 0.05)
            if not (shop == "harbour" and 200 <= number < 210):
                rows.append([f"{day:%d/%m/%Y}", shop, offer, round(sales, 3)])
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([["day", "shop", "offer", "sales"], *random.permutation(rows)])


def forecaster(random: np.random.Generator) -> ModelProto:
    """An untrained LSTM on two weeks of offers and sales, beside a linear layer on the coming week's offers."""
    shapes = {"W": (1, 4 * HIDDEN, 2), "R": (1, 4 * HIDDEN, HIDDEN), "B": (1, 8 * HIDDEN)}
    shapes |= {"head": (HIDDEN + HORIZON, HORIZON), "bias": (HORIZON,)}
    weights = [numpy_helper.from_array(np.float32(random.normal(0, 0.2, size)), name) for name, size in shapes.items()]
    nodes = [
        helper.make_node("Transpose", ["past"], ["steps"], perm=[1, 0, 2]),
        helper.make_node("LSTM", ["steps", "W", "R", "B"], ["", "state"], hidden_size=HIDDEN),
        helper.make_node("Flatten", ["state"], ["summary"], axis=2),
        helper.make_node("Concat", ["summary", "future_offer"], ["features"], axis=1),
        helper.make_node("Gemm", ["features", "head", "bias"], ["forecast"]),
    ]
    past = helper.make_tensor_value_info("past", TensorProto.FLOAT, ["batch", LENGTH, 2])
    offers = helper.make_tensor_value_info("future_offer", TensorProto.FLOAT, ["batch", HORIZON])
    forecast = helper.make_tensor_value_info("forecast", TensorProto.FLOAT, ["batch", HORIZON])
    graph = helper.make_graph(nodes, "forecaster", [past, offers], [forecast], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10)


def write_model_and_data(folder: Path) -> None:
    random = np.random.default_rng(0)
    folder.mkdir(parents=True, exist_ok=True)
    write_table(folder / "sales.csv", random)
    (folder / "forecaster.onnx").write_bytes(forecaster(random).SerializeToString())


def main(out: Path) -> None:
    write_model_and_data(out)

    print(f"Training on {DAYS} days of {len(SHOPS)} shops.")
    with service() as client:
        fitted = client.fit(
            out / "forecaster.onnx", out / "sales.csv", target="sales", window={"order_by": "day", "series": "shop"}
        )
    fitted.save(out / "retrained.onnx")

    print("Mean absolute error on each shop's latest days:")
    print(f"  before  {fitted.before['mae']:.3f}")
    print(f"  after  {fitted.after['mae']:.3f}")
    print(f"  repeating the last value  {fitted.result.last_value['mae']:.3f}")
    print(f"Wrote {out / 'retrained.onnx'}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out/forecaster"), help="folder (default: %(default)s)")
    main(parser.parse_args().out)
