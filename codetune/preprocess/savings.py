"""What SPy would save on a corpus, for any tokenizer. Nothing is written."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from codetune.encode.text import TextEncoder
from codetune.errors import CodetuneError
from codetune.preprocess.curation.exclusions import Exclusions
from codetune.preprocess.curation.steps import curate
from codetune.preprocess.languages import PYTHON
from codetune.preprocess.results import Saving
from codetune.preprocess.settings import CorpusSettings
from codetune.preprocess.sources.open import open_sources
from codetune.preprocess.vocabulary import find_tokenizer, prepare_vocabulary
from codetune.progress import OnProgress, Progress

_BATCH = 200


def run(settings: CorpusSettings, tokenizers: Sequence[str], on_progress: OnProgress) -> list[Saving]:
    settings = settings.resolved("code")
    encoders = [
        [
            TextEncoder(
                prepare_vocabulary(replace(settings, model=name, spy=spy), find_tokenizer(name)).tokenizer,
                fast=True,
            )
            for spy in (False, True)
        ]
        for name in tokenizers
    ]
    pairs, documents, counts = _pairs(settings, on_progress), 0, [[0, 0] for _ in tokenizers]
    while batch := list(itertools.islice(pairs, _BATCH)):
        documents += len(batch)
        for pair, count in zip(encoders, counts, strict=True):
            for form, texts in enumerate(zip(*batch, strict=True)):
                count[form] += sum(map(len, pair[form].encode(list(texts))))
    if not documents:
        raise CodetuneError(f"{', '.join(settings.dataset)} holds no Python that parses. Name other code.")
    return [Saving(name, documents, *count) for name, count in zip(tokenizers, counts, strict=True)]


def _pairs(settings: CorpusSettings, on_progress: OnProgress) -> Iterator[tuple[str, str]]:
    sources = open_sources(settings, on_progress, checksums=False)
    total, done, read = sum(source.size for source in sources), 0, 0
    for unit in (unit for source in sources for unit in source.units()):
        documents = unit.documents()[: settings.limit and settings.limit - read]
        for document in curate(documents, settings, Exclusions(), unit.held_out):
            if document.language == PYTHON:
                yield document.plain_text, document.text
        if (read := read + len(documents)) == settings.limit:
            return
        on_progress(Progress("Counting", done := done + unit.size, total, "bytes"))
