"""What the names of a transformer's inputs and outputs mean, by the customs of its exporters."""

import re
from collections.abc import Iterable

INPUT_IDS = "input_ids"
POSITION_IDS = "position_ids"
ATTENTION_MASK = "attention_mask"
USE_CACHE_BRANCH = "use_cache_branch"  # of a merged decoder: false for a prompt, and true for the tokens after it

# TensorFlow's exporter may add a signature's name before, and ":0" after.
_OTHER_ATTENTION_MASKS = ("mask", "input_mask", "input_mask:0", "serving_default_input_mask:0")
_CACHE_INPUT = re.compile(r"past_key_values[._]|past_(key_|value_)?\d")


def attention_mask(inputs: Iterable[str]) -> str | None:
    """The input that takes a tokenizer's attention mask, which is 1 for a real token."""
    masks = [name for name in inputs if ATTENTION_MASK in name.lower() or name in _OTHER_ATTENTION_MASKS]
    # A translation model has a second mask for its decoder, and Longformer one for the tokens that see all others.
    return next((name for name in masks if "decoder" not in name and "global" not in name), None)


def is_mask(name: str) -> bool:
    """Whether an input is a mask of any kind. Such a name does not tell which value marks the padding."""
    return "mask" in name.lower()


def is_cache_input(name: str) -> bool:
    """Whether an input takes a decoder's keys or values of earlier tokens, in a layout known to start empty."""
    return bool(_CACHE_INPUT.match(name))


def cache_outputs(inputs: Iterable[str], outputs: Iterable[str]) -> dict[str, str]:
    """For each input that takes a cache, the output that renews it. Empty unless every one of them has its output."""
    renewed = {re.sub(r"^present(_key_values)?", "", name): name for name in outputs if name.startswith("present")}
    endings = {name: re.sub(r"^past(_key_values)?", "", name) for name in inputs if is_cache_input(name)}
    if not renewed.keys() >= set(endings.values()):
        return {}
    return {name: renewed[ending] for name, ending in endings.items()}


def is_decoder(inputs: Iterable[str]) -> bool:
    """Whether a model with these inputs has a decoder's cache, so that no token sees those after it."""
    return any(name.startswith("past") for name in inputs)


def without_cache_outputs(outputs: list[str]) -> list[str]:
    """The outputs other than a decoder's new cache, or all of them if there are no others."""
    return [name for name in outputs if not name.startswith("present")] or outputs
