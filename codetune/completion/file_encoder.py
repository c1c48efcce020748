"""Turns a repository's files into the ids that a model would write for them."""

import functools
from contextlib import suppress

from codetune import spy
from codetune.arrays import Array
from codetune.encode.text import FastTokenizerDiffersError, TextEncoder
from codetune.inference.generator import Generator
from codetune.retrieval.windows import CodeFile
from codetune.sources.languages import PYTHON, language_of_path

_FILES_AT_ONCE = 200


class RepositoryEncoder:
    def __init__(self, generator: Generator) -> None:
        self._generator = generator

    def encode(self, files: list[CodeFile]) -> list[Array]:
        """Return each file's ids. Where the fast tokenizer proves wrong, the model's own encodes the batch."""
        encoded = []
        for start in range(0, len(files), _FILES_AT_ONCE):
            texts = list(map(self._text_of, files[start : start + _FILES_AT_ONCE]))
            try:
                encoded += self._fast.encode(texts)
            except FastTokenizerDiffersError:
                encoded += self._generator.encoder.encode(texts)
        return encoded

    @functools.cached_property
    def _fast(self) -> TextEncoder:
        return TextEncoder(self._generator.tokenizer, fast=True)

    def _text_of(self, file: CodeFile) -> str:
        if self._generator.traits.spy and language_of_path(file.path) == PYTHON:
            with suppress(ValueError):  # It does not parse.
                return spy.encode(file.text)
        return file.text
