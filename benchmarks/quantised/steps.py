"""The time of a training step, on a quantised file against its float form. They take turns, on one thread."""

import numpy as np

from benchmarks._harness import run_job
from benchmarks._real_models import MiniLM
from benchmarks.quantised import models
from benchmarks.quantised.decoder import LAST_LAYER, LORA

ALLOWED_RATIO = 1.5


def cases(folder):
    """Each has a name, the two files, their data, and the job's settings."""
    random = np.random.default_rng(0)
    pictures = random.standard_normal((16 * 32, 3, models.SIDE, models.SIDE), np.float32)
    data = {"image": pictures, "target": random.integers(0, 10, len(pictures))}
    yield "ResNet-18, int8", models.resnet(folder), data, {"batch_size": 32, "absent_classes": "forget"}
    losses = [{"kind": "mse", "output": MiniLM.output}]
    yield "MiniLM, int8", models.minilm(folder), MiniLM().data(16 * 16, 64), {"batch_size": 16, "losses": losses}
    text = random.integers(0, 40000, (8 * 4, 65))
    data = {"input_ids": text[:, :-1], "attention_mask": np.ones_like(text[:, 1:]), "target": text[:, 1:]}
    lora = LORA | {"merge": False}  # so that both files do the same sums. Merged, the float one is slower.
    settings = {
        "batch_size": 4,
        "lora": lora,
        "freeze": LAST_LAYER,
        "losses": [{"output": "logits"}],
        "absent_classes": "forget",
    }
    yield "SmolLM2, 4 bits, LoRA", models.decoder(folder), data, settings


def seconds_of_a_step(model, data, settings, folder):
    run = run_job(model, data, folder, optimizer={"learning_rate": 1e-5}, epochs=2, **settings)
    return settings["batch_size"] / np.median(run.rows_per_second)


def steps(folder, rounds):
    ratios = []
    for name, files, data, settings in cases(folder):
        times = [[seconds_of_a_step(model, data, settings, folder) for model in files] for _ in range(rounds)]
        floats, small = np.median(times, axis=0)
        ratios.append(small / floats)
        print(f"{name}: {1000 * small:.0f} ms against {1000 * floats:.0f} ms as floats, {ratios[-1]:.2f}x", flush=True)
    return max(ratios) <= ALLOWED_RATIO
