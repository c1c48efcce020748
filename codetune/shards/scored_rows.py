"""The validation rows as they are scored, by `train` and by `evaluate` alike."""

import functools
from dataclasses import replace
from pathlib import Path

import numpy as np
import tokenizers

from codetune.arrays import Array, offsets
from codetune.models.repo_formats import repo_format
from codetune.models.tokenizer import Tokenizer
from codetune.shards.manifest import Manifest
from codetune.shards.reader import Row, SplitReader


class ScoredRows(SplitReader):
    """The names of repositories and files are masked. They are no code, and a tuned model soon knows them by heart."""

    def __init__(self, folder: Path, manifest: Manifest, tokenizer: Tokenizer) -> None:
        super().__init__(folder, manifest, "validation")
        self._tokenizer = tokenizer
        # Names are masked only if several files of a repository may be joined into one sequence.
        layout = repo_format(tokenizer) if manifest.shares_pieces else None
        opening_tokens = [layout.repo, layout.file] if layout else []  # A name follows each of these.
        self._openers = [tokenizer.ids[token] for token in opening_tokens if token]
        self._ends_a_name = functools.cache(self._has_newline)

    def row(self, shard: int, number: int) -> Row:
        row = super().row(shard, number)
        return replace(row, mask=self._without_names(row)) if self._openers else row

    def _without_names(self, row: Row) -> Array:
        """Return a mask that is False on the names of repositories and files.

        A name runs from its opening token up to the line's end, the next control token or the piece's end.
        """
        mask = np.ones(len(row.tokens), bool)
        piece_ends = set(offsets(row.piece_lengths).tolist())
        for opener in np.flatnonzero(np.isin(row.tokens, self._openers)).tolist():
            place = opener + 1
            while place not in piece_ends and int(row.tokens[place]) not in self._controls:
                mask[place] = False
                if self._ends_a_name(int(row.tokens[place])):
                    break
                place += 1
        return mask

    @functools.cached_property
    def _controls(self) -> set[int]:
        return {*self._openers, *(self._tokenizer.ids[token] for token in self._tokenizer.control_tokens)}

    @functools.cached_property
    def _built(self) -> tokenizers.Tokenizer:
        return self._tokenizer.build()

    def _has_newline(self, token: int) -> bool:
        return "\n" in self._built.decode([token])
