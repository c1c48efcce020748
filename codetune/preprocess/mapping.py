"""Phase one. A unit of the source becomes a file of tokens and a record for each document, whoever runs it."""

import functools
import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from codetune.preprocess import curation
from codetune.preprocess.document import Document, draw
from codetune.preprocess.scratch import RECORDS, Scratch, write_array
from codetune.preprocess.settings import PreprocessSettings
from codetune.preprocess.sources.unit import Unit
from codetune.preprocess.tokenizing import TextEncoder
from codetune.shards.rows import Array
from codetune.shards.tokenizer import load_tokenizer

_SAVINGS_SAMPLE = 128_000  # This many characters of each unit are also tokenized as they came.


@dataclass(frozen=True)
class Recipe:
    """All that a worker needs to know of a run."""

    settings: PreprocessSettings
    scratch: Scratch
    tokenizer_sha256: str
    vocab_size: int
    fast: bool


@dataclass(slots=True)
class _Curated:
    document: Document
    record: dict[str, Any]
    plain_text: str


def map_unit(recipe: Recipe, number: int, unit: Unit) -> None:
    encoder = text_encoder(recipe.scratch.tokenizer, recipe.tokenizer_sha256, recipe.fast)
    curated = [_curate(document, unit, recipe.settings) for document in unit.documents()]
    kept = [item for item in curated if not item.document.dropped]
    sequences = _tokenize(kept, encoder)
    if recipe.settings.spy:
        _measure_savings(kept, encoder)
    write_array(recipe.scratch.tokens(number), np.concatenate([np.empty(0, encoder.dtype), *sequences]))
    recipe.scratch.write_records(number, _records(curated, unit.source))


@functools.lru_cache(1)
def text_encoder(folder: Path, sha256: str, fast: bool) -> TextEncoder:
    """Built once in each worker. The hash keeps a worker that outlives a run from using its old tokenizer."""
    return TextEncoder(load_tokenizer(folder), fast=fast)


def _curate(document: Document, unit: Unit, settings: PreprocessSettings) -> _Curated:
    if document.dropped:
        return _Curated(document, {}, "")
    curation.clean(document)
    plain_text, data = document.text, document.text.encode()
    digest = hashlib.sha256(data).digest()
    validation_draw = -1.0 if unit.held_out else draw(settings.seed, "validation", digest)
    sampled = settings.sample == 1 or draw(settings.seed, "sample", digest) < settings.sample
    may_validate = settings.validation_size or validation_draw < settings.held_out_share
    document.dropped = (
        curation.screen(document, len(data), settings)
        or (None if sampled or may_validate else "not_sampled")
        or curation.rewrite(document, settings)
    )
    record = {
        "content_hash": digest.hex(),
        "source_bytes": len(data),
        "characters": len(plain_text),
        "key": int.from_bytes(digest[:8]),
        "validation_draw": validation_draw,
        "sampled": sampled,
    }
    return _Curated(document, record, plain_text)


def _tokenize(kept: list[_Curated], encoder: TextEncoder) -> list[Array]:
    """The kept documents' tokens, in order, each between the tokenizer's own BOS and one EOS."""
    bos, eos = np.array(encoder.bos, encoder.dtype), np.array([encoder.eos], encoder.dtype)
    parts: list[Array] = []
    for item, ids in zip(kept, encoder.encode([item.document.text for item in kept]), strict=True):
        if not len(ids) or encoder.has_control(ids):
            item.document.dropped = "untokenizable"
            continue
        if encoder.alters(item.document.text):
            item.document.changes.append("altered_by_tokenizer")
        parts += (bos, ids, eos)
        item.record["lengths"] = [len(bos) + len(ids) + 1]
    return parts


def _measure_savings(kept: list[_Curated], encoder: TextEncoder) -> None:
    sample, characters = [], 0
    for item in sorted(kept, key=lambda item: item.record["key"]):
        if characters < _SAVINGS_SAMPLE:
            sample.append(item)
            characters += len(item.plain_text)
    for item, ids in zip(sample, encoder.encode([item.plain_text for item in sample]), strict=True):
        item.record["plain_tokens"] = len(encoder.bos) + len(ids) + 1


def _records(curated: Iterable[_Curated], source: str) -> pa.Table:
    blank = {
        "source_bytes": 0,
        "characters": 0,
        "key": 0,
        "validation_draw": 0.0,
        "sampled": False,
        "plain_tokens": 0,
    }
    described = ("location", "repo", "path", "licenses", "language", "changes", "dropped")
    rows = [
        blank
        | {name: getattr(item.document, name) for name in described}
        | item.record
        | {"source": source, "tokens": sum(item.record.get("lengths", ()))}
        for item in curated
    ]
    return pa.Table.from_pylist(rows, RECORDS)
