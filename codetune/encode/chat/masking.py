"""Turns a conversation into token ids, with the mask of those that are trained.

A message may spell a control token, which must stay text. So while the template renders, such spellings are hidden as
private characters, and the template's own control tokens get other private characters that the tokenizer knows.
"""

import functools
import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from tokenizers import AddedToken

from codetune.arrays import Array
from codetune.encode.chat.messages import Conversation, Message
from codetune.encode.chat.spans import Endings, Marked, Span, UnmarkableError, shared_start
from codetune.encode.chat.tool_calls import ARGUMENT, RESULT, CallForm, example_with_calls, find_call_form
from codetune.encode.text import TextEncoder
from codetune.errors import CodetuneError
from codetune.models.chat_template import RejectedError, render
from codetune.models.tokenizer import Json, Tokenizer

# From Unicode's last private plane: a stand-in for each control token of a template, and of a message.
_REAL = 0x100000
_SPELLED = 0x108000
_PLACE = "\U0010fffd"
_PRIVATE = re.compile("[\U00100000-\U0010ffff]")
_QUESTION = "Hello"
_EXCHANGE: list[Message] = [{"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _PLACE}]
_SAID = ("content", "reasoning_content", "reasoning", "thinking")


class MaskedTokens(NamedTuple):
    ids: Array
    mask: Array
    source_bytes: int  # The size of its trained answers.
    characters: int  # Of the rendered text that the ids cover.
    changes: list[str]  # Such as "truncated".
    whole_length: int  # In tokens, before any cut.


class _Ending(NamedTuple):
    text: str  # What follows an answer, up to and including the token that ends its turn.
    token: str | None
    inner_token: str = ""  # After an answer that is not the last. For gpt-oss and OLMo it is another.
    opens_next_turn: bool = False  # As in GLM. Then it must be added after the last answer.


_NO_ENDING = _Ending("", None)


def _stand_ins(spellings: list[str], first_character: int) -> dict[str, str]:
    """Give each spelling a private character of its own, repeated to the same length."""
    return {text: chr(first_character + index) * len(text) for index, text in enumerate(spellings)}


def _mask(offsets: Array, spans: list[Span], train_on_eos: bool) -> Array:
    """Mark each token that overlaps an answer. `offsets` holds each token's start and end in the text."""
    starts, stops = offsets.T
    mask = np.zeros(len(offsets), bool)
    for span in spans:
        first = np.searchsorted(stops, span.start, side="right")
        after_last = np.searchsorted(starts, span.end_of_turn if train_on_eos else span.end)
        mask[first:after_last] = True
    return mask


def _shows_all(marked: Marked, conversation: Conversation) -> bool:
    """Tell whether the rendered text holds the content and the reasoning of every message."""
    return all(
        marked.shows(index, part)
        for index, message in enumerate(conversation.messages)
        for key in _SAID
        if (part := str(message.get(key) or "").strip())
    )


class ChatEncoder:
    """Encodes conversations with a tokenizer's template, whose habits it learns by rendering small examples."""

    def __init__(self, tokenizer: Tokenizer, name: str, keep_control: bool = False) -> None:
        """`name` stands for the template in errors. With `keep_control`, a message may hold control tokens."""
        self._tokenizer = tokenizer
        self._name = name
        self._keep_control = keep_control
        bare = replace(tokenizer, definition={**tokenizer.definition, "post_processor": None})
        self._text = TextEncoder(bare, fast=False)
        controls = [
            control
            for control in tokenizer.definition["added_tokens"]
            if control["content"] in self._text.control
        ]
        spellings = [control["content"] for control in controls]
        self._real = _stand_ins(spellings, _REAL)  # For the control tokens that the template writes.
        self._spelled = _stand_ins(spellings, _SPELLED)  # For those that a message only spells.
        self._unspelled = {stand_in: text for text, stand_in in self._spelled.items()}
        self._control = tokenizer.control_pattern
        self._either = re.compile("|".join([self._control.pattern, *self._unspelled]))
        self._model_ids = self._add_stand_ins(controls)
        self.ending = self._find_ending()

    def _add_stand_ins(self, controls: list[Json]) -> Array:
        """Teach the tokenizer each control token's stand-in, and return the table from its ids to the model's."""
        flags = ("lstrip", "rstrip", "normalized", "single_word")
        built = self._text.reference
        built.add_tokens(
            [
                AddedToken(self._real[control["content"]], **{flag: control[flag] for flag in flags})
                for control in controls
            ]
        )
        model_ids = np.arange(built.get_vocab_size() + len(controls))
        for token in controls:
            model_ids[built.token_to_id(self._real[token["content"]])] = token["id"]
        return model_ids

    def prompt(self, messages: list[Message]) -> list[int]:
        """Return the ids after which a model writes its answer."""
        text = render(self._tokenizer, *self._protected(Conversation(messages)), asking=True)
        ids, _ = self._encode(text)
        return list(self._model_ids[ids].tolist())

    def example(
        self, conversation: Conversation, location: str, row: int, train_on_eos: bool
    ) -> MaskedTokens | str:
        """Return a conversation's tokens, cut to `row` of them, or else the reason to drop it.

        Raises RejectedError if the template rejects the conversation, which `location` names in other errors.
        With `train_on_eos`, the token that ends each answer's turn is trained too.
        """
        written = conversation.text()
        if _PRIVATE.search(written):  # It could be taken for a stand-in.
            return "untokenizable"
        protected = self._protected(conversation)
        formed, hides_tools = self._with_tools(protected, location)
        text = render(self._tokenizer, *formed)
        try:
            marked = Marked(formed, text, self._rendered)
            spans = list(marked.answers(self._endings))
        except UnmarkableError:
            raise CodetuneError(
                f"The {self._name} renders the rest of {location} differently for each answer, "
                "so the answers cannot be told from it. Pass another with --template, such as chatml."
            ) from None
        if train_on_eos:
            text = self._closed(text, spans, formed, location)
        ids, offsets = self._encode(text)
        without_stand_ins = ids[ids < len(self._tokenizer.ids)]
        if self._text.has_control(without_stand_ins):
            return "untokenizable"
        whole_length = len(ids)
        ids = ids[:row]
        offsets = offsets[:row]
        characters = int(offsets[-1, 1])
        source_bytes = sum(
            len(self._as_written(text[span.start : min(span.end, characters)]).encode()) for span in spans
        )
        changes = {
            "truncated": whole_length > row,
            "tools_not_listed": hides_tools,
            "altered_by_template": not _shows_all(marked, protected),
            "altered_by_tokenizer": self._text.alters(written.replace("\x1e", "")),
        }
        applied = [name for name, applies in changes.items() if applies]
        return MaskedTokens(
            self._model_ids[ids].astype(self._text.dtype),
            _mask(offsets, spans, train_on_eos),
            source_bytes,
            characters,
            applied,
            whole_length,
        )

    def _closed(self, text: str, spans: list[Span], conversation: Conversation, location: str) -> str:
        """Add the stop token after the last answer, if the template writes it only with the next turn.

        That answer's entry in `spans` is then extended over it. Any answer that still has no such token is refused.
        """
        ends_with_an_answer = bool(spans) and not text[spans[-1].end :].strip()
        ends_open = ends_with_an_answer and spans[-1].is_open
        if ends_open and self.ending.opens_next_turn:
            text += self.call_ending if conversation.messages[-1].get("tool_calls") else self.ending.text
            spans[-1] = spans[-1]._replace(end_of_turn=len(text), is_open=False)
        if any(span.is_open for span in spans):
            raise CodetuneError(
                f"The {self._name} puts no control token after an answer of {location}, so the model "
                "would not stop there. Pass a --template for this tokenizer, or --no-train-on-eos."
            )
        return text

    # Tools

    def _with_tools(self, conversation: Conversation, location: str) -> tuple[Conversation, bool]:
        """Return the conversation in the template's form, and whether its list of tools is lost, as in DeepSeek's.

        Many templates silently leave out calls or results. That raises an error, since the answers depend on them.
        """
        most_calls = max(len(message.get("tool_calls", ())) for message in conversation.messages)
        has_results = any(message["role"] == "tool" for message in conversation.messages)
        if not (most_calls or has_results or conversation.tools):
            return conversation, False
        form = self._call_form
        missing = None
        formed = form.apply(conversation) if form else conversation
        hides_tools = bool(conversation.tools) and not self._shown["list"]
        if most_calls and not form:
            missing = "tool calls"
        elif has_results and not self._shown["results"]:
            missing = "the results of tools"
        elif hides_tools and not form:
            missing = "the list of tools"
        if missing:
            raise CodetuneError(
                f"The {self._name} leaves out {missing}, which {location} has. Pass --template chatml."
            )
        if most_calls > 1 and not self._shown["several calls"]:
            raise RejectedError("the template takes only one tool call in a turn")
        return formed, hides_tools

    @functools.cached_property
    def _call_form(self) -> CallForm | None:
        return find_call_form(self._rendered)

    @functools.cached_property
    def _shown(self) -> dict[str, bool]:
        """Find, by rendering examples, which parts of a conversation with tools the template shows."""
        form = self._call_form if self._call_form else CallForm()
        one_call = form.apply(example_with_calls(count=1))
        two_calls = form.apply(example_with_calls(count=2))
        if not self._call_form:  # The template shows no calls, so the result follows a plain answer.
            one_call.messages[1] = _EXCHANGE[1]
        asked = one_call._replace(messages=one_call.messages[:1])
        return {
            "list": self._rendered(asked) != self._rendered(asked._replace(tools=None)),
            "results": RESULT in self._rendered(one_call),
            "several calls": self._rendered(two_calls).count(ARGUMENT) >= 2,
        }

    # The end of a turn

    @functools.cached_property
    def call_ending(self) -> str:
        """Return the token that ends a turn of tool calls. Empty if there is none."""
        if not self._call_form:
            return ""
        answered = self._call_form.apply(example_with_calls())
        # What follows a call's argument when the call is the last message, and when its result comes after it.
        when_last, when_answered = (
            self._rendered(answered._replace(messages=answered.messages[:count])).rpartition(ARGUMENT)[2]
            for count in (2, 3)
        )
        if self.ending.opens_next_turn:
            following = self._control.findall(when_answered, len(when_last.rstrip()))
            return str(following[0]) if following else ""
        # The call's turn ends where the two texts part, or else before the result.
        turn = shared_start(when_last, when_answered) if when_last else when_answered.partition(RESULT)[0]
        shared = self._control.findall(turn)
        if self.ending.token in shared:
            return str(self.ending.token)
        return str(shared[-1]) if shared else ""

    @functools.cached_property
    def _endings(self) -> Endings:
        usual_ending = re.escape(self.ending.text) or "(?!)"  # Without an ending, this never matches.
        stops = {self.ending.token or "", self.ending.inner_token, self.call_ending} - {""}
        return Endings(re.compile(rf"{usual_ending}|\s*(?:{self._control.pattern})"), tuple(stops))

    def _find_ending(self) -> _Ending:
        """Find what the template puts after an answer, by rendering a short exchange."""
        try:
            text = render(self._tokenizer, _EXCHANGE)
        except RejectedError as error:
            raise CodetuneError(
                f"The {self._name} fails ({error}). Mend it, or pass another --template."
            ) from error
        if text.count(_PLACE) != 1 or _QUESTION not in text:
            raise CodetuneError(f"The {self._name} does not show each of `messages` once. Check --template.")
        after_last_answer = text.partition(_PLACE)[2].rstrip()
        with_next_question = self._rendered(Conversation([*_EXCHANGE, _EXCHANGE[0]]))
        between_turns = with_next_question.partition(_PLACE)[2].partition(_QUESTION)[0]
        if not after_last_answer:
            return self._ending_by_next_turn(between_turns)
        return self._ending_by_own_token(after_last_answer, between_turns)

    def _ending_by_next_turn(self, between_turns: str) -> _Ending:
        """Return the ending of a template like GLM's, where an answer ends only when `<|user|>` opens the next turn."""
        token = self._control.search(between_turns)
        if not token or between_turns[: token.start()].strip():
            return _NO_ENDING
        return _Ending(between_turns[: token.end()], token[0], inner_token=token[0], opens_next_turn=True)

    def _ending_by_own_token(self, after_last_answer: str, between_turns: str) -> _Ending:
        """Return the ending of a template like ChatML, which closes each answer with a token such as `<|im_end|>`."""
        tokens = list(self._control.finditer(after_last_answer))
        if not tokens:
            return _NO_ENDING
        # Where several tokens in a row close every turn, the model must learn them all.
        closes_every_turn = between_turns.startswith(after_last_answer)
        has_only_tokens = not self._control.sub("", after_last_answer)
        token = tokens[-1] if closes_every_turn and has_only_tokens else tokens[0]
        inner = self._control.search(between_turns)
        return _Ending(after_last_answer[: token.end()], token[0], inner_token=inner[0] if inner else "")

    # Text

    def _rendered(self, conversation: Conversation, asking: bool = False) -> str:
        """Return the conversation's text, which is empty if the template rejects it."""
        try:
            return render(self._tokenizer, *conversation, asking=asking)
        except RejectedError:
            return ""

    def _protected(self, conversation: Conversation) -> Conversation:
        """Hide the control tokens that the messages spell, so that they stay text."""
        if self._keep_control:
            return conversation
        return conversation.edited(
            lambda text: self._control.sub(lambda found: self._spelled[found[0]], text)
        )

    def _as_written(self, text: str) -> str:
        return self._either.sub(lambda found: self._unspelled.get(found[0], found[0]), text)

    def _encode(self, text: str) -> tuple[Array, Array]:
        """Return the ids, still to be mapped by `_model_ids`, and the start and end of each in `text`."""
        # The template's control tokens become stand-ins, and the spellings hidden in messages become text again.
        text = self._either.sub(lambda found: self._real.get(found[0]) or self._unspelled[found[0]], text)
        encoding = self._text.reference.encode(text, add_special_tokens=False)
        return np.array(encoding.ids, np.int64), np.array(encoding.offsets, np.int64).reshape(-1, 2)
