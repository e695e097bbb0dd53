"""The actor through which the ranks and the driver talk. It imports little, so that it starts quickly."""

import asyncio
from dataclasses import dataclass

CHUNK_BYTES = 4 * 2**20
_MOST_LETTERS_WAITING = 8  # a letter may be a chunk


@dataclass(frozen=True)
class Arrived:
    """A rank's first letter."""

    host: str


@dataclass(frozen=True)
class Wanted:
    """Asks for a chunk of one of the job's files."""

    number: int
    offset: int


@dataclass(frozen=True)
class Chunk:
    """The next piece of the file that the rank's next message names."""

    content: bytes


@dataclass(frozen=True)
class Died:
    """From Ray Train's controller, in the rank's place."""

    cause: str


class Mailbox:
    """Letters stay pickled here. A rank waits for each call before its next, which keeps its letters in order."""

    def __init__(self) -> None:
        self._letters: asyncio.Queue[tuple[int, bytes]] = asyncio.Queue(_MOST_LETTERS_WAITING)
        self._answers: dict[int, asyncio.Future[bytes]] = {}
        self._should_stop = False

    async def post(self, rank: int, letter: bytes | None) -> bool:
        """Returns whether the job is to stop."""
        if letter:
            await self._letters.put((rank, letter))
        return self._should_stop

    async def ask(self, rank: int, letter: bytes) -> bytes:
        answer = self._answers[rank] = asyncio.get_running_loop().create_future()
        await self._letters.put((rank, letter))
        return await answer

    async def answer(self, rank: int, content: bytes) -> None:
        self._answers.pop(rank).set_result(content)

    async def collect(self, seconds: float, should_stop: bool) -> list[tuple[int, bytes]]:
        self._should_stop = should_stop
        try:
            async with asyncio.timeout(seconds):
                first = await self._letters.get()
        except TimeoutError:
            return []
        return [first, *(self._letters.get_nowait() for _ in range(self._letters.qsize()))]
