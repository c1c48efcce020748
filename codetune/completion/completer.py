"""Goes from a cursor to a suggestion: retrieve, fit, prompt, decode, end."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from codetune.arrays import Array
from codetune.completion.answers import Answer, Backend, answer
from codetune.completion.code import Code, cleaned, newest_within
from codetune.completion.file_encoder import RepositoryEncoder
from codetune.completion.language import is_surely_python
from codetune.completion.line_fit import is_inside_word
from codetune.completion.memory import RepositoryMemory
from codetune.completion.policy import Policy
from codetune.completion.prompts import Prompt, Prompter
from codetune.completion.suggestion import Suggestion
from codetune.inference.generator import USUAL_CONTEXT, Generator
from codetune.inference.sampling import Sampling
from codetune.retrieval.counts import Counts, TokenTable
from codetune.retrieval.edited import parts_not_sent
from codetune.retrieval.index import Index, Indexing
from codetune.retrieval.windows import CodeFile

_NEARBY = 30_000  # The most characters that are counted of each text that an editor sends.
_CONTEXT_CHARACTERS = 1000  # The end of the prefix that is encoded, to be looked up in the counts.
_READ_AHEAD = 256  # Tokens, after which a waiting request may take over.
NOTHING = Answer("", "", 0, is_cut_short=False, fault=None)


@dataclass(frozen=True)
class Limits:
    """What an editor asks of one answer."""

    sampling: Sampling
    stop: Sequence[str] = ()
    least_indent: int = 0
    seconds: float | None = None  # For writing, once a line is whole.
    wants_line_end: bool = True
    min_confidence: float | None = None  # In the place of the policy's.
    # It gets text with which the suggestion is sure to start, and ends the answer by returning True.
    is_hopeless: Callable[[str], bool] = lambda start: False


class Completer:
    def __init__(self, generator: Generator, backend: Backend, policy: Policy) -> None:
        self.generator = generator
        self.backend = backend
        self.is_in_process = backend is generator
        self.policy = policy
        self.prompter = Prompter(generator)
        self.context = generator.files.context or USUAL_CONTEXT
        self.room = min(policy.prompt_tokens, self.context)
        self.takes_suffix = self.prompter.takes_suffix(policy.suffix)
        # A repository's token counts are mixed into the model's scores, which a remote backend does not allow.
        encode = RepositoryEncoder(generator).encode if self.is_in_process else None
        self.indexing = Indexing(searches=policy.retrieval_tokens > 0, encode=encode)
        self._nearby_table = functools.lru_cache(16)(self._table_of)
        self._nearby_ids = functools.lru_cache(64)(self._ids_of)
        self._last: tuple[Code, Sampling] | None = None

    def complete(
        self,
        code: Code,
        index: Index | None,
        limits: Limits,
        send: Callable[[str], bool] = lambda text: False,
    ) -> Answer:
        """Return the suggestion. `send` gets it piece by piece, and stops it by returning True.

        Nothing is suggested inside a word whose end the model cannot see. Unless the least confidence is 0, nothing is
        suggested in code that SPy may have misread either.
        """
        self._last = (code, limits.sampling)
        prompt = self.prompt(code, index, limits.sampling)
        min_confidence = (
            self.policy.min_confidence if limits.min_confidence is None else limits.min_confidence
        )
        if min_confidence and prompt.window and prompt.window.is_doubtful:
            return NOTHING
        if not prompt.sees_suffix and is_inside_word(code.prefix, code.rest_of_line):
            return NOTHING
        prompt = replace(prompt, request=replace(prompt.request, wants_chances=min_confidence > 0))
        suggestion = Suggestion(code, min_confidence, limits.least_indent, limits.seconds)
        pieces = []

        def on_text(text: str, chance: float) -> bool:
            pieces.append(suggestion.feed(text, chance))
            return send(pieces[-1]) or suggestion.is_over or limits.is_hopeless(suggestion.sure_start)

        sampling = self.within_context(limits.sampling, prompt)
        result = answer(self.prompter, self.backend, prompt, sampling, limits.stop, on_text)
        is_cut_short = result.is_cut_short and not suggestion.is_over
        rest = suggestion.finish(is_cut_short)
        pieces.append(rest if limits.wants_line_end else rest.rstrip("\r\n"))
        send(pieces[-1])
        return replace(result, text="".join(pieces), is_cut_short=is_cut_short)

    def within_context(self, sampling: Sampling, prompt: Prompt) -> Sampling:
        """Limit an answer to the positions that its prompt leaves."""
        room = max(self.context - len(prompt.request.ids), 1)
        return replace(sampling, max_new_tokens=min(sampling.max_new_tokens, room))

    def read_ahead(self, code: Code, index: Index | None, is_dropped: Callable[[], bool]) -> None:
        """Read the likely next prompt into the model's cache, in steps that are skipped once `is_dropped` says so.

        If `code` has only other files, they are combined with the text of the last completion.
        """
        sampling = Sampling()
        if not (code.prefix or code.others):
            return
        if self._last and not code.prefix:
            last_code, sampling = self._last
            code = replace(last_code, others=code.others)
        request = self.prompt(code, index, sampling).request
        step = _READ_AHEAD if self.is_in_process else len(request.ids)
        for end in range(step, len(request.ids) + step, step):
            if not is_dropped():
                self.backend.read(replace(request, ids=request.ids[:end]))

    def prompt(self, code: Code, index: Index | None, sampling: Sampling) -> Prompt:
        """Return the prompt for some code. With a suffix it is for a completion, and without for a continuation."""
        answer_room = min(sampling.max_new_tokens, self.context // 2)
        room = self.context - answer_room
        clean = cleaned(code)
        shown = code
        uses_counts = False
        if code.suffix is not None:
            room = min(room, self.room)
            uses_counts = bool(index and self.is_in_process)
            shown = replace(code, others=self._editor_files(clean, room, uses_counts))
        edited = index.edited_files(clean.prefix, clean.suffix or "", code.path) if index else []
        if index:
            shown = self._with_snippets(shown, clean.prefix, index, edited)
        is_spy = self.generator.traits.spy and is_surely_python(shown)
        if not self.takes_suffix:
            shown = replace(shown, suffix=None)
        prompt = self.prompter.code(shown, room, spy=is_spy)
        if not (index and uses_counts):
            return prompt
        memory = self._memory(clean, index, edited, prompt)
        return replace(prompt, request=replace(prompt.request, memory=memory))

    def _editor_files(self, code: Code, room: int, uses_counts: bool) -> list[tuple[str, str]]:
        """Return the editor's other files that go into the prompt."""
        # Each new file has the whole prompt read again. A policy without snippets avoids that, if counts can stand in.
        if uses_counts and not self.policy.retrieval_tokens:
            return []
        return newest_within(code.others, room, self.prompter.count, self.prompter.count_header)

    def _with_snippets(self, code: Code, query: str, index: Index, edited: list[CodeFile]) -> Code:
        """Add the index's snippets for `query`, and the path and repository if the editor did not name them."""
        tokens = self.policy.retrieval_tokens
        snippets = self.prompter.within(index.search(query, edited), tokens) if tokens else []
        path = code.path or (edited[0].path if edited else None)
        return replace(code, others=[*code.others, *snippets], path=path, repo=code.repo or index.name)

    def _memory(self, code: Code, index: Index, edited: list[CodeFile], prompt: Prompt) -> RepositoryMemory:
        """Return the token counts of the repository, in which the editor's text replaces the `edited` files.

        Those are the saved version of the cursor's file, and then its copies.
        """
        above = code.prefix.removesuffix(code.cursor_line)
        below = (code.suffix or "").partition("\n")[2]
        texts = [above[-_NEARBY:], below[:_NEARBY], *(text[:_NEARBY] for _, text in code.others)]
        if edited:
            texts += [part[:_NEARBY] for part in parts_not_sent(edited[0], code.prefix, code.suffix or "")]
        is_spy = prompt.window is not None
        nearby = self._nearby_table(tuple(texts), is_spy)
        counts = Counts([(nearby, nearby.mask_of(left_out=[])), *index.tables_without(edited)])
        context = prompt.request.ids
        if prompt.sees_suffix:  # Then the prompt's last ids are not the text before the cursor.
            context = self.prompter.ids(code.prefix[-_CONTEXT_CHARACTERS:].removesuffix(prompt.healed))
        return RepositoryMemory(counts, context, self.generator.ends_of_code)

    def _table_of(self, texts: tuple[str, ...], is_spy: bool) -> TokenTable:
        return TokenTable({str(number): self._nearby_ids(text, is_spy) for number, text in enumerate(texts)})

    def _ids_of(self, text: str, is_spy: bool) -> Array:
        return np.array(self.prompter.ids_of_part(text, is_spy), np.int32)
