"""Turns a model's text into the user's, piece by piece. Nothing that was given out is ever taken back."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from codetune.completion.prompts import Prompt, Prompter
from codetune.inference.generator import Generator, Reply
from codetune.inference.requests import Ending, Request
from codetune.inference.sampling import Sampling
from codetune.spy.continuation import Continuation


class Backend(Protocol):
    def stream(
        self, request: Request, sampling: Sampling, on_text: Callable[[str, float], bool]
    ) -> Ending: ...

    def read(self, request: Request) -> None: ...


@dataclass(frozen=True)
class Answer:
    text: str
    raw: str  # As the model wrote it.
    tokens: int
    is_cut_short: bool  # By the limit of tokens.
    fault: str | None
    prompt_tokens: int = 0
    cached: int = 0  # Of those.
    reading_seconds: float = 0.0  # Up to the first token.
    writing_seconds: float = 0.0
    steps: tuple[tuple[str, float], ...] = ()  # Each token's text, as it could be shown, and its chance.


class Reader:
    """Reads one answer. It drops the healed text that the model repeats, decodes any SPy, and ends at a stop text."""

    def __init__(self, prompt: Prompt, stop: Sequence[str] = ()) -> None:
        self.raw = ""
        self.has_stopped = False  # At a stop text, or a fault.
        self._prompt = prompt
        self._healed = prompt.healed  # What the model has yet to repeat.
        self._held = ""
        self._stops = [*(text.replace("\r\n", "\n") for text in stop if text), *prompt.hidden]
        self._spy = Continuation(prompt.window) if prompt.window else None
        self._has_strayed = False

    @property
    def contradicts(self) -> bool:
        """Tell whether the model began otherwise than it had to."""
        return self._has_strayed or bool(self._spy and self._spy.contradicts)

    @property
    def fault(self) -> str | None:
        return self._spy.fault if self._spy else None

    def feed(self, text: str, *, is_last: bool = False, has_ended: bool = False) -> str:
        """Take the model's next text, and return what can be shown of it.

        What may be half a stop text is held back until `is_last`. `has_ended` means that the model stopped by itself.
        """
        if self.has_stopped:
            return ""
        if not (text.startswith(self._healed) or self._healed.startswith(text)):
            self.has_stopped = True
            self._has_strayed = True
            return ""
        repeated = min(len(text), len(self._healed))
        new_text = text[repeated:]
        self._healed = self._healed[repeated:]
        self._has_strayed = has_ended and bool(self._healed)  # It stopped before it had repeated all.
        self.raw += new_text
        decoded = self._spy.feed(new_text, has_ended) if self._spy else new_text
        return self._up_to_a_stop(self._held + decoded, is_last)

    def _up_to_a_stop(self, pending: str, is_last: bool) -> str:
        """Return what comes before a stop text, or before what may become one, and hold back the rest."""
        stop_positions = [pending.index(stop) for stop in self._stops if stop in pending]
        self.has_stopped = bool(stop_positions or self.fault)
        if stop_positions:
            end = min(stop_positions)
        else:
            end = len(pending) if is_last or self.has_stopped else self._before_half_a_stop(pending)
        self._held = pending[end:]
        return pending[:end].replace("\n", self._prompt.newline)

    def _before_half_a_stop(self, text: str) -> int:
        """Return where the end of a text begins to look like a stop text, or else its length."""
        end = len(text)
        for stop in self._stops:
            position = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
            while position >= 0 and not stop.startswith(text[position:]):
                position = text.find(stop[0], position + 1)
            end = min(end, position) if position >= 0 else end
        return end


def answer(
    prompter: Prompter,
    backend: Backend,
    prompt: Prompt,
    sampling: Sampling,
    stop: Sequence[str],
    on_text: Callable[[str, float], object],
) -> Answer:
    """Generate an answer, up to any of the `stop` texts.

    `on_text` gets each token's text, which may be empty, and its chance. It ends the answer by returning True.
    """
    steps: list[tuple[str, float]] = []
    started = time.monotonic()
    token_times: list[float] = []

    def attempt(request: Request, given: str) -> tuple[Reader, Ending]:
        """Stream one request. If its ids end with the start of the answer, `given` is that start."""
        reader = Reader(prompt, stop)

        def take(text: str, chance: float, *, is_last: bool = False, has_ended: bool = False) -> bool:
            shown = reader.feed(text, is_last=is_last, has_ended=has_ended)
            shown_chance = 1.0 if reader.contradicts else chance  # A false start must not count as doubt.
            steps.append((shown, shown_chance))
            return on_text(shown, shown_chance) is True or reader.has_stopped

        def take_token(text: str, chance: float) -> bool:
            token_times.append(time.monotonic())
            return take(text, chance)

        if take(given, chance=1.0):
            ending = Ending(tokens=0, has_ended=True)
        else:
            ending = backend.stream(request, sampling, take_token)
        take("", chance=1.0, is_last=True, has_ended=ending.has_ended)
        return reader, ending

    reader, ending = attempt(prompt.request, given="")
    # A backend that ignored the constraint is asked again without one, unless some text was already given out.
    if reader.contradicts and not any(text for text, _ in steps):
        reader, ending = attempt(*prompter.unhealed(prompt))
    finished = time.monotonic()
    first_token = token_times[0] if token_times else finished
    return Answer(
        text="".join(text for text, _ in steps),
        raw=reader.raw,
        tokens=ending.tokens,
        is_cut_short=not (ending.has_ended or reader.has_stopped),
        fault=reader.fault,
        prompt_tokens=len(prompt.request.ids),
        cached=ending.cached,
        reading_seconds=first_token - started,
        writing_seconds=finished - first_token,
        steps=tuple(steps),
    )


def read_reply(generator: Generator, prompt: Prompt, reply: Reply) -> str:
    """Return the text of a whole reply, as a batch gives it."""
    return Reader(prompt).feed(generator.text_after(reply.ids), is_last=True, has_ended=reply.has_ended)
