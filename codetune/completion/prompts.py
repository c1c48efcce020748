"""Turns code or a conversation into the request that a model expects.

A prompt is *healed*: its last tokens are taken back, and the model must begin by writing their text again.
*SPy* is a shorter spelling of Python that some models write, with *placeholders* such as <if_stmt> for its syntax.
"""

import functools
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from codetune.completion.code import Code, cleaned, fitted
from codetune.encode.chat.messages import Message
from codetune.encode.fim import Infiller
from codetune.encode.repository import Headers
from codetune.encode.text import inner_encoder
from codetune.errors import CodetuneError
from codetune.inference.constraints import Constraint
from codetune.inference.generator import Generator
from codetune.inference.requests import Request
from codetune.models.chat_template import RejectedError
from codetune.models.fim_formats import fim_format
from codetune.models.repo_formats import repo_format
from codetune.options import choice_line
from codetune.sources.languages import PYTHON, language_of_path
from codetune.spy.grammar import PLACEHOLDERS
from codetune.spy.window import NotPythonError, Window, encode_window

log = logging.getLogger(__name__)

_SHORT_SUFFIX = 200  # Characters.
_MOST_HEALED_TOKENS = 16
_SLASH_COMMENTS = {
    "c",
    "c-sharp",
    "cpp",
    "cuda",
    "dart",
    "go",
    "java",
    "javascript",
    "kotlin",
    "php",
    "rust",
    "scala",
    "swift",
    "typescript",
    "zig",
}


@dataclass(frozen=True)
class Prompt:
    request: Request
    healed: str = ""  # The end of the prompt, which was taken back and which the model must write again.
    window: Window | None = None  # If the model writes SPy.
    hidden: frozenset[str] = frozenset()  # Placeholders that end the answer, and are not shown.
    newline: str = "\n"  # The user's.
    sees_suffix: bool = False
    is_shortened: bool = False


