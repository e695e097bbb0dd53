"""The answer where a graph cannot be made."""

from onnxfit.errors import InvalidInput


class NotExportable(InvalidInput):
    code = "not_exportable"

    def __init__(self, reason: str, code: str | None = None) -> None:
        # An error that has crossed from a child process comes with its code, and is a whole sentence already.
        super().__init__(reason if code else f"This graph cannot be made: {reason.rstrip('.')}.", code)
