"""Fine-tunes MiniLM with `transformers`, padding each batch to its longest row. Prints its time and its losses.

Usage: python -m benchmarks.first_job.encoder.with_transformers RECIPE_JSON OUTPUT_FOLDER
"""

import csv
import json
import sys
import time
from pathlib import Path

import torch
from torch.nn import functional
from transformers import BertModel, PreTrainedTokenizerFast


class Classifier(torch.nn.Module):
    """A linear layer on the mean of the real tokens. It has no dropout, since the ONNX file has none."""

    def __init__(self, encoder_folder, head_weight):
        super().__init__()
        no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        self.encoder = BertModel.from_pretrained(encoder_folder, add_pooling_layer=False, **no_dropout)
        self.weight = torch.nn.Parameter(torch.tensor(head_weight))
        self.bias = torch.nn.Parameter(torch.zeros(len(head_weight)))

    def forward(self, **inputs):
        kept = inputs["attention_mask"][..., None]
        pooled = (self.encoder(**inputs).last_hidden_state * kept).sum(1) / kept.sum(1)
        return functional.linear(pooled, self.weight, self.bias)


class Rows:
    def __init__(self, path, tokenizer, classes):
        with Path(path).open(newline="", encoding="utf-8") as file:
            rows = list(csv.DictReader(file))
        self.tokenizer = tokenizer
        self.tokens = tokenizer([row["text"] for row in rows], truncation=True)
        self.labels = torch.tensor([classes.index(row["label"]) for row in rows])

    def batches(self, order, size):
        for start in range(0, len(order), size):
            rows = order[start : start + size]
            picked = {name: [values[row] for row in rows] for name, values in self.tokens.items()}
            yield self.tokenizer.pad(picked, return_tensors="pt"), self.labels[rows]


@torch.inference_mode()
def validate(model, rows, size):
    model.eval()
    batches = rows.batches(range(len(rows.labels)), size)
    losses = [functional.cross_entropy(model(**inputs), labels, reduction="sum") for inputs, labels in batches]
    return float(sum(losses)) / len(rows.labels)


def fine_tune(recipe, output):
    model, size = Classifier(recipe["encoder"], recipe["head"]), recipe["batch_size"]
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_file=recipe["tokenizer"], pad_token="[PAD]", model_max_length=recipe["max_length"]
    )
    training, validation = (Rows(recipe[part], tokenizer, recipe["classes"]) for part in ("training", "validation"))
    optimizer = torch.optim.AdamW(model.parameters(), recipe["rate"], fused=True)  # as the library's `Trainer` has it

    losses = {"before": validate(model, validation, size), "train": [], "validation": []}
    for order in recipe["orders"]:
        model.train()
        total = 0.0
        for inputs, labels in training.batches(order, size):
            loss = functional.cross_entropy(model(**inputs), labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            total += loss.item() * len(labels)
        losses["train"].append(total / len(order))
        losses["validation"].append(validate(model, validation, size))

    model.encoder.save_pretrained(output)
    torch.save({"weight": model.weight, "bias": model.bias}, output / "head.pt")
    return losses


if __name__ == "__main__":
    given = json.loads(Path(sys.argv[1]).read_text())
    started = time.perf_counter()
    reached = fine_tune(given, Path(sys.argv[2]))
    print(json.dumps({"seconds": time.perf_counter() - started, **reached}))
