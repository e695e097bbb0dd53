"""Fine-tunes an encoder on pairs with sentence-transformers' trainer, set up as in its training overview.

Usage: python -m benchmarks.text.with_sentence_transformers RECIPE_JSON
"""

import json
import sys
from pathlib import Path

from datasets import Dataset
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss


def fine_tune(recipe):
    model = SentenceTransformer(recipe["model"])
    arguments = SentenceTransformerTrainingArguments(
        output_dir=recipe["output"],
        num_train_epochs=recipe["epochs"],
        per_device_train_batch_size=recipe["batch_size"],
        per_device_eval_batch_size=recipe["batch_size"],
        learning_rate=recipe["rate"],
        warmup_steps=0.1,  # a share of the steps
        batch_sampler="no_duplicates",
        eval_strategy="epoch",
        save_strategy="no",
        report_to="none",
    )
    training, validation = (Dataset.from_list(recipe[part]) for part in ("training", "validation"))
    loss = MultipleNegativesRankingLoss(model)
    SentenceTransformerTrainer(model, arguments, train_dataset=training, eval_dataset=validation, loss=loss).train()
    model.save_pretrained(recipe["output"], create_model_card=False)


if __name__ == "__main__":
    fine_tune(json.loads(Path(sys.argv[1]).read_text()))
