"""What `onnxfit train` says of a job on text, given a model's folder."""

import subprocess

import pytest

from tests.service import PROGRAM, environment
from tests.text.folders import write_job


@pytest.mark.parametrize(
    ("name", "options", "said"),
    [
        ("tagging", ["--new-head"], ["from the columns words and tags", "after entity_f1"]),
        ("completions", ["--lora"], ["from the columns prompt and completion", "on every linear layer"]),
        ("triples", [], ["with the mean of a text's tokens", "after ndcg_at_10"]),
        ("reranking", [], ["from the columns query and passage", "whole groups by query"]),
    ],
)
def test_the_report_names_the_columns_and_leads_with_the_tasks_score(service, tmp_path, name, options, said):
    quick = ["--lr", "0.01", "--epochs", "1", "--compile", "off", "--url", service.url]
    command = [PROGRAM, "train", *write_job(name, tmp_path), "-o", tmp_path / "better.onnx", *quick, *options]

    finished = subprocess.run(command, env=environment(), capture_output=True, text=True)

    assert finished.returncode == 0, finished.stderr
    assert [text for text in said if text not in " ".join(finished.stdout.split())] == []
