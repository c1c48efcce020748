"""A conversation to token ids, and the mask of those that are trained.

Nothing is found by searching for a marker that a message could quote. To learn where an answer lies, the
conversation is rendered again with a private character in that answer's place: what stays the same is template.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from tokenizers import AddedToken

from codetune.arrays import Array
from codetune.encode.chat.messages import Conversation, Message
from codetune.encode.chat.templates import RejectedError, render
from codetune.encode.text import TextEncoder
from codetune.errors import CodetuneError
from codetune.models.tokenizer import Tokenizer

# From Unicode's last private plane: a stand-in for each control token of a template, and of a message.
_REAL, _SPELLED, _PLACE = 0x100000, 0x108000, "\U0010fffd"
_PRIVATE = re.compile("[\U00100000-\U0010ffff]")
_PLACEHOLDER: Message = {"role": "assistant", "content": _PLACE}
_SAID = ("content", "reasoning_content", "reasoning", "thinking")


class MaskedTokens(NamedTuple):
    ids: Array
    mask: Array
    source_bytes: int  # Of its trained answers.
    characters: int
    changes: list[str]


class ChatEncoder:
    def __init__(self, tokenizer: Tokenizer, name: str) -> None:
        """`name` is what messages call the template."""
        self._tokenizer, self._name = tokenizer, name
        bare = replace(tokenizer, definition={**tokenizer.definition, "post_processor": None})
        self._text = TextEncoder(bare, fast=False)
        controls = [t for t in tokenizer.definition["added_tokens"] if t["content"] in self._text.control]
        self._real, self._spelled = (
            {t["content"]: chr(base + index) * len(t["content"]) for index, t in enumerate(controls)}
            for base in (_REAL, _SPELLED)
        )
        self._unspelled = {stand_in: text for text, stand_in in self._spelled.items()}
        self._control = re.compile("|".join(map(re.escape, sorted(self._real, key=len, reverse=True))))
        self._either = re.compile("|".join([self._control.pattern, *self._unspelled]))
        flags = ("lstrip", "rstrip", "normalized", "single_word")
        built = self._text.reference
        built.add_tokens([AddedToken(self._real[t["content"]], **{f: t[f] for f in flags}) for t in controls])
        self._own_ids = np.arange(built.get_vocab_size() + len(controls))
        for token in controls:
            self._own_ids[built.token_to_id(self._real[token["content"]])] = token["id"]
        self.ending, self.end_token = self._ending()
        self._end_of_turn = re.compile(rf"\s*(?:{self._control.pattern})|{re.escape(self.ending)}|")

    def prompt(self, messages: list[Message]) -> list[int]:
        """The ids after which a model writes its answer."""
        text = render(self._tokenizer, self._protected(Conversation(messages)), asking=True)
        return list(self._own_ids[self._encode(text)[0]].tolist())

    def example(
        self, conversation: Conversation, place: str, row: int, *, truncate: bool, train_on_eos: bool
    ) -> MaskedTokens | str:
        """A string is the reason to drop it. Raises RejectedError. `place` is for messages."""
        if _PRIVATE.search(written := conversation.text()):
            return "untokenizable"
        conversation = self._protected(conversation)
        text = render(self._tokenizer, conversation)
        self._check_tools(conversation, text, place)
        ids, offsets = self._encode(text)
        if self._text.has_control(ids[ids < len(self._tokenizer.ids)]):
            return "untokenizable"
        if len(ids) > row and not truncate:
            return "too_long"
        is_cut, ids, (starts, stops) = len(ids) > row, ids[:row], offsets[:row].T
        mask = np.zeros(len(ids), bool)
        source_bytes, characters = 0, int(stops[-1])
        for start, end, end_of_turn in self._answers(conversation, text, place):
            if start >= characters:
                break
            if end_of_turn == end and train_on_eos:
                raise CodetuneError(
                    f"The {self._name} puts no control token after an answer of {place}, so the model "
                    "would not stop there. Pass a --template for this tokenizer, or --no-train-on-eos."
                )
            mask |= (stops > start) & (starts < (end_of_turn if train_on_eos else end))
            source_bytes += len(self._as_written(text[start : min(end, characters)]).encode())
        if not mask[1:].any():
            return "prompt_too_long" if is_cut else "no_answer"
        changes = {
            "truncated": is_cut,
            "altered_by_template": any(
                str(m.get(key, "")).strip() not in text for m in conversation.messages for key in _SAID
            ),
            "altered_by_tokenizer": self._text.alters(written.replace("\x1e", "")),
        }
        made = [name for name, applies in changes.items() if applies]
        return MaskedTokens(self._own_ids[ids].astype(self._text.dtype), mask, source_bytes, characters, made)

    def _check_tools(self, conversation: Conversation, text: str, place: str) -> None:
        """Many templates pass over them in silence, and an answer would be trained without its grounds."""
        messages = conversation.messages
        without = {
            "the list of tools": conversation._replace(tools=None),
            "tool calls": conversation._replace(
                messages=[
                    {"content": ""} | {k: v for k, v in m.items() if k != "tool_calls"}
                    if "tool_calls" in m
                    else m
                    for m in messages
                ]
            ),
            "the results of tools": conversation._replace(
                messages=[m | {"content": _PLACE} if m["role"] == "tool" else m for m in messages]
            ),
        }
        for part, other in without.items():
            if other != conversation and self._rendered(other) == text:
                raise CodetuneError(
                    f"The {self._name} leaves out {part}, which {place} has. Pass --template chatml."
                )

    def _answers(self, conversation: Conversation, text: str, place: str) -> Iterator[tuple[int, int, int]]:
        """Where each trained answer starts and ends in `text`, and where its turn ends."""
        messages, is_asked = conversation.messages, False
        for index, message in enumerate(messages):
            is_asked |= message["role"] != "assistant"
            if message["role"] != "assistant" or not is_asked or message.get("weight") == 0:
                continue
            marked = conversation._replace(messages=[*messages[:index], _PLACEHOLDER, *messages[index + 1 :]])
            before, found, after = self._rendered(marked).partition(_PLACE)
            asking = self._rendered(conversation._replace(messages=messages[:index]), asking=True)
            start = len(asking if asking and text.startswith(asking) else before)
            end = len(text) - len(after)
            if not (
                found
                and text.startswith((asking or before, before))
                and text.endswith(after)
                and start <= end
            ):
                raise CodetuneError(
                    f"The {self._name} renders the rest of {place} differently for each answer, "
                    "so the answers cannot be told from it. Pass another with --template, such as chatml."
                )
            yield start, end, self._end_of_turn.match(text, end).end()  # type: ignore[union-attr]

    def _rendered(self, conversation: Conversation, asking: bool = False) -> str:
        """Empty if it is rejected."""
        try:
            return render(self._tokenizer, conversation, asking=asking)
        except RejectedError:
            return ""

    def _ending(self) -> tuple[str, str | None]:
        """What follows an answer up to and including the token that ends its turn, and that token."""
        try:
            text = render(self._tokenizer, Conversation([{"role": "user", "content": "Hello"}, _PLACEHOLDER]))
        except RejectedError as error:
            raise CodetuneError(
                f"The {self._name} fails ({error}). Mend it, or pass another --template."
            ) from error
        if text.count(_PLACE) != 1 or "Hello" not in text:
            raise CodetuneError(f"The {self._name} does not show each of `messages` once. Check --template.")
        after = text.partition(_PLACE)[2]
        found = self._control.search(after)
        return (after[: found.end()], found[0]) if found else ("", None)

    def _protected(self, conversation: Conversation) -> Conversation:
        return conversation.edited(
            lambda text: self._control.sub(lambda found: self._spelled[found[0]], text)
        )

    def _as_written(self, text: str) -> str:
        return self._either.sub(lambda found: self._unspelled.get(found[0], found[0]), text)

    def _encode(self, text: str) -> tuple[Array, Array]:
        """Stand-ins are as long as their tokens, so the offsets are those of `text`."""
        text = self._either.sub(lambda found: self._real.get(found[0]) or self._unspelled[found[0]], text)
        encoding = self._text.reference.encode(text, add_special_tokens=False)
        return np.array(encoding.ids, np.int64), np.array(encoding.offsets, np.int64).reshape(-1, 2)
