"""Runs requests in threads, with a bounded queue, and hands their text to the event loop."""

import asyncio
import logging
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from transformers import set_seed

from codetune.encode.chat.messages import Message
from codetune.errors import CodetuneError
from codetune.inference.answers import Answer, Backend, answer
from codetune.inference.generator import Generator
from codetune.inference.prompts import Code, Prompt, Prompter
from codetune.inference.sampling import Sampling
from codetune.serve.context import Retrieval

log = logging.getLogger(__name__)

MOST_WAITING = 8
AT_ONCE_WITH_A_BACKEND = 16
_USUAL_CONTEXT = 4096  # For a model that states none.


class BusyError(Exception):
    """The queue is full."""


@dataclass(frozen=True)
class Question:
    content: Code | list[Message]
    sampling: Sampling
    stop: list[str]


@dataclass(frozen=True)
class Done:
    answer: Answer
    prompt_tokens: int


class Engine:
    def __init__(
        self,
        generator: Generator,
        backend: Backend,
        suffix: bool | None = None,
        retrieval: Retrieval | None = None,
    ) -> None:
        self._retrieval = retrieval
        self.generator = generator
        self._backend = backend
        self._prompter = Prompter(generator)
        self._context = generator.files.context or _USUAL_CONTEXT
        at_once = 1 if backend is generator else AT_ONCE_WITH_A_BACKEND
        self._threads = ThreadPoolExecutor(at_once)
        self._places = at_once + MOST_WAITING
        self._takes_suffix = self._prompter.takes_suffix(suffix)
        self._has_told = False

    async def run(self, question: Question, closed: Coroutine[Any, Any, None]) -> AsyncGenerator[str | Done]:
        """Yield the answer's pieces, and then all of it. It stops as soon as `closed` returns, or nobody reads on."""
        if not self._places:
            closed.close()
            raise BusyError
        self._places -= 1
        loop = asyncio.get_running_loop()
        queue = asyncio.Queue[str | None]()
        is_dropped = threading.Event()

        def send(text: str) -> bool:
            if text:
                with suppress(RuntimeError):  # The server has stopped.
                    loop.call_soon_threadsafe(queue.put_nowait, text)
            return is_dropped.is_set()

        work = loop.run_in_executor(self._threads, self._answer, question, send)
        watch = asyncio.create_task(closed)
        for future in (work, watch):
            future.add_done_callback(lambda _: queue.put_nowait(None))
        try:
            while text := await queue.get():
                yield text
            if work.done():
                yield work.result()
        finally:
            is_dropped.set()
            work.cancel()
            watch.cancel()
            self._places += 1

    def _answer(self, question: Question, send: Callable[[str], bool]) -> Done:
        prompt = self._prompt(question)
        room = self._context - len(prompt.request.ids)
        sampling = replace(
            question.sampling, max_new_tokens=min(question.sampling.max_new_tokens, max(room, 1))
        )
        if self._backend is self.generator:
            set_seed(sampling.seed)
        return Done(
            answer(self._prompter, self._backend, prompt, sampling, question.stop, send),
            len(prompt.request.ids),
        )

    def _prompt(self, question: Question) -> Prompt:
        if not isinstance(question.content, Code):
            if self.generator.tokenizer.chat_template is None:
                raise CodetuneError("This model has no chat template. Send code to /v1/completions.")
            prompt = self._prompter.chat(question.content)
            count = len(prompt.request.ids)
            if count >= self._context:
                raise CodetuneError(
                    f"The messages have {count:,} tokens, and the model has {self._context:,} positions. Send fewer."
                )
            return prompt
        code = question.content
        if self._retrieval:
            code = self._retrieval.added_to(code, self._prompter)
        if not self._takes_suffix:
            code = replace(code, suffix=None)
        prompt = self._prompter.code(
            code, self._context - min(question.sampling.max_new_tokens, self._context // 2)
        )
        if question.content.suffix and not prompt.sees_suffix and not self._has_told:
            self._has_told = True
            log.warning("This model does not fill in the middle, so it sees only the text before the cursor.")
        return prompt
