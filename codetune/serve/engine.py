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
        self._warming = threading.Event()  # Setting it stops the reading ahead.
        self._newest: dict[str, Future[Done]] = {}  # The last completion that each editor has asked for.

    async def run(
        self, question: Question, editor: str, closed: Coroutine[Any, Any, None]
    ) -> AsyncGenerator[str | Done]:
        """Yield the pieces of an answer's text, and then a `Done` with all of it.

        The work stops once `closed` returns, which means that the client has gone, or once nobody reads on.
        A completion that is still waiting gets an empty answer when the same editor asks for another.
        """
        is_waited_for = question.is_completion and not question.only_warms
        has_replaced = False
        if is_waited_for and editor in self._newest:
            has_replaced = self._newest[editor].cancel()  # This fails if that job has started.
        if self._free_places <= 0 and not has_replaced:
            closed.close()
            raise BusyError
        self._free_places -= 1
        loop = asyncio.get_running_loop()
        queue = asyncio.Queue[str | None]()  # None says that the work has ended or the client has gone.
        is_dropped = threading.Event()
        self._warming.set()  # Any new request goes before reading ahead.
        if question.only_warms:
            self._warming = is_dropped

        def send(text: str) -> bool:
            if text:
                with suppress(RuntimeError):  # The server has stopped.
                    loop.call_soon_threadsafe(queue.put_nowait, text)
            return is_dropped.is_set()

        job = self._threads.submit(self.answerer.answer, question, send)
        # A job that only warms can be replaced too, but it never takes the place of another.
        if is_waited_for or (question.is_completion and editor not in self._newest):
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
