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

_MOST_TOKENS_IN_A_CHARACTER = 4  # One for each of its bytes.


@dataclass(frozen=True)
class Example:
    """One piece of a row: a conversation, a document, or a row's length of one."""

    row: int
    tokens: list[str]  # A token that holds the start of a character is empty, and the last has all of it.
    trained: list[bool]
    # Where plain text spells a control token, the indexes of all its tokens but the first.
    spelled: tuple[int, ...] = ()

    def spans(self) -> list[tuple[str, bool]]:
        """Return the text in stretches, each with whether it is trained."""
        runs = itertools.groupby(zip(self.tokens, self.trained, strict=True), key=lambda pair: pair[1])
        return [("".join(text for text, _ in run), is_trained) for is_trained, run in runs]


def first_examples(place: ShardFolder, count: int) -> list[Example]:
    return list(itertools.islice(examples(place, place.manifest()), count))


def examples(place: ShardFolder, manifest: Manifest, step: int = 1) -> Iterator[Example]:
    """Yield an Example for each piece of every `step`th training row. Only their shards are fetched and checked."""
    folder = local_files(place, manifest, manifest.tokenizer_files)
    stored = checked_tokenizer(folder, manifest)
    tokenizer = stored.build()
    control = stored.control_pattern
    reader = SplitReader(folder, manifest, "train")
    first_row = 0
    for shard in manifest.splits["train"].shards:
        rows_to_skip = -first_row % step  # Up to the next multiple of `step`.
        numbers = range(first_row + rows_to_skip, first_row + shard.rows, step)
        if numbers:
            check_shard(local_files(place, manifest, [shard.path]), manifest, shard, fingerprint=False)
        for number in numbers:
            yield from _pieces(reader[number], number, tokenizer, control)
        first_row += shard.rows


def _pieces(
    row: Row, number: int, tokenizer: tokenizers.Tokenizer, control: re.Pattern[str]
) -> Iterator[Example]:
    """Decode each of the sequences that are packed into row `number`. `control` matches a control token's text."""
    trained = np.ones(len(row.tokens), bool) if row.mask is None else row.mask
    for start, end in itertools.pairwise(offsets(row.piece_lengths).tolist()):
        texts = _texts(row.tokens[start:end].tolist(), tokenizer)
        targets = [False, *trained[start + 1 : end].tolist()]  # A piece's first token is never a target.
        yield Example(row=number, tokens=texts, trained=targets, spelled=_spelled(texts, control))


def _spelled(texts: list[str], control: re.Pattern[str]) -> tuple[int, ...]:
    """Return the indexes of the tokens that continue a control token's text: (1, 2) for ["<|", "end", "|>"]."""
    starts = offsets(np.array(list(map(len, texts))))
    indexes: list[int] = []
    for found in control.finditer("".join(texts)):
        first, end = np.searchsorted(starts, [found.start() + 1, found.end()])
        indexes.extend(range(first, end))
    return tuple(indexes)


def _texts(ids: list[int], tokenizer: tokenizers.Tokenizer) -> list[str]:
    """Return each token's text. Where several tokens make up one character, the last has it and the others are "".

    A token is decoded together with the text before it, because SentencePiece drops a space that comes first.
    """
    texts = []
    context_start = 0  # Where the tokens of the previous text start.
    start = 0  # Where the tokens of the next text start.
    for end in range(1, len(ids) + 1):
        text = tokenizer.decode(ids[context_start:end], skip_special_tokens=False)
        ends_mid_character = text.endswith("\ufffd")
        if ends_mid_character and end - start < _MOST_TOKENS_IN_A_CHARACTER and end < len(ids):
            texts.append("")
        else:
            context = tokenizer.decode(ids[context_start:start], skip_special_tokens=False)
            texts.append(text[len(context) :])
            context_start = start
            start = end
    return texts
