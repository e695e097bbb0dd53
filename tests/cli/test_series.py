"""A long table from the command line."""

import onnx

from tests.series import csv, linear, sales


def test_a_refusal_gives_the_options_and_the_report_has_the_last_value(shell):
    onnx.save(linear({"past": [6, 3]}, [2]), shell.folder / "model.onnx")
    (shell.folder / "data.csv").write_bytes(csv(sales()))
    command = ["train", "model.onnx", "data.csv", "--target", "sales", "-o", "better.onnx"]

    _, refusal = shell.run(*command, code=2)
    report, _ = shell.run(*command, "--order-by", "day", "--series", "shop")

    assert "(Here: --order-by day --series shop.)" in refusal
    assert "6 steps to predict the next 2, by day, for each shop" in report
    assert "before after last value loss" in " ".join(report.split())
