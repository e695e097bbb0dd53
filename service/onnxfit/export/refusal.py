"""The error for a graph that cannot be exported."""

from onnxfit.errors import InvalidInput


class NotExportable(InvalidInput):
    """A graph cannot be made for this job. `reason` is a clause that says why."""

    code = "not_exportable"

    def __init__(self, reason: str, code: str | None = None) -> None:
        # An error that has crossed from a child process comes with its code, and is a whole sentence already.
        if not code:
            reason = f"This graph cannot be made: {reason.rstrip('.')}."
        super().__init__(reason, code)
