"""Signs of life. A long phase that reports nothing calls `tick` for each piece of work, lest it be taken to hang."""

_ticks = 0


def tick() -> None:
    global _ticks
    _ticks += 1


def ticks() -> int:
    return _ticks
