"""Answers one request: adds retrieved code, builds the prompt, generates, and ends a completion in time."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from transformers import set_seed

from codetune.encode.chat.messages import Message
from codetune.errors import CodetuneError
from codetune.inference.answers import Answer, Backend, answer
from codetune.inference.code import Code
from codetune.inference.endings import CompletionFilter
from codetune.inference.generator import USUAL_CONTEXT, Generator
from codetune.inference.prompts import Prompt, Prompter
from codetune.inference.sampling import Sampling
from codetune.serve.context import Retrieval
from codetune.serve.language import is_surely_python

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Question:
    content: Code | list[Message]
    sampling: Sampling
    stop: list[str]
    only_warms: bool = False  # No answer is wanted, but other files may be read into the cache.
    least_indent: int = 0
    seconds: float | None = None  # For writing, once a line is whole.
    wants_line_end: bool = True

    @property
    def is_completion(self) -> bool:
        """Tell whether this is a gap at an editor's cursor, and not a text to be continued at any length."""
        return isinstance(self.content, Code) and self.content.suffix is not None


@dataclass(frozen=True)
class Done:
    answer: Answer
    context: int  # The most tokens of a prompt.
    prompt_tokens: int = 0
    reading_seconds: float = 0.0  # Up to the first token.
    writing_seconds: float = 0.0


class Answerer:
    def __init__(
        self,
        generator: Generator,
        backend: Backend,
        suffix: bool | None = None,
        retrieval: Retrieval | None = None,
        prompt_tokens: int | None = None,
    ) -> None:
        self.generator = generator
        self.is_in_process = backend is generator
        self._backend = backend
        self._retrieval = retrieval
        self._prompter = Prompter(generator)
        self._context = generator.files.context or USUAL_CONTEXT
        self._completion_room = min(prompt_tokens or self._context, self._context)
        self._takes_suffix = self._prompter.takes_suffix(suffix)
        self._has_told = False

    def nothing(self) -> Done:
        return Done(Answer("", "", 0, is_cut_short=False, fault=None), self._completion_room)

    def answer(self, question: Question, send: Callable[[str], bool]) -> Done:
        """`send` gets each piece of the text, and stops the answer by returning True."""
        if question.only_warms:
            return self._warm(question)
        started = time.monotonic()
        prompt = self._prompt(question)
        room = max(self._context - len(prompt.request.ids), 1)
        sampling = replace(question.sampling, max_new_tokens=min(question.sampling.max_new_tokens, room))
        if self.is_in_process and sampling.temperature:
            set_seed(sampling.seed)
        ending = None
        if isinstance(question.content, Code) and question.is_completion:
            ending = CompletionFilter(question.content, question.least_indent, question.seconds)
        pieces: list[str] = []
        times: list[float] = []

        def on_text(text: str) -> bool:
            times.append(time.monotonic())
            pieces.append(ending.feed(text) if ending else text)
            return send(pieces[-1]) or bool(ending and ending.is_over)

        result = answer(self._prompter, self._backend, prompt, sampling, question.stop, on_text)
        if ending:
            is_cut_short = result.is_cut_short and not ending.is_over
            rest = ending.finish(is_cut_short)
            pieces.append(rest if question.wants_line_end else rest.rstrip("\r\n"))
            send(pieces[-1])
            result = replace(result, text="".join(pieces), is_cut_short=is_cut_short)
        first_token = times[1]  # The first call comes before the model is asked.
        return Done(
            result,
            self._completion_room if ending else self._context,
            len(prompt.request.ids),
            first_token - started,
            time.monotonic() - first_token,
        )

    def _warm(self, question: Question) -> Done:
        """Read the other files ahead, if they leave so much room that the next prompt will open with them all."""
        if isinstance(question.content, Code) and question.content.others:
            prompt = self._prompt(question)
            if not prompt.is_shortened and len(prompt.request.ids) <= self._completion_room // 3:
                self._backend.stream(prompt.request, Sampling(max_new_tokens=1), lambda text: True)
        return self.nothing()

    def _prompt(self, question: Question) -> Prompt:
        if not isinstance(question.content, Code):
            return self._chat_prompt(question.content)
        code = question.content
        if self._retrieval:
            code = self._retrieval.added_to(code, self._prompter)
        is_python = self.generator.traits.spy and is_surely_python(code)
        if not self._takes_suffix:
            code = replace(code, suffix=None)
        room = self._context - min(question.sampling.max_new_tokens, self._context // 2)
        if question.is_completion:
            room = min(room, self._completion_room)
        prompt = self._prompter.code(code, room, spy=is_python)
        if question.content.suffix and not prompt.sees_suffix and not self._has_told:
            self._has_told = True
            log.warning("This model does not fill in the middle, so it sees only the text before the cursor.")
        return prompt

    def _chat_prompt(self, messages: list[Message]) -> Prompt:
        if self.generator.tokenizer.chat_template is None:
            raise CodetuneError("This model has no chat template. Send code to /v1/completions.")
        prompt = self._prompter.chat(messages)
        count = len(prompt.request.ids)
        if count >= self._context:
            raise CodetuneError(
                f"The messages have {count:,} tokens, and the model has {self._context:,} positions. Send fewer."
            )
        return prompt
