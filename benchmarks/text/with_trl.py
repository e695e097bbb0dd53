"""The peer of `chat.py`: TRL's SFTTrainer with a LoRA adapter, as its own guide sets one up, in float32 on the CPU.

Its arguments are the pretrained model, a folder with `training.jsonl` and `validation.jsonl`, and the settings as JSON.
It merges the adapter, and saves the model into that folder as `trl`.
"""

import json
import sys
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer


def main(pretrained, folder, rank, alpha, rate, batch_size, accumulation, epochs):
    train, held = (
        Dataset.from_list([json.loads(line) for line in (folder / f"{name}.jsonl").read_text().splitlines()])
        for name in ("training", "validation")
    )
    settings = SFTConfig(
        folder / "trl-checkpoints",
        model_init_kwargs={"dtype": torch.float32},
        use_cpu=True,
        bf16=False,
        learning_rate=rate,
        num_train_epochs=epochs,
        per_device_train_batch_size=batch_size,
        per_device_eval_batch_size=batch_size,
        gradient_accumulation_steps=accumulation,
        eval_strategy="epoch",
        report_to="none",
        disable_tqdm=True,
    )
    lora = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", r=rank, lora_alpha=alpha)
    trainer = SFTTrainer(pretrained, settings, train_dataset=train, eval_dataset=held, peft_config=lora)
    trainer.train()
    trainer.model.merge_and_unload().save_pretrained(folder / "trl")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), **json.loads(sys.argv[3]))
