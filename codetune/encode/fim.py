"""Fill-in-the-middle (Bavarian et al., arXiv:2207.14255): a text is cut in three, and its middle goes last."""

import itertools

import numpy as np

from codetune.arrays import Array
from codetune.draws import draw
from codetune.encode.text import TextEncoder
from codetune.models.tokenizer import Tokenizer
from codetune.preprocess.document import Document
from codetune.preprocess.settings import PreprocessSettings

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

    def examples(self, document: Document, ids: Array, settings: PreprocessSettings) -> list[Array] | None:
        """A long document becomes several, so that each lies whole in a row. None if it stays as it is."""
        key, room = document.key.to_bytes(8), settings.seq_length - len(self._bos) - 4
        if draw(settings.seed, "fim", key) >= settings.fim_rate:
            return None
        examples, waiting = list[Array](), _divided(document.text, len(ids) / room)[::-1]
        while waiting:
            text = waiting.pop()
            example = self._example(text, f"{document.key} {len(examples)}".encode(), settings)
            if len(example) <= settings.seq_length:
                examples.append(example)
            elif len(text) > 1:
                waiting += _divided(text, len(example) / room)[::-1]
            else:
                return None
        return examples

    def _example(self, text: str, key: bytes, settings: PreprocessSettings) -> Array:
        start, end = sorted(int(draw(settings.seed, f"cut {n}", key) * (len(text) + 1)) for n in (1, 2))
        if draw(settings.seed, "order", key) < settings.fim_spm_rate:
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