class Prompter:
    def __init__(self, generator: Generator) -> None:
        self.generator = generator
        tokenizer = generator.tokenizer
        self._infiller = Infiller(tokenizer, generator.encoder) if fim_format(tokenizer) else None
        has_headers = repo_format(tokenizer)
        self._headers = Headers(tokenizer, generator.encoder, seq_length=1024) if has_headers else None
        self._inner = inner_encoder(tokenizer, generator.encoder)
        # An editor sends the same other files with each key.
        self._cached_ids = functools.lru_cache(256)(lambda text: self._inner.encode([text])[0].tolist())
        # A typist asks for the same prompts again.
        self._cached_prompts = functools.lru_cache(256)(self._within_room)

    @property
    def fills_gaps(self) -> bool:
        return self._infiller is not None

    def takes_suffix(self, asked: bool | None) -> bool:
        """Decide whether the model is shown the text after the cursor. None leaves that to its training."""
        if not self.fills_gaps:
            return False
        if asked is None and self.generator.traits.lacks_fim_training:
            choice = f"{self.generator.files.id} is not shown the text after the cursor"
            reason = "its FIM tokens were added, and it has trained too little to learn them"
            log.info(choice_line(choice, reason, "--suffix"))
            return False
        return asked is not False

    def chat(self, messages: list[Message]) -> Prompt:
        """Return the prompt for a conversation.

        A last space, or the start of an added token, is healed: in training it formed one token with the answer.
        """
        generator = self.generator
        try:
            ids = generator.chat.prompt(messages)
        except RejectedError as error:
            raise CodetuneError(
                f"The model's chat template refuses this ({error}). "
                "Check the order of the roles, or leave out the system message."
            ) from error
        ends_in_space = len(ids) > 1 and generator.text_after(ids[-1:]) == " "
        kept = min(generator.before_open_idiom(ids), len(ids) - 1 if ends_in_space else len(ids))
        healed = generator.text_after(ids[kept:])
        hidden = self._unknown_placeholders(str(messages))
        return Prompt(Request(ids[:kept], _healing(healed, hidden), is_chat=True), healed, hidden=hidden)

    def within(self, snippets: Sequence[tuple[str, str]], tokens: int) -> list[tuple[str, str]]:
        """Choose the snippets, given best first, that fit in `tokens`. Return the best last, nearest to the cursor."""
        chosen = []
        for path, text in snippets:
            size = len(self._other_file(path, text, is_spy=False))
            if size <= tokens:
                chosen.append((path, text))
                tokens -= size
        return chosen[::-1]

    def code(self, code: Code, room: int | None = None, *, spy: bool = True) -> Prompt:
        """Return the prompt for some code. To fit in `room` tokens, it loses what is furthest from the cursor."""
        return self._cached_prompts(replace(code, others=tuple(code.others)), room, spy)

    def _within_room(self, code: Code, room: int | None, spy: bool) -> Prompt:
        """Build the prompt, and shorten its code until its ids fit in `room`."""
        is_spy = spy and self.generator.traits.spy
        is_crlf = "\r\n" in code.prefix or ("\n" not in code.prefix and "\r\n" in (code.suffix or ""))
        newline = "\r\n" if is_crlf else "\n"
        whole = cleaned(code if self.fills_gaps else replace(code, suffix=None))
        if room is None:
            return replace(self._code(whole, is_spy), newline=newline)

        # `fitted` counts plain text, without control tokens or SPy, so a prompt that is too long gets another round.
        budget = room
        while True:
            shown = fitted(whole, budget, self.count, self.count_header)
            prompt = self._code(shown, is_spy)
            surplus = len(prompt.request.ids) - room
            if surplus <= 0 or budget == 1:
                break
            least_cut = room // 16  # So that a small surplus does not take many rounds.
            budget = max(budget - max(surplus, least_cut), 1)
        request = replace(prompt.request, ids=prompt.request.ids[-room:])
        return replace(prompt, request=request, newline=newline, is_shortened=shown != whole)

    def _code(self, code: Code, spy: bool) -> Prompt:
        """Return the prompt for some code, unshortened. In SPy, the model is never shown the suffix."""
        window = _window_of(code.prefix) if spy else None
        hidden = self._unknown_placeholders(code.prefix)
        if self._infiller and code.suffix is not None and not window:
            return self._gap_prompt(code, self._infiller, hidden)
        return self._prefix_prompt(code, window, hidden)

    def _gap_prompt(self, code: Code, infiller: Infiller, hidden: frozenset[str]) -> Prompt:
        """Return the prompt that asks for the text between the prefix and the suffix."""
        suffix = code.suffix or ""
        ids, path_line = self._opening(code, has_gap=True, is_spy=False)
        # A suffix that follows the prefix is read again whenever the prefix grows. If it is long, the cursor's line
        # therefore moves from the prefix to the start of the answer, as in llama.cpp.
        moves_line = not infiller.puts_suffix_first and len(suffix) > _SHORT_SUFFIX
        moved_line = code.cursor_line if moves_line else ""
        gap = infiller.prompt(path_line + code.prefix.removesuffix(moved_line), suffix)
        ids += gap[len(self.generator.encoder.bos) :]
        line_ids = self.ids(moved_line)
        kept = self._before_healing(line_ids)
        healed = self.generator.text_after(line_ids[kept:])
        before_suffix = None if infiller.puts_suffix_first else max(len(ids) - self.count(suffix), 1)
        request = Request(ids + line_ids[:kept], _healing(healed, hidden), lasting=before_suffix)
        return Prompt(request, healed, hidden=hidden, sees_suffix=True)

    def _prefix_prompt(self, code: Code, window: Window | None, hidden: frozenset[str]) -> Prompt:
        """Return the prompt that asks for what follows the prefix. `window` has that prefix as SPy, if it is used."""
        opening, _ = self._opening(code, has_gap=False, is_spy=window is not None)
        # SentencePiece puts a space before a text. The inner encoder, for a file that follows others, does not.
        encoder = self.generator.encoder if opening == self.generator.encoder.bos else self._inner
        file_ids = encoder.encode([window.spy if window else code.prefix])[0].tolist()
        kept = self._before_healing(file_ids)
        if kept or encoder is self._inner:
            healed = self.generator.text_after(file_ids[kept:])
        else:  # All ids are taken back, and `text_of` drops the space that was put before them.
            healed = self.generator.text_of(file_ids)
        ids = [*opening, *file_ids[:kept]] or [encoder.eos]  # A model needs at least one token to go on from.
        if window:
            return _spy_prompt(ids, healed, window, hidden)
        return Prompt(Request(ids, _healing(healed, hidden)), healed, hidden=hidden)

    def _opening(self, code: Code, has_gap: bool, is_spy: bool) -> tuple[list[int], str]:
        """Return the ids before the cursor's file: the other files, and a header or comment that names this one.

        With a gap, some formats want the path inside the prefix instead. The second result is that line, or empty.
        """
        headers = self._headers
        ids = list(self.generator.encoder.bos)
        if not (code.others or (code.path and headers)):
            return ids, ""
        if headers:
            ids = headers.opening(code.repo).tolist()
        for path, text in code.others:
            ids += self._other_file(path, text, is_spy)
        if not headers:
            return ids + self.ids(_path_comment(code.path) if code.path else ""), ""
        header, path_line = headers.of_file(code.path, has_gap)
        return ids + header.tolist(), path_line

    def count(self, text: str) -> int:
        return len(self._cached_ids(text))

    def count_header(self, path: str) -> int:
        return len(self._other_file(path, "", is_spy=False))

    def _other_file(self, path: str, text: str, is_spy: bool) -> list[int]:
        """Return the ids of another file than the cursor's, behind the header or comment that names it."""
        window = _window_of(text) if is_spy and language_of_path(path) in (PYTHON, None) else None
        if self._headers:
            return [*self._headers.of_file(path)[0].tolist(), *self.ids(window.spy if window else text)]
        return self.ids(_path_comment(path) if path else "") + self.ids(window.spy if window else f"{text}\n")

    def ids(self, text: str) -> list[int]:
        """Return the ids of a text that goes on from another."""
        return list(self._cached_ids(text))

    def ids_of_part(self, text: str, is_spy: bool) -> list[int]:
        """Return the ids of some lines of a file, in SPy if that is asked for and they are Python."""
        window = _window_of(text) if is_spy else None
        return self.ids(window.spy if window else text)

    def _before_healing(self, ids: list[int]) -> int:
        """Return how many ids stay. The last word or token is taken back, and the model writes its text again.

        Otherwise the prompt would end in tokens that mislead. In training, for example, a newline and the next line's
        indentation are one token, so a lone newline means that the file ends.
        """
        text_of = self.generator.text_of
        if not text_of(ids[-1:]).isascii():  # A token may hold half of another character.
            return len(ids)
        kept = min(max(len(ids) - 1, 0), self.generator.before_open_idiom(ids))
        fewest = max(len(ids) - _MOST_HEALED_TOKENS, 0)
        while kept > fewest and _may_merge(text_of(ids[kept - 1 : kept + 1]), text_of(ids[kept:])):
            kept -= 1
        return kept

    def unhealed(self, prompt: Prompt) -> tuple[Request, str]:
        """For a backend that ignores constraints, append the answer's required start to the request. Return both."""
        text = prompt.healed
        if prompt.window and prompt.window.starts and _must_choose(prompt.window):
            text += prompt.window.starts[0]
        return replace(prompt.request, ids=prompt.request.ids + self.ids(text), constraint=Constraint()), text

    def _unknown_placeholders(self, text: str) -> frozenset[str]:
        """Return the placeholders of SPy that the user's text does not hold. An answer must not show them."""
        if not self.generator.knows_spy:
            return frozenset()
        return frozenset(PLACEHOLDERS.keys() - re.findall(r"<\w+>", text))


