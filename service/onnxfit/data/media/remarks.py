"""Collects the files that an upload warns of, so that each cause gets one warning which names them."""

from onnxfit.errors import listed
from onnxfit.schemas.descriptions import Notice

_MOST_NAMED = 5


class Remarks:
    """The warnings of one upload, in the order in which their causes were first met."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, str], dict[str, None]] = {}

    def add(self, code: str, sentence: str, *names: str) -> None:
        """Name some files under a warning. Its `sentence` has `{}` for their number, and the names follow it."""
        if names:
            self._names.setdefault((code, sentence), {}).update(dict.fromkeys(names))

    def leave_out(self, code: str, which: str, *paths: str) -> None:
        self.add(code, f"Left out: {{}} of the archive's files, which {which}", *paths)

    def take(self, other: "Remarks") -> None:
        """Add the warnings that were collected apart, while it was open whether they would apply."""
        for (code, sentence), names in other._names.items():
            self.add(code, sentence, *names)

    def detail_of(self, code: str) -> str:
        return " ".join(notice.detail for notice in self.notices() if notice.code == code)

    def notices(self) -> list[Notice]:
        notices = []
        for (code, sentence), names in self._names.items():
            counted = sentence.replace("{}", f"{len(names):,}", 1)
            notices.append(Notice(code=code, detail=f"{counted}: {listed((n[:300] for n in names), _MOST_NAMED)}."))
        return notices
