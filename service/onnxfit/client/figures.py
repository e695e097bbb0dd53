"""How a score is written for people."""


def figure(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.4g}"
