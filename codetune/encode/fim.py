"""Fill-in-the-middle (Bavarian et al., arXiv:2207.14255): a text is cut in three, and its middle goes last."""

import itertools
from typing import NamedTuple

import numpy as np

from codetune.arrays import Array
from codetune.draws import draw
from codetune.encode.gap_records import GapRecord
from codetune.encode.gaps import editors_gap
from codetune.encode.text import TextEncoder, inner_encoder
from codetune.models.fim_formats import FORMATS, fim_format
from codetune.models.tokenizer import Tokenizer

_SHARE_OF_THE_SUFFIX = 0.25  # Of the room beside a middle, where both sides must be cut.
_LEAST_CONTEXT = 0.125  # Of a row. A gap whose middle leaves less room for its context is dropped.
_MARKS = 4  # An example has a token before its prefix, its suffix and its middle, and one at its end.
_SPARE_PARTS = 1.1  # A long text is cut into a tenth more parts than it would fill rows.


class RecordedGap(NamedTuple):
    ids: Array
    mask: Array  # True for the middle and the token that ends it.
    is_cut: bool


class FimOptions(NamedTuple):
    rate: float  # The share of documents that get gaps.
    spm_rate: float  # The share of examples in the order suffix, prefix, middle.
    seed: int
    seq_length: int
    as_editors: bool = False  # Most gaps are then lines and blocks.


class Infiller:
    """Builds examples and prompts with a gap, in the tokenizer's own format or else the default one."""

    def __init__(self, tokenizer: Tokenizer, encoder: TextEncoder) -> None:
        self._encoder = inner_encoder(tokenizer, encoder)
        self._format = fim_format(tokenizer) or FORMATS[0]
        self._ids = tokenizer.ids
        self._prefix_encoder = encoder if self._format.opens_prefix else self._encoder
        self._bos = encoder.bos
        self._end = self._ids.get(self._format.end or "", encoder.eos)  # The token after the middle.

    @property
    def ends_with_eos(self) -> bool:
        return self._format.end is None

    @property
    def puts_suffix_first(self) -> bool:
        return self._format.suffix_first

    def prompt(self, prefix: str, suffix: str) -> list[int]:
        return list(self._laid_out(prefix, "", suffix, spm=False)[:-1].tolist())

    def recorded(self, gap: GapRecord, seq_length: int) -> RecordedGap | str:
        """Return the tokens of a gap that a record gives, or else the reason to drop it.

        What exceeds a row is cut from the ends that are far from the gap, as an editor would cut it.
        """
        prefix, middle, suffix = self._encoded(*gap)
        if any(map(self._encoder.has_control, (prefix, middle, suffix))):
            return "untokenizable"
        without_context = self._joined(prefix[:0], middle, suffix[:0], spm=False)
        room = seq_length - len(without_context)
        if room < min(len(prefix) + len(suffix), seq_length * _LEAST_CONTEXT):
            return "too_long"
        room_for_suffix = max(int(room * _SHARE_OF_THE_SUFFIX), room - len(prefix))
        from_suffix = min(len(suffix), room_for_suffix)
        from_prefix = min(len(prefix), room - from_suffix)
        ids = self._joined(prefix[len(prefix) - from_prefix :], middle, suffix[:from_suffix], spm=False)
        mask = np.zeros(len(ids), bool)
        mask[-len(middle) - 1 :] = True
        return RecordedGap(ids, mask, is_cut=room < len(prefix) + len(suffix))

    def examples(
        self, text: str, tokens: int, key: int, options: FimOptions, lead: str = ""
    ) -> list[Array] | None:
        """Return a document's examples with gaps, or None if it is not drawn or cannot be cut to fit a row.

        A long document becomes several, so that each lies whole in a row. `tokens` is the text's length in tokens,
        `key` is the document's own seed for the draws, and `lead` is text to open each prefix, such as the file's path.
        """
        room = max(options.seq_length - len(self._bos) - _MARKS, 1)
        if draw(options.seed, "fim", key.to_bytes(8)) >= options.rate:
            return None
        examples: list[Array] = []
        waiting = _divided(text, tokens / room)[::-1]  # A stack, with the earliest part on top.
        while waiting:
            part = waiting.pop()
            example = self._example(part, f"{key} {len(examples)}".encode(), options, lead)
            if len(example) <= options.seq_length:
                examples.append(example)
            elif len(part) > 1:
                waiting += _divided(part, len(example) / room)[::-1]
            else:
                return None
        return examples

    def _example(self, text: str, key: bytes, options: FimOptions, lead: str) -> Array:
        """Return one example of a text. Its gap lies between two random places, unless an editor's gap is drawn."""
        cuts = [draw(options.seed, f"cut {n}", key) for n in (1, 2)]
        start, end = sorted(int(cut * (len(text) + 1)) for cut in cuts)
        if options.as_editors:
            kind, place, share = (draw(options.seed, f"gap {n}", key) for n in range(3))
            if gap := editors_gap(text, kind, place, share):
                start, end = gap
        spm = draw(options.seed, "order", key) < options.spm_rate
        return self._laid_out(lead + text[:start], text[start:end], text[end:], spm)

    def _laid_out(self, prefix: str, middle: str, suffix: str, spm: bool) -> Array:
        """Return an example's ids in the model's own order. `spm` asks for the suffix before the prefix."""
        if not self._format.middle or (spm and not self._format.suffix_first):
            # No control token will stand between prefix and middle, so they are tokenized as one text.
            prefix = prefix + middle
            middle = ""
        return self._joined(*self._encoded(prefix, middle, suffix), spm=spm)

    def _encoded(self, prefix: str, middle: str, suffix: str) -> tuple[Array, Array, Array]:
        prefix_ids = self._prefix_encoder.encode([prefix], sampled=False)[0]
        middle_ids, suffix_ids = self._encoder.encode([middle, suffix], sampled=False)
        return prefix_ids, middle_ids, suffix_ids

    def _joined(self, prefix_ids: Array, middle_ids: Array, suffix_ids: Array, spm: bool) -> Array:
        """Join the parts with the format's marks. For `spm`, the caller has put the middle into `prefix_ids`."""
        form = self._format
        prefix_mark, suffix_mark, middle_mark = (
            [self._ids[token]] if token else [] for token in (form.prefix, form.suffix, form.middle)
        )
        if form.suffix_first:
            parts = [suffix_mark, suffix_ids, prefix_mark, prefix_ids, middle_mark, middle_ids]
        elif spm:
            parts = [prefix_mark, suffix_mark, suffix_ids, middle_mark, prefix_ids]
        else:
            parts = [prefix_mark, prefix_ids, suffix_mark, suffix_ids, middle_mark, middle_ids]
        return np.concatenate(
            [np.asarray(part, self._encoder.dtype) for part in (self._bos, *parts, [self._end])]
        )


def _divided(text: str, rows: float) -> list[str]:
    """Cut a text that would fill `rows` rows into parts of about a row, each ending with a line if one ends nearby."""
    if rows <= 1:
        return [text]
    part_count = int(rows * _SPARE_PARTS) + 1
    step = max(int(len(text) / part_count), 1)
    cuts = []
    for cut in range(step, len(text) - step // 2, step):  # A rest of up to half a step joins the last part.
        line_break = text.rfind("\n", cut - step // 4, cut)
        cuts.append(line_break + 1 if line_break >= 0 else cut)
    return [text[start:end] for start, end in itertools.pairwise([0, *cuts, len(text)])]
