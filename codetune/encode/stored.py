"""From a document's stored tokens back to its text, without headers and with its gaps filled."""

from contextlib import suppress

import numpy as np

from codetune.arrays import Array
from codetune.encode.repository import repo_format
from codetune.models.chat_template import RejectedError, render
from codetune.models.fim_formats import fim_format
from codetune.models.tokenizer import Tokenizer


class StoredText:
    def __init__(self, tokenizer: Tokenizer, has_headers: bool) -> None:
        self._built = tokenizer.build()
        self._ids = tokenizer.ids
        self._fim = fim_format(tokenizer)
        self._layout = repo_format(tokenizer) if has_headers else None
        self._letter = self._built.encode("a", add_special_tokens=False).ids

    def __call__(self, parts: list[Array], has_gaps: bool, has_path: bool) -> str:
        if not (has_gaps or self._layout):
            return str(self._built.decode(np.concatenate(parts).tolist(), skip_special_tokens=True))
        texts = []
        waiting = list[int]()
        for ids in (part.tolist() for part in parts):
            if self._layout:
                ids = ids[_place(ids, self._ids[self._layout.file]) + 1 :]
            is_named = has_path and self._layout is not None
            if has_gaps:
                text = self._filled(ids)
                texts.append(
                    text.partition("\n")[2]
                    if is_named and self._layout and self._layout.path_in_prefix
                    else text
                )
            else:  # A cut may fall inside a character, so these are decoded together.
                waiting += ids[
                    is_named
                    and next((n for n in range(len(ids)) if "\n" in self._text(ids[: n + 1])), -1) + 1 :
                ]
        return "".join(texts) + self._text(waiting)

    def _filled(self, ids: list[int]) -> str:
        assert self._fim
        names = {
            self._ids[token]: name
            for name, token in zip("psm", self._fim[:3], strict=True)
            if isinstance(token, str)
        }
        runs: dict[str, list[int]] = {name: [] for name in " psm"}
        name = " "
        for token in ids:
            if token in names:
                name = names[token]
            else:
                runs[name].append(token)
        prefix = self._text(runs["p"])
        return (
            prefix.removeprefix(" " * self._fim.opens_prefix) + self._text(runs["m"]) + self._text(runs["s"])
        )

    def _text(self, ids: list[int]) -> str:
        """After other text, because SentencePiece drops the space that opens one."""
        return str(self._built.decode(self._letter + ids, skip_special_tokens=True))[1:]


class StoredConversation:
    """Takes out the system prompt and the template's own text, to leave the words of `Conversation.text`."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._built = tokenizer.build()
        self._opening, self._after_user, self._after_answer, *_, self._ending = self._around(
            "user", "assistant", "user", "assistant"
        )
        self._before_system, self._after_system, *_ = self._around("system", "user", "assistant")

    def __call__(self, parts: list[Array]) -> str:
        text = str(self._built.decode(np.concatenate(parts).tolist(), skip_special_tokens=False))
        if (
            self._after_system
            and self._before_system != self._opening
            and text.startswith(self._before_system)
        ):
            text = text[len(self._before_system) :].split(self._after_system, 1)[-1]
        text = text.removeprefix(self._opening).rstrip().removesuffix(self._ending.rstrip())
        for between, role in ((self._after_user, " user "), (self._after_answer, " assistant ")):
            text = text.replace(between, role) if between.strip() else text
        return f"{text} assistant"

    def _around(self, *roles: str) -> list[str]:
        messages = [{"role": role, "content": "\uf8f0"} for role in roles]
        with suppress(RejectedError):
            texts = render(self._tokenizer, messages).split("\uf8f0")
            if len(texts) == len(roles) + 1:
                return texts
        return [""] * (len(roles) + 1)


def _place(ids: list[int], token: int) -> int:
    return ids.index(token) if token in ids else -1
