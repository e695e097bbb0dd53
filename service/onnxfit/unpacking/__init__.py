"""The limit on what a compressed upload may unpack to."""

from onnxfit.errors import TooLarge

ENTRY_BYTES = 512  # the least that an archive's entry counts for, so that empty ones cannot go on for ever


def check_unpacked_size(size: int, most_bytes: int, what: str) -> None:
    """`size` is what is known so far, so a reader can ask again as it goes."""
    if size > most_bytes:
        raise TooLarge(
            f"{what} unpacks to more than {most_bytes:,} bytes, the limit that ONNXFIT_MAX_UNPACKED_SIZE sets."
        )
