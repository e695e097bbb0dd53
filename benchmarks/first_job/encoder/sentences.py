"""Real text that any installation has: the sentences of the standard library's docstrings, labelled by package."""

import ast
import re
import sysconfig
from pathlib import Path

_PACKAGES = ("asyncio", "email", "logging", "unittest")
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
_END_OF_A_SENTENCE = re.compile(r"(?<=[.?!])\s+(?=[A-Z])|\n\s*\n")
_FEWEST_WORDS = 3


def labelled_sentences():
    """Each distinct sentence, with the name of its package."""
    labels = {}
    for package in _PACKAGES:
        for path in sorted(Path(sysconfig.get_path("stdlib"), package).glob("*.py")):
            for sentence in _sentences_in(path):
                labels.setdefault(sentence, package)
    return list(labels.items())


def _sentences_in(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        docstring = ast.get_docstring(node) if isinstance(node, _DOCUMENTED) else None
        for sentence in _END_OF_A_SENTENCE.split(docstring or ""):
            words = sentence.split()
            # Tables, lists and code have no full stop.
            if len(words) >= _FEWEST_WORDS and words[-1].endswith("."):
                yield " ".join(words)
