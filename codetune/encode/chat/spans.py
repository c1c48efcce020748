"""Finds each answer in a rendered conversation, in time that grows with its length alone.

Nothing is found by searching for a marker that a message could quote. The conversation is rendered once more with a
mark at the end of each message, which shows where those lie. An answer starts after the message before it and what the
template puts there to ask for one. It ends with the control token that follows its own mark, or its tool calls.
"""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple, Protocol

from codetune.encode.chat.messages import Conversation, Message

_TAG = r"<[^<>\s]{1,40}>|\[/?[A-Z_]+\]"
_ATOM = re.compile(rf"{_TAG}|\w+|.", re.DOTALL)
_OPTIONAL = re.compile(rf"\s*(?:{_TAG}|\Z)")
# Templates test whether a message ends in such a tag or switch, so the mark goes before it.
_TAIL = re.compile(r"(?:</\w+>|/\w+)\Z")
_QUESTION: Message = {"role": "user", "content": "Hello"}


class RenderOrAsk(Protocol):
    def __call__(self, conversation: Conversation, asking: bool) -> str:
        """Return the text, which is empty if the template rejects it. `asking` adds the prompt for an answer."""


class UnmarkableError(Exception):
    """The template renders a conversation differently once it is marked, or asked for an answer."""


class Endings(NamedTuple):
    after_text: re.Pattern[str]  # From an answer's end through the token that ends its turn.
    after_calls: tuple[str, ...]  # The tokens that may end a turn of tool calls.


class Span(NamedTuple):
    """An answer in the rendered text. Between `end` and `end_of_turn` stands the token that stops the model."""

    start: int
    end: int
    end_of_turn: int
    is_open: bool = False  # It needs a token to end it, and has none.


