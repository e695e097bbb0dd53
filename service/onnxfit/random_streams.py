"""Names the streams of random numbers that follow from a job's seed.

Each use has a stream of its own, so that a change to one does not shift the draws of another.
"""

from enum import IntEnum, unique

import numpy as np


@unique
class Stream(IntEnum):
    """Never change a number. Stored jobs repeat their splits and orders by them, and resumed ones depend on that."""

    EPOCH_ORDER = 0
    VALIDATION_SPLIT = 1
    MEASURED_ROWS = 2
    MODEL_DRAWS = 3  # dropout and the random operators
    LORA_WEIGHTS = 4
    HEAD_WEIGHTS = 6
    TRUNK_CHECK = 7
    OLD_ROWS = 8
    SOLVER_SAMPLE = 9
    OVERSAMPLING = 10
    FLOAT_COPIES = 11
    AUGMENTATION = 0x696D67


def generator(seed: int, stream: Stream, *place: int) -> np.random.Generator:
    """The generator of a stream. `place`, such as an epoch, picks one of many within it."""
    return np.random.default_rng([seed, stream, *place])


def row_generator(seed: int, epoch: int, row: int) -> np.random.Generator:
    """The generator that augments one row in one epoch, whichever batch or thread takes the row."""
    return np.random.default_rng([Stream.AUGMENTATION, row, seed, epoch])


def torch_seed(seed: int, stream: Stream, *place: int) -> int:
    """A seed that starts one of torch's generators on a stream."""
    return int(np.random.SeedSequence([seed, stream, *place]).generate_state(1)[0])
