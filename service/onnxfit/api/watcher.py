"""Polls jobs on behalf of all the requests of this process that wait for one to change.

A poll is one query for all watched jobs. Clients that ask the same question about a job share one answer, so the work
grows with the number of jobs that changed, and not with the number of clients.
"""

import asyncio
import contextvars
import logging
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import sqlalchemy as sa

from onnxfit.api.http.thread_pools import ThreadPool
from onnxfit.errors import Unavailable, first_line
from onnxfit.store.db.database import Database
from onnxfit.store.db.outages import outage_of
from onnxfit.store.db.queries import not_found
from onnxfit.store.db.tables import jobs
from onnxfit.store.jobs.records import JobState, states_of

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25

Answer = TypeVar("Answer", covariant=True)


class Question(Protocol[Answer]):
    """What a client waits to learn about a job.

    Equal questions are answered once, so a question must be hashable, and nobody may modify its answer.
    """

    def answer(self, tx: sa.Connection, id: str, state: JobState) -> Answer | None:
        """Return the answer, or None if there is nothing to tell yet."""


@dataclass
class _WatchedJob:
    """The clients that wait on one job, and their open questions."""

    clients: int = 0
    asked: dict[asyncio.Future[Any], Question[Any]] = field(default_factory=dict)
    has_ended: bool = False  # as far as this process has heard
    listening: ExitStack = field(default_factory=ExitStack)


class Watcher:
    """Answers clients' questions about jobs, with one polling loop for all of them.

    It sees every project's jobs. Ask it only about a job that is known to belong to the client's project.
    """

    def __init__(self, database: Database, stopping: threading.Event, open_files: int) -> None:
        self._database = database
        self._stopping = stopping
        self._open_files = open_files
        self._clients = 0
        self._watched: dict[str, _WatchedJob] = {}
        self._thread = ThreadPool(1)
        self._polling: asyncio.Task[None] | None = None
        self._urgent = asyncio.Event()

    @contextmanager
    def watching(self, id: str) -> Iterator[None]:
        """Watch a job during the block. Enter it before first reading the job, so that an end just after is noticed."""
        if self._clients >= self._open_files // 2:
            raise Unavailable(
                f"{self._clients:,} waits and event streams are open, which is half the service's limit on open files "
                "(`ulimit -n`). Try again shortly, or poll without `wait`.",
                "too_many_waiting",
            )
        loop = asyncio.get_running_loop()
        if not (watched := self._watched.get(id)):
            watched = self._watched[id] = _WatchedJob()
            watched.listening.enter_context(
                self._database.listening(id, lambda: loop.call_soon_threadsafe(self._on_job_ended, watched))
            )
        watched.clients += 1
        self._clients += 1
        try:
            yield
        finally:
            self._clients -= 1
            watched.clients -= 1
            if not watched.clients:
                self._watched.pop(id).listening.close()

    async def ask(self, id: str, question: Question[Answer], seconds: float) -> Answer | None:
        """Wait for the answer to `question`, inside `watching`. Returns None on a timeout, or if the service stops."""
        watched = self._watched[id]
        answer = asyncio.get_running_loop().create_future()
        watched.asked[answer] = question
        if not self._polling or self._polling.done():
            self._urgent = asyncio.Event()
            # In a context of its own, or its log would name the request that happened to start it.
            self._polling = asyncio.create_task(self._keep_polling(), context=contextvars.Context())
        if watched.has_ended:
            self._urgent.set()
        try:
            await asyncio.wait([answer], timeout=seconds)
        finally:
            del watched.asked[answer]
        outcome: Answer | Exception | None = answer.result() if answer.done() else None
        if isinstance(outcome, Exception):
            raise outcome.with_traceback(None)  # it is shared, and would gather every client's frames
        return outcome

    def _on_job_ended(self, watched: _WatchedJob) -> None:
        watched.has_ended = True
        self._urgent.set()

    async def _keep_polling(self) -> None:
        now = asyncio.get_running_loop().time
        due = now() + _POLL_SECONDS
        while self._watched:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(due):
                    await self._urgent.wait()
            self._urgent.clear()
            is_due = now() >= due
            # Before the next poll is due, only the jobs that are known to have ended are read.
            await self._poll({id: job for id, job in self._watched.items() if is_due or job.has_ended})
            if is_due:
                due = now() + _POLL_SECONDS

    async def _poll(self, watched: dict[str, _WatchedJob]) -> None:
        """Hand each waiting client its answer, if there is one."""
        asked = []
        for id, job in watched.items():
            asked += [(id, answer, question) for answer, question in job.asked.items() if not answer.done()]
        questions = {(id, question) for id, _, question in asked}
        outcomes: dict[tuple[str, Question[Any]], Any] = dict.fromkeys(questions)
        if questions and not self._stopping.is_set():
            try:
                outcomes = await self._thread.run(self._answers, questions)
            except Exception as error:
                outage = outage_of(error)
                log.error("Jobs cannot be watched: %s", first_line(error), exc_info=None if outage else error)
                outcomes = dict.fromkeys(questions, outage or error)
        for id, answer, question in asked:
            outcome = outcomes.get((id, question))
            if outcome is not None or self._stopping.is_set():
                answer.set_result(outcome)

    def _answers(self, questions: set[tuple[str, Question[Any]]]) -> dict[tuple[str, Question[Any]], Any]:
        outcomes = {}
        with self._database.read() as tx:
            states = states_of(tx, list({id for id, _ in questions}))
            for id, question in questions:
                try:
                    outcome = question.answer(tx, id, states[id]) if id in states else not_found(jobs, id)
                except sa.exc.SQLAlchemyError:
                    raise
                except Exception as error:  # one job's fault must not end the others' streams
                    outcome = error
                outcomes[id, question] = outcome
        return outcomes
