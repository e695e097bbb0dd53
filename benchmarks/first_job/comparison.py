"""One line of the benchmark's table."""

import statistics
from dataclasses import dataclass


@dataclass(frozen=True)
class Comparison:
    """The seconds that onnxfit and a peer took for the same work. They took turns, once in each round."""

    work: str
    peer: str
    seconds: list[float]
    peer_seconds: list[float]
    note: str = ""  # such as the losses that both reached

    def line(self):
        speeds = [theirs / ours for ours, theirs in zip(self.seconds, self.peer_seconds, strict=True)]
        speed = statistics.median(speeds)
        cells = [
            self.work,
            f"{statistics.median(self.seconds):.3g} s",
            self.peer,
            f"{statistics.median(self.peer_seconds):.3g} s",
            f"{speed:.2f} ({min(speeds):.2f}-{max(speeds):.2f})",
            f"{1 / speed:.2f}",
            self.note,
        ]
        return f"| {' | '.join(cells)} |"


HEADER = "| work | onnxfit | peer | its time | speed over the peer | time over the peer | note |\n" + "| --- " * 7 + "|"
