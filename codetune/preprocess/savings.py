"""What SPy would save on a corpus, for any tokenizer. Nothing is written."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow.compute as pc

from codetune.encode.documents import StoredDocuments
from codetune.encode.text import TextEncoder
from codetune.errors import CodetuneError
from codetune.preprocess.curation.exclusions import Exclusions
from codetune.preprocess.curation.steps import curate
from codetune.preprocess.recipe import Curation, Encoding, Splitting
from codetune.preprocess.results import Saving
from codetune.preprocess.vocabulary import Vocabulary, find_tokenizer, read_vocabulary, vocabulary_from
from codetune.progress import OnProgress, Progress
from codetune.sources.languages import PYTHON
from codetune.sources.open import open_sources
from codetune.sources.settings import SourceSettings
from codetune.spy import encode
from codetune.spy.syntax import is_python

_BATCH = 200
_SAMPLE_CHARACTERS = 200_000


def run(
    sources: tuple[str, ...], tokenizers: Sequence[str], limit: int | None, on_progress: OnProgress
) -> list[Saving]:
    """Count the tokens of the sources' Python with each tokenizer, once as it is and once as SPy."""
    encoders = [_encoders(read_vocabulary(find_tokenizer(name), name), name) for name in tokenizers]
    pairs = _pairs(sources, limit, on_progress)
    documents = 0
    python_tokens = [0] * len(tokenizers)
    spy_tokens = [0] * len(tokenizers)
    while batch := list(itertools.islice(pairs, _BATCH)):
        documents += len(batch)
        for number, (plain_encoder, spy_encoder) in enumerate(encoders):
            python_tokens[number] += sum(map(len, plain_encoder.encode([python for python, _ in batch])))
            spy_tokens[number] += sum(map(len, spy_encoder.encode([spy for _, spy in batch])))
    if not documents:
        raise CodetuneError(f"{', '.join(sources)} holds no Python that parses. Name other code.")
    return [Saving(name, documents, python_tokens[n], spy_tokens[n]) for n, name in enumerate(tokenizers)]


def saving_in_folder(folder: Path) -> Saving | None:
    """Return what SPy would save on the first Python files of a folder made without it, or None if none parses."""
    stored = StoredDocuments(str(folder), held_out_for=None)
    texts = []
    characters = 0
    for record in stored.records((pc.field("split") == "train") & (pc.field("language") == PYTHON)):
        text = stored.text(record)
        characters += len(text)
        if is_python(text):
            texts.append(text)
        if characters >= _SAMPLE_CHARACTERS:
            break
    if not texts:
        return None
    name = stored.manifest.model.id
    try:
        plain, spy = _encoders(Vocabulary(stored.tokenizer, {}), name, fast=False)
    except CodetuneError:  # This tokenizer cannot hold SPy.
        return None
    python_tokens = sum(map(len, plain.encode(texts)))
    spy_tokens = sum(map(len, spy.encode([encode(text) for text in texts])))
    return Saving(name, len(texts), python_tokens, spy_tokens)


def _encoders(vocabulary: Vocabulary, name: str, fast: bool = True) -> list[TextEncoder]:
    """Return an encoder for plain Python, and one for SPy."""
    vocabularies = [vocabulary_from(vocabulary, Encoding(spy=spy), name, "code") for spy in (False, True)]
    return [TextEncoder(prepared.tokenizer, fast=fast) for prepared in vocabularies]


def _pairs(names: tuple[str, ...], limit: int | None, on_progress: OnProgress) -> Iterator[tuple[str, str]]:
    """Yield each Python document among the first `limit` of the sources, as it is and as SPy."""
    sources = open_sources(SourceSettings(dataset=names), on_progress, checksums=False)
    total = sum(source.size for source in sources)
    done = 0
    read = 0
    for unit in (unit for source in sources for unit in source.units()):
        still_wanted = limit - read if limit else limit
        documents = unit.documents()[:still_wanted]
        for document in curate(documents, Curation(spy=True), Splitting(), Exclusions(), unit.held_out):
            if document.language == PYTHON:
                yield document.plain_text, document.text
        read += len(documents)
        if read == limit:
            return
        done += unit.size
        on_progress(Progress("Counting", done, total, "bytes"))
