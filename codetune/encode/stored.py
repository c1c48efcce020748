"""Turns a document's stored tokens back into its text, without headers and with its gaps filled."""

from contextlib import suppress

import numpy as np

from codetune.arrays import Array
from codetune.models.chat_template import RejectedError, render
from codetune.models.fim_formats import fim_format
from codetune.models.repo_formats import repo_format
from codetune.models.tokenizer import Tokenizer

_CONTENT = "\uf8f0"  # A private character, which shows where a template puts a message.


class StoredText:
    def __init__(self, tokenizer: Tokenizer, has_headers: bool) -> None:
        """`has_headers` says that each file's text follows a header: a separator token and perhaps the file's path."""
        self._built = tokenizer.build()
        self._ids = tokenizer.ids
        self._fim = fim_format(tokenizer)
        self._layout = repo_format(tokenizer) if has_headers else None
        self._letter = self._built.encode("a", add_special_tokens=False).ids

    def __call__(self, parts: list[Array], has_gaps: bool, has_path: bool) -> str:
        """Return the text of a document's stored parts. With `has_path`, each header has a path line to drop."""
        if not (has_gaps or self._layout):
            return str(self._built.decode(np.concatenate(parts).tolist(), skip_special_tokens=True))
        texts = []
        plain_ids: list[int] = []  # A cut may fall inside a character, so these are decoded together.
        for part in parts:
            ids = part.tolist()
            if self._layout:
                ids = _after_first(self._ids[self._layout.file], ids)
            if has_gaps:
                text = self._filled(ids)
                if has_path and self._layout and self._layout.path_in_prefix:
                    text = text.partition("\n")[2]
                texts.append(text)
            else:
                plain_ids += self._without_path_line(ids) if has_path else ids
        return "".join(texts) + self._text(plain_ids)

    def _without_path_line(self, ids: list[int]) -> list[int]:
        for length in range(1, len(ids) + 1):
            if "\n" in self._text(ids[:length]):
                return ids[length:]
        return ids

    def _filled(self, ids: list[int]) -> str:
        """Return the text of an example with a gap, with its middle back in place."""
        assert self._fim
        marks = {"prefix": self._fim.prefix, "suffix": self._fim.suffix, "middle": self._fim.middle}
        part_after = {self._ids[mark]: name for name, mark in marks.items() if mark}
        parts: dict[str, list[int]] = {name: [] for name in ("header", *marks)}
        current = "header"
        for token in ids:
            if token in part_after:
                current = part_after[token]
            else:
                parts[current].append(token)
        prefix = self._text(parts["prefix"])
        if self._fim.opens_prefix:
            prefix = prefix.removeprefix(" ")
        return prefix + self._text(parts["middle"]) + self._text(parts["suffix"])

    def _text(self, ids: list[int]) -> str:
        """Decode ids. A letter is put first and cut off again, because SentencePiece drops a text's opening space."""
        return str(self._built.decode(self._letter + ids, skip_special_tokens=True))[1:]


class StoredConversation:
    """Takes out the system prompt and the template's own text, to leave the words of `Conversation.text`."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._built = tokenizer.build()
        # The template's own text: before the first question, after a question, after an answer, and at the end.
        self._opening, self._after_user, self._after_answer, *_, self._ending = self._around(
            "user", "assistant", "user", "assistant"
        )
        self._before_system, self._after_system, *_ = self._around("system", "user", "assistant")

    def __call__(self, parts: list[Array]) -> str:
        """Return what was said in a conversation's pieces, with each message's role after it."""
        text = str(self._built.decode(np.concatenate(parts).tolist(), skip_special_tokens=False))
        can_tell_system = bool(self._after_system) and self._before_system != self._opening
        if can_tell_system and text.startswith(self._before_system):
            text = text[len(self._before_system) :].split(self._after_system, 1)[-1]
        text = text.removeprefix(self._opening).rstrip().removesuffix(self._ending.rstrip())
        for between, role in ((self._after_user, " user "), (self._after_answer, " assistant ")):
            text = text.replace(between, role) if between.strip() else text
        return f"{text} assistant"

    def _around(self, *roles: str) -> list[str]:
        """Return the template's own text before, between and after messages of these roles. Empty if it fails."""
        messages = [{"role": role, "content": _CONTENT} for role in roles]
        with suppress(RejectedError):
            texts = render(self._tokenizer, messages).split(_CONTENT)
            if len(texts) == len(roles) + 1:
                return texts
        return [""] * (len(roles) + 1)


def _after_first(token: int, ids: list[int]) -> list[int]:
    return ids[ids.index(token) + 1 :] if token in ids else ids
