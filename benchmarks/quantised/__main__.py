"""Quantised files beside their float forms: `python -m benchmarks.quantised PART [DATA]`. Needs the `slow` extra.

`steps` times a step. `text` takes the SMS Spam Collection, `images` a folder of MNIST, and `decoder` any text file.
A part fails if it misses its target.
"""

import argparse
import sys
from pathlib import Path


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["steps", "text", "images", "decoder"])
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, default=Path("out/quantised"), help="keeps the models")
    options = parser.parse_args()
    if options.part != "steps" and options.data is None:
        parser.error(f"{options.part} needs its data")
    options.folder.mkdir(parents=True, exist_ok=True)
    # Each part imports only what it needs, since `decoder` measures memory.
    if options.part == "steps":
        from benchmarks.quantised.steps import steps

        return steps(options.folder, options.rounds)
    if options.part == "decoder":
        from benchmarks.quantised.decoder import decoder

        return decoder(options.data, options.folder)
    from benchmarks.quantised import quality

    return getattr(quality, options.part)(options.data, options.folder, options.seed)


if __name__ == "__main__":
    sys.exit(not main())
