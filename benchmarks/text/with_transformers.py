"""Fine-tunes a tagger with transformers' `Trainer`, set up as in its guide to token classification.

Usage: python -m benchmarks.text.with_transformers RECIPE_JSON
"""

import json
import sys
from pathlib import Path

from seqeval.metrics import f1_score
from transformers import (
    AutoModelForTokenClassification,
    AutoTokenizer,
    DataCollatorForTokenClassification,
    Trainer,
    TrainingArguments,
)

IGNORED = -100


def labelled(row, tokenizer, tags):
    """Tokenise a sentence, and give each word's tag to its first token."""
    tokens = tokenizer(row["words"], is_split_into_words=True, truncation=True)
    words = tokens.word_ids()
    is_first = [word is not None and word != before for word, before in zip(words, [None, *words], strict=False)]
    labels = [tags.index(row["tags"][word]) if first else IGNORED for word, first in zip(words, is_first, strict=True)]
    return {**tokens, "labels": labels}


def fine_tune(recipe):
    tags = sorted({tag for row in recipe["training"] + recipe["validation"] for tag in row["tags"]})
    tokenizer = AutoTokenizer.from_pretrained(recipe["model"])
    model = AutoModelForTokenClassification.from_pretrained(recipe["model"], id2label=dict(enumerate(tags)))

    def named(classes, labels):
        return [[tags[each] for each in row[kept]] for row, kept in zip(classes, labels != IGNORED, strict=True)]

    def metrics(found):
        labels = found.label_ids
        return {"f1": f1_score(named(labels, labels), named(found.predictions.argmax(axis=-1), labels))}

    arguments = TrainingArguments(
        output_dir=recipe["output"],
        num_train_epochs=recipe["epochs"],
        per_device_train_batch_size=recipe["batch_size"],
        per_device_eval_batch_size=recipe["batch_size"],
        learning_rate=recipe["rate"],
        weight_decay=0.01,
        eval_strategy="epoch",
        save_strategy="no",
        report_to="none",
    )
    trainer = Trainer(
        model,
        arguments,
        data_collator=DataCollatorForTokenClassification(tokenizer),
        train_dataset=[labelled(row, tokenizer, tags) for row in recipe["training"]],
        eval_dataset=[labelled(row, tokenizer, tags) for row in recipe["validation"]],
        compute_metrics=metrics,
    )
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    fine_tune(json.loads(Path(sys.argv[1]).read_text()))
