"""The peer of `decoder.py`: fine-tuning with PEFT as its own examples do, up to the first step. It prints that loss.

Its arguments are the pretrained model's folder, a CSV file with a column `text`, and the settings as JSON.
"""

import csv
import json
import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer


def main(pretrained, data, batch_size, max_length, rank, alpha, rate):
    tokenizer = AutoTokenizer.from_pretrained(pretrained)
    tokenizer.pad_token = tokenizer.eos_token
    with Path(data).open(newline="", encoding="utf-8") as file:
        texts = [row["text"] for row in csv.DictReader(file)]
    rows = tokenizer(texts, truncation=True, max_length=max_length).input_ids
    batches = DataLoader([{"input_ids": ids} for ids in rows], batch_size, collate_fn=tokenizer.pad)

    # The ONNX file was exported without dropout.
    model = AutoModelForCausalLM.from_pretrained(pretrained, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
    lora = LoraConfig(task_type="CAUSAL_LM", target_modules=["c_attn"], r=rank, lora_alpha=alpha, fan_in_fan_out=True)
    model = get_peft_model(model, lora).train()
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], rate)

    batch = next(iter(batches)).convert_to_tensors("pt")
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    loss = model(**batch, labels=labels, use_cache=False).loss
    loss.backward()
    optimizer.step()
    print(loss.item(), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], **json.loads(sys.argv[3]))
