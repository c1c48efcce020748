"""Answers one request: with a completion, with the continuation of a text, or in a conversation."""

from collections.abc import Callable
from dataclasses import dataclass

from transformers import set_seed

from codetune.completion.answers import Answer, answer
from codetune.completion.code import Code
from codetune.completion.completer import NOTHING, Completer, Limits
from codetune.completion.prompts import Prompt
from codetune.encode.chat.messages import Message
from codetune.errors import CodetuneError
from codetune.retrieval.checkout import Checkout
from codetune.retrieval.index import Index


@dataclass(frozen=True)
class Question:
    content: Code | list[Message]
    limits: Limits
    only_warms: bool = False  # No answer is wanted, but other files may be read into the cache.

    @property
    def is_completion(self) -> bool:
        """Tell whether this is a gap at an editor's cursor, and not a text to be continued at any length."""
        return isinstance(self.content, Code) and self.content.suffix is not None


@dataclass(frozen=True)
class Done:
    answer: Answer
    context: int  # The most tokens of a prompt.


class Answerer:
    def __init__(self, completer: Completer, checkout: Checkout | None = None) -> None:
        self.completer = completer
        self._checkout = checkout

    def nothing(self) -> Done:
        return Done(NOTHING, self.completer.room)

    def answer(self, question: Question, send: Callable[[str], bool]) -> Done:
        """Answer a question. `send` gets each piece of the text, and stops the answer by returning True."""
        completer = self.completer
        content = question.content
        sampling = question.limits.sampling
        index = self._checkout.index if self._checkout else None
        if completer.is_in_process and sampling.temperature:
            set_seed(sampling.seed)
        if isinstance(content, Code) and question.only_warms:
            completer.read_ahead(content, index, lambda: send(""))
            return self.nothing()
        if isinstance(content, Code) and question.is_completion:
            return Done(completer.complete(content, index, question.limits, send), completer.room)
        return self._write_freely(question, index, send)

    def _write_freely(self, question: Question, index: Index | None, send: Callable[[str], bool]) -> Done:
        """Continue a text or answer a conversation, without the rules that end a suggestion in an editor."""
        completer = self.completer
        content = question.content
        sampling = question.limits.sampling
        if isinstance(content, Code):
            prompt = completer.prompt(content, index, sampling)
        else:
            prompt = self._chat(content)
        sampling = completer.within_context(sampling, prompt)
        stop = question.limits.stop
        result = answer(
            completer.prompter, completer.backend, prompt, sampling, stop, lambda text, _: send(text)
        )
        return Done(result, completer.context)

    def _chat(self, messages: list[Message]) -> Prompt:
        if self.completer.generator.tokenizer.chat_template is None:
            raise CodetuneError("This model has no chat template. Send code to /v1/completions.")
        prompt = self.completer.prompter.chat(messages)
        count = len(prompt.request.ids)
        positions = self.completer.context
        if count >= positions:
            raise CodetuneError(
                f"The messages have {count:,} tokens, and the model has {positions:,} positions. Send fewer."
            )
        return prompt
