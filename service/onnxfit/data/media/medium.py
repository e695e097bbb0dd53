"""Describes a kind of file that an archive can hold as a dataset's rows."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Medium:
    """Images or audio: how their files are recognised, and what messages call them."""

    kind: str  # of the stored column, and its usual name
    noun: str  # for one file
    suffix: re.Pattern[str]
    signature: re.Pattern[bytes]  # of a file's first bytes
    layouts: str  # tells a user how to give such files their targets

    @property
    def plural(self) -> str:
        return f"{self.noun}s"

    def has_suffix(self, name: str) -> bool:
        return bool(self.suffix.search(name))

    def without_suffix(self, name: str) -> str:
        return self.suffix.sub("", name)