class Marked:
    """Knows where each message of a conversation ends in its rendered text."""

    def __init__(self, conversation: Conversation, text: str, render: RenderOrAsk) -> None:
        """`text` is the conversation as `render` gives it. Raises UnmarkableError if marking changes the rest."""
        self._conversation = conversation
        self._text = text
        self._render = render
        self._mark = "ZQX"
        while self._mark in text:  # The mark must be new to the text.
            self._mark += "Q"
        self._pattern = re.compile(rf"{self._mark}(\d+)X")
        self._messages = [self._marked(index, message) for index, message in enumerate(conversation.messages)]
        marked_text = render(conversation._replace(messages=self._messages), asking=False)
        unmarked, self.ends = self._unmarked(marked_text)  # By index. A blank message may have no end.
        if unmarked != text:
            raise UnmarkableError

    def answers(self, endings: Endings) -> Iterator[Span]:
        """Yield the spans that are trained. An answer that comes before any other message answers nothing."""
        last_answer = None
        is_asked = False
        for index, message in enumerate(self._conversation.messages):
            if message["role"] != "assistant":
                is_asked = True
            else:
                if is_asked and message.get("weight") != 0:
                    start = self._start(index, last_answer)
                    if message.get("tool_calls") or index not in self.ends:
                        yield from self._spans_up_to_stop(index, start, endings.after_calls)
                    else:
                        yield self._span_up_to_mark(index, start, endings)
                last_answer = index

    def _spans_up_to_stop(self, index: int, start: int, stops: tuple[str, ...]) -> Iterator[Span]:
        """Yield the spans of an answer with tool calls or without a mark, whose end only a stop token shows."""
        message, *following = self._conversation.messages[index : index + 2]
        text = self._text
        mark = self.ends.get(index)
        next_mark = self.ends.get(index + 1, len(text))
        if following and (following[0]["role"] == "assistant" or index + 1 not in self.ends):
            yield self._up_to_first(stops, index, start)
        else:
            yield _up_to_last(stops, text, start, next_mark)
        if mark and mark > next_mark:  # Gemma 4 puts a call's text after its results.
            content = message["content"].strip()
            if text.endswith(content, 0, mark):
                stop = next((stop for stop in stops if text.startswith(stop, mark)), "")
                yield Span(mark - len(content), mark, mark + len(stop))

    def _span_up_to_mark(self, index: int, start: int, endings: Endings) -> Span:
        """Return the span of a plain answer. Its closing white space is part of it if the turn's ending follows."""
        text = self._text
        mark = self.ends[index]
        following = self._conversation.messages[index + 1 : index + 2]
        end = self._after_blanks(index, text, mark)
        ending = endings.after_text.match(text, end)
        if not ending:
            end = mark
            ending = endings.after_text.match(text, end)
        if start > end:
            raise UnmarkableError
        # Some templates join two answers in a row.
        goes_on = any(later["role"] == "assistant" for later in following)
        return Span(start, end, ending.end() if ending else end, is_open=not ending and not goes_on)

    def _up_to_first(self, stops: tuple[str, ...], index: int, start: int) -> Span:
        """Return the span of the answer at `index`, up to the first stop token after its thought, text and calls."""
        messages = self._conversation.messages
        text = self._text
        position = start
        others = (
            later for later in range(index + 1, len(messages)) if messages[later]["role"] != "assistant"
        )
        bound = next((self.ends[later] for later in others if later in self.ends), len(text))
        said = [str(messages[index].get(key) or "").strip() for key in ("reasoning_content", "content")]
        called = [call["function"]["name"] for call in messages[index].get("tool_calls", ())]
        for part in [*said, *called]:
            found = text.find(part, position, bound)
            if found >= 0:
                position = found + len(part)
        candidates = [(text.find(stop, position, bound), stop) for stop in stops]
        ends = [(end, stop) for end, stop in candidates if end >= 0]
        if not ends:
            raise UnmarkableError
        end, stop = min(ends)
        return Span(start, end, end + len(stop))

    def shows(self, index: int, said: str) -> bool:
        """Tell whether `said`, a part of the message at `index`, is in the text: as it is, or as JSON."""
        # The search starts at the message's end, or failing that the next one's, only because that is quicker.
        near = self.ends.get(index) or self.ends.get(index + 1, len(self._text))
        forms = (said, json.dumps(said, ensure_ascii=False)[1:-1])
        if any(self._text.endswith(form, 0, near) for form in forms):
            return True
        return any(self._text.rfind(form, 0, near) >= 0 or form in self._text for form in forms)

    def _marked(self, index: int, message: Message) -> Message:
        """Return a message with a mark at the end of its content that holds its index."""
        content = message.get("content") or ""
        if not content.strip() and message["role"] != "tool":
            return message
        cut = len(content.rstrip()) - len(_tail(content))
        return message | {"content": f"{content[:cut]}{self._mark}{index}X{content[cut:]}"}

    def _unmarked(self, marked: str) -> tuple[str, dict[int, int]]:
        """Return a rendered text without its marks, and where in it each marked message ends."""
        parts = self._pattern.split(marked)  # Text and the indexes in the marks take turns.
        ends: dict[int, int] = {}
        length = 0
        for part, number in zip(parts[::2], map(int, parts[1::2]), strict=False):
            length += len(part)
            content = self._conversation.messages[number].get("content") or ""
            ends.setdefault(number, length + len(_tail(content)))
        return "".join(parts[::2]), ends

    def _start(self, index: int, last_answer: int | None) -> int:
        """Return where the answer at `index` begins, which is after what the template writes to ask for it.

        That is learned by rendering a prompt: first from a few messages, which is quick, and failing that from all.
        """
        messages = self._messages
        before = index - 1
        few = self._few_before(index, last_answer)
        for shown in (
            Conversation(few, variables=self._conversation.variables),
            self._conversation._replace(messages=messages[:index]),
        ):
            prompt, ends = self._unmarked(self._render(shown, asking=True))
            if before in ends and before in self.ends:
                asking = prompt[self._after_blanks(before, prompt, ends[before]) :]
                start = self._after_blanks(before, self._text, self.ends[before])
            elif shown.messages is few or not prompt:
                continue
            else:  # The message before has no mark, so the two texts are compared from their start.
                asking = prompt
                start = 0
            # The prompt may end in a tag, such as `<think>`, that the stored answer lacks.
            length = _shared_length(asking, self._text, start)
            if _OPTIONAL.match(asking, length) and (length or start):
                return start + length
        raise UnmarkableError

    def _few_before(self, index: int, last_answer: int | None) -> list[Message]:
        """Return the system prompt, a question, and the message before `index`. A tool's result comes with its call."""
        messages = self._messages
        before = index - 1
        first = last_answer if messages[before]["role"] == "tool" and last_answer is not None else before
        system = messages[:1] if first and messages[0]["role"] == "system" else []
        question = [] if messages[first]["role"] == "user" else [_QUESTION]
        return [*system, *question, *messages[first:index]]

    def _after_blanks(self, index: int, text: str, end: int) -> int:
        """Return the position past a message's closing white space, which a template may keep, trim or escape."""
        content = self._conversation.messages[index].get("content") or ""
        blanks = content[len(content.rstrip()) :]
        kept = (form for form in (blanks, json.dumps(blanks)[1:-1]) if text.startswith(form, end))
        return end + len(next(kept, ""))


def _tail(content: str) -> str:
    """Return the closing tag or switch that ends a message, such as `</think>` or `/no_think`, if there is one."""
    found = _TAIL.search(content.rstrip()[-40:])
    return found[0] if found else ""


def shared_start(text: str, other: str) -> str:
    return text[: _shared_length(text, other, 0)]


def _shared_length(asking: str, text: str, start: int) -> int:
    """Return how much of `asking` stands in `text` at `start`, in whole words and tags."""
    if text.startswith(asking, start):
        return len(asking)
    return next(
        atom.start() for atom in _ATOM.finditer(asking) if not text.startswith(atom[0], start + atom.start())
    )


def _up_to_last(stops: tuple[str, ...], text: str, start: int, bound: int) -> Span:
    """Return the span that ends with the last stop before `bound`. Only at the text's end may it lack one."""
    end, stop = max(((text.rfind(stop, start, bound), stop) for stop in stops), default=(-1, ""))
    if end >= 0:
        return Span(start, end, end + len(stop))
    if bound < len(text):
        raise UnmarkableError
    return Span(start, bound, bound, is_open=True)
