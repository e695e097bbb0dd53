"""Text jobs with no settings, beside the usual tools: `python -m benchmarks.text PART ...`. Needs the `slow` extra.

`PART --help` shows a part's own arguments. A part fails if it misses a target.
"""

import argparse
import sys
from importlib import import_module

PARTS = ("retrieval", "tagging", "chat")  # each is a module with `main()`, which reads the remaining arguments


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    part = parser.parse_args(sys.argv[1:2]).part
    del sys.argv[1]
    return import_module(f"benchmarks.text.{part}").main()


if __name__ == "__main__":
    sys.exit(main())
