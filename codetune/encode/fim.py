"""Fill-in-the-middle (Bavarian et al., arXiv:2207.14255): a text is cut in three, and its middle goes last."""

import itertools
from typing import NamedTuple

import numpy as np

from codetune.arrays import Array
from codetune.draws import draw
from codetune.encode.text import TextEncoder
from codetune.models.tokenizer import Tokenizer

# The tokens before the prefix, the suffix and the middle. A tokenizer that has none gets the first three.
SENTINELS = [
    *(
        tuple(spelling.format(part) for part in ("prefix", "suffix", "middle"))
        for spelling in ("<fim_{}>", "<fim-{}>", "<|fim_{}|>")
    ),
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),
]


def sentinels_of(tokenizer: Tokenizer) -> tuple[str, ...] | None:
    return next((names for names in SENTINELS if all(name in tokenizer.ids for name in names)), None)


class FimOptions(NamedTuple):
    rate: float
    spm_rate: float
    seed: int
    seq_length: int


class Infiller:
    def __init__(self, tokenizer: Tokenizer, encoder: TextEncoder) -> None:
        # A part follows a sentinel, so it must not get the space with which SentencePiece opens a text.
        inner = tokenizer.without_stray_spaces(opening="never")
        is_same = inner.definition["pre_tokenizer"] == tokenizer.definition.get("pre_tokenizer")
        self._encoder = encoder if is_same else TextEncoder(inner, fast=encoder.is_fast)
        self._bos, self._eos = encoder.bos, [encoder.eos]
        self._prefix, self._suffix, self._middle = (
            [tokenizer.ids[name]] for name in sentinels_of(tokenizer) or ()
        )

    def prompt(self, prefix: str, suffix: str) -> list[int]:
        before, after = (ids.tolist() for ids in self._encoder.encode([prefix, suffix]))
        return [*self._bos, *self._prefix, *before, *self._suffix, *after, *self._middle]

    def examples(self, text: str, tokens: int, key: int, options: FimOptions) -> list[Array] | None:
        """A long document becomes several, so that each lies whole in a row. None if it stays as it is."""
        room = options.seq_length - len(self._bos) - 4
        if draw(options.seed, "fim", key.to_bytes(8)) >= options.rate:
            return None
        examples, waiting = list[Array](), _divided(text, tokens / room)[::-1]
        while waiting:
            text = waiting.pop()
            example = self._example(text, f"{key} {len(examples)}".encode(), options)
            if len(example) <= options.seq_length:
                examples.append(example)
            elif len(text) > 1:
                waiting += _divided(text, len(example) / room)[::-1]
            else:
                return None
        return examples

    def _example(self, text: str, key: bytes, options: FimOptions) -> Array:
        start, end = sorted(int(draw(options.seed, f"cut {n}", key) * (len(text) + 1)) for n in (1, 2))
        if draw(options.seed, "order", key) < options.spm_rate:
            suffix, rest = self._encoder.encode([text[end:], text[:end]], sampled=False)
            parts = [self._prefix, self._suffix, suffix, self._middle, rest]
        else:
            prefix, suffix, middle = self._encoder.encode(
                [text[:start], text[end:], text[start:end]], sampled=False
            )
            parts = [self._prefix, prefix, self._suffix, suffix, self._middle, middle]
        return np.concatenate(
            [np.asarray(part, self._encoder.dtype) for part in (self._bos, *parts, self._eos)]
        )


def _divided(text: str, rows: float) -> list[str]:
    """Parts of about a row each, which end with a line where one ends nearby."""
    if rows <= 1:
        return [text]
    step = max(int(len(text) / (int(rows * 1.1) + 1)), 1)
    cuts = [
        text.rfind("\n", cut - step // 4, cut) + 1 or cut for cut in range(step, len(text) - step // 2, step)
    ]
    return [text[start:end] for start, end in itertools.pairwise([0, *cuts, len(text)])]
