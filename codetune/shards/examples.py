"""Decodes stored rows, with their loss mask, for `inspect --show` and the report."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import tokenizers

from codetune.arrays import offsets
from codetune.shards.folder import ShardFolder, local_files
from codetune.shards.manifest import Manifest
from codetune.shards.reader import Row, SplitReader
from codetune.shards.verify import check_shard, checked_tokenizer

_CONTEXT = 4  # A character has at most this many bytes, and so this many tokens.


@dataclass(frozen=True)
class Example:
    """One piece of a row: a conversation, a document, or a row's length of one."""

    row: int
    tokens: list[str]  # A token that holds the start of a character is empty, and the last has all of it.
    trained: list[bool]
    spelled: tuple[int, ...] = ()  # The tokens that go on with the mere text of a control token.

    def spans(self) -> list[tuple[str, bool]]:
        runs = itertools.groupby(zip(self.tokens, self.trained, strict=True), key=lambda pair: pair[1])
        return [("".join(text for text, _ in run), is_trained) for is_trained, run in runs]


def first_examples(place: ShardFolder, count: int) -> list[Example]:
    return list(itertools.islice(examples(place, place.manifest()), count))


def examples(place: ShardFolder, manifest: Manifest, step: int = 1) -> Iterator[Example]:
    """Yield the pieces of every `step`th training row."""
    folder = local_files(place, manifest, manifest.tokenizer_files)
    stored = checked_tokenizer(folder, manifest)
    tokenizer = stored.build()
    control = stored.control_pattern
    reader = SplitReader(folder, manifest, "train")
    first = 0
    for shard in manifest.splits["train"].shards:
        if numbers := range(first + -first % step, first + shard.rows, step):
            check_shard(local_files(place, manifest, [shard.path]), manifest, shard, fingerprint=False)
        for number in numbers:
            yield from _pieces(reader[number], number, tokenizer, control)
        first += shard.rows


def _pieces(
    row: Row, number: int, tokenizer: tokenizers.Tokenizer, control: re.Pattern[str]
) -> Iterator[Example]:
    trained = np.ones(len(row.tokens), bool) if row.mask is None else row.mask
    for start, end in itertools.pairwise(offsets(row.piece_lengths).tolist()):
        texts = _texts(row.tokens[start:end].tolist(), tokenizer)
        starts = offsets(np.array(list(map(len, texts))))
        inside = (
            np.searchsorted(starts, [found.start() + 1, found.end()])
            for found in control.finditer("".join(texts))
        )
        spelled = tuple(index for first, last in inside for index in range(first, last))
        yield Example(number, texts, [False, *trained[start + 1 : end].tolist()], spelled)


def _texts(ids: list[int], tokenizer: tokenizers.Tokenizer) -> list[str]:
    """Return each token's text. It is decoded after the one before, because SentencePiece drops an opening space."""
    texts = []
    context_start = 0
    start = 0
    for end in range(1, len(ids) + 1):
        text = tokenizer.decode(ids[context_start:end], skip_special_tokens=False)
        # The replacement character shows half a character, whose text goes to the token that completes it.
        if text.endswith("\ufffd") and end - start < _CONTEXT and end < len(ids):
            texts.append("")
        else:
            texts.append(text[len(tokenizer.decode(ids[context_start:start], skip_special_tokens=False)) :])
            context_start = start
            start = end
    return texts
