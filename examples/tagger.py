"""Makes MiniLM a tagger of people and places, from a made-up CoNLL file, and runs the result as its callers would."""

import argparse
import json
import random
from pathlib import Path

import numpy as np
import onnxruntime
from _service import service
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
NAMES = {
    "PER": ["Ada", "Tomas Novak", "Priya Raman", "Kofi", "Ingrid Solberg", "Mei Lin", "Diego", "Hannah Weiss"],
    "LOC": ["Lisbon", "New York", "Nairobi", "Buenos Aires", "Osaka", "Cape Town", "Reykjavik", "Canada"],
}
PATTERNS = ["PER flew to LOC", "LOC is where PER met PER", "in LOC , PER found work", "PER left LOC for LOC last year"]


def write_conll(path: Path, count: int) -> None:
    """Each line has a word and its tag, and an empty line ends a sentence."""
    chance, lines = random.Random(0), []
    for pattern in chance.choices(PATTERNS, k=count):
        for part in pattern.split():
            if part in NAMES:
                first, *others = chance.choice(NAMES[part]).split()
                lines += [f"{first} B-{part}", *(f"{word} I-{part}" for word in others)]
            else:
                lines.append(f"{part} O")
        lines.append("")
    path.write_text("\n".join(lines))


def show_tags(model: Path, tokenizer: Path, words: list[str]) -> None:
    """A word's tag is that of its first token."""
    session = onnxruntime.InferenceSession(model)
    tags = json.loads(session.get_modelmeta().custom_metadata_map["onnxfit.classes"])["logits"]
    tokens = Tokenizer.from_file(str(tokenizer)).encode(words, is_pretokenized=True)
    inputs = {"input_ids": tokens.ids, "attention_mask": tokens.attention_mask, "token_type_ids": tokens.type_ids}
    ((logits,),) = session.run(["logits"], {name: np.int64([values]) for name, values in inputs.items()})
    print(*(f"{word}/{tags[logits[tokens.word_ids.index(at)].argmax()]}" for at, word in enumerate(words)))


def main(out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    write_conll(out / "sentences.conll", 240)
    folder = Path(snapshot_download(REPOSITORY, allow_patterns=["*.json", "onnx/model.onnx"]))

    with service() as client:
        fitted = client.fit(
            folder,
            out / "sentences.conll",
            head={},
            optimizer={"learning_rate": 2e-4},
            batch_size=16,
            epochs=2,
            validation={"fraction": 0.2},
        )
    fitted.save(out / "tagger.onnx")

    print(f"Entity F1 on the held-out sentences  {fitted.after['entity_f1']:.3f}")
    print("A sentence with names that it never saw:")
    show_tags(out / "tagger.onnx", folder / "tokenizer.json", ["Maria", "Kowalski", "flew", "to", "Helsinki"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out/tagger"), help="folder (default: %(default)s)")
    main(parser.parse_args().out)
