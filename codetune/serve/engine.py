"""Runs requests in threads, with a bounded queue, and hands their text to the event loop."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from codetune.serve.answering import Answerer, Done, Question

MOST_WAITING = 8
AT_ONCE_WITH_A_BACKEND = 16


class BusyError(Exception):
    """The queue is full."""


class Engine:
    def __init__(self, answerer: Answerer) -> None:
        self.answerer = answerer
        at_once = 1 if answerer.completer.is_in_process else AT_ONCE_WITH_A_BACKEND
        self._threads = ThreadPoolExecutor(at_once)
        self._free_places = at_once + MOST_WAITING
        self._stop_warming = threading.Event()  # Stops the job that only fills the model's cache, if any.
        self._newest: dict[str, Future[Done]] = {}  # The last completion that each editor has asked for.

    async def run(
        self, question: Question, editor: str, closed: Coroutine[Any, Any, None]
    ) -> AsyncGenerator[str | Done]:
        """Yield the pieces of an answer's text, and then a `Done` with all of it.

        The work stops once `closed` returns, which means that the client has gone, or once the caller stops iterating.
        A completion that is still waiting gets an empty answer when the same editor asks for another.
        """
        supersedes = question.is_completion and not question.only_warms
        has_replaced = False
        if supersedes and editor in self._newest:
            has_replaced = self._newest[editor].cancel()  # This fails if that job has started.
        if self._free_places <= 0 and not has_replaced:
            closed.close()
            raise BusyError
        self._free_places -= 1
        loop = asyncio.get_running_loop()
        queue = asyncio.Queue[str | None]()  # None says that the work has ended or the client has gone.
        is_dropped = threading.Event()
        self._stop_warming.set()  # Any new request matters more.
        if question.only_warms:
            self._stop_warming = is_dropped

        def send(text: str) -> bool:
            if text:
                with suppress(RuntimeError):  # The server has stopped.
                    loop.call_soon_threadsafe(queue.put_nowait, text)
            return is_dropped.is_set()

        job = self._threads.submit(self.answerer.answer, question, send)
        # Let the editor's next completion cancel this job. One that only warms never displaces another's entry.
        if supersedes or (question.is_completion and editor not in self._newest):
            self._newest[editor] = job
        work = asyncio.wrap_future(job)
        watch = asyncio.create_task(closed)
        for future in (work, watch):
            future.add_done_callback(lambda _: queue.put_nowait(None))
        try:
            while text := await queue.get():
                yield text
            if work.cancelled():
                yield self.answerer.nothing()
            elif work.done():
                yield work.result()
        finally:
            is_dropped.set()
            work.cancel()
            watch.cancel()
            self._free_places += 1
            if self._newest.get(editor) is job:
                del self._newest[editor]