def _healing(healed: str, banned: frozenset[str]) -> Constraint:
    """Return the constraint that has the model write the healed text first."""
    return Constraint(starts=(healed,) if healed else (), healed=len(healed), banned=banned)


def _spy_prompt(ids: list[int], healed: str, window: Window, hidden: frozenset[str]) -> Prompt:
    """Return the prompt whose answer must repeat the healed text, and then go on in valid SPy."""
    starts = tuple(healed + text for text in window.starts) or _healing(healed, hidden).starts
    # Placeholders are banned only inside strings and comments, and it takes the lexer's state to find those.
    banned = hidden if window.state else frozenset()
    request = Request(ids, Constraint(starts, window.state, len(healed), banned))
    # A placeholder without an underscore, such as <lambda>, may be a string's real text, and so is shown.
    return Prompt(request, healed, window, hidden=frozenset(name for name in hidden if "_" in name))


def _path_comment(path: str) -> str:
    """Return the line that names a file to a model without tokens for that."""
    mark = "//" if language_of_path(path) in _SLASH_COMMENTS else "#"
    return f"{mark} {path}\n"


def _must_choose(window: Window) -> bool:
    """Tell whether the starts are real alternatives. A list with a bare `<` only says that no name follows."""
    return "<" not in window.starts


def _window_of(text: str) -> Window | None:
    try:
        return encode_window(text)
    except NotPythonError:
        return None


def _may_merge(pair: str, rest: str) -> bool:
    """Tell whether two tokens lie in the prompt's last run of letters, signs or spaces, which typing may retokenize.

    `pair` is their text, and `rest` is the text from the second one to the prompt's end.
    """
    is_word = pair.lstrip(" ").isalpha() and rest.isalpha()
    are_signs = re.fullmatch(r" ?[^\w\s]+", pair) and re.fullmatch(r"[^\w\s]+", rest)
    return pair.isspace() or (pair.isascii() and bool(is_word or are_signs))
