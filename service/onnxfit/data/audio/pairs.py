"""Pairs each noisy clip with its clean one, by their paths."""

import re

from onnxfit.data.audio.files import AUDIO
from onnxfit.data.media.paths import wrapper_of

NOISY, CLEAN = "noisy", "clean"  # the columns of an archive of pairs
NOISY_WORDS = ("noisy", "mixture", "mixed", "mix", "degraded", "reverberant", "reverb", "inputs", "input")
CLEAN_WORDS = ("clean", "targets", "target", "reference", "dry")


def paired_clips(paths: list[str]) -> dict[str, str]:
    """Give noisy clips their clean ones, as in `noisy/1.wav` and `clean/1.wav`, or `1_noisy.wav` and `1_clean.wav`.

    Returns nothing unless most of the clips with such paths have a partner, since the folders may be two classes.
    """
    wrapper = wrapper_of(paths)
    noisy, clean = (_by_rest_of_path(paths, wrapper, words) for words in (NOISY_WORDS, CLEAN_WORDS))
    pairs = {path: clean[rest] for rest, path in noisy.items() if rest in clean}
    if 4 * len(pairs) <= len(noisy) + len(clean):
        return {}
    return pairs


def _by_rest_of_path(paths: list[str], wrapper: str, words: tuple[str, ...]) -> dict[str, str]:
    """Index the paths that have one of the words by what is left without it."""
    word = re.compile(rf"(?<![a-z])({'|'.join(words)})(?![a-z])", re.IGNORECASE)
    found = {}
    for path in paths:
        rest, count = word.subn("", AUDIO.without_suffix(path.removeprefix(wrapper)))
        if count:
            found[re.sub(r"[-_. ]", "", rest)] = path
    return found
