"""Bits per byte: how well a model predicts some code, whatever its tokenizer and whether or not it reads SPy."""

import itertools
import logging
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc
import torch

from codetune.encode.documents import Piece, StoredDocuments, is_folder
from codetune.errors import CodetuneError
from codetune.inference.devices import running
from codetune.inference.generator import Generator
from codetune.models.tokenizer import Tokenizer
from codetune.models.trained_on import Names, names_of
from codetune.preprocess.curation.exclusions import Exclusions
from codetune.preprocess.curation.steps import curate
from codetune.preprocess.phases.bin_packing import pieces_with_bos
from codetune.preprocess.recipe import Curation, Packing, Splitting
from codetune.progress import OnProgress, Progress
from codetune.sources.document import Document
from codetune.sources.languages import PYTHON
from codetune.sources.open import open_sources
from codetune.sources.settings import SourceSettings
from codetune.spy import decode, encode
from codetune.spy.syntax import is_python

log = logging.getLogger(__name__)


class _Text(NamedTuple):
    content: str
    is_plain_python: bool  # Then a model that reads SPy gets it converted.


@dataclass(frozen=True)
class EvalData:
    """The code to predict. With a `tokenizer`, all models read the stored `pieces`; else each tokenizes `texts`."""

    name: str
    source_bytes: int
    seq_length: int
    texts: list[_Text]
    pieces: list[Piece]
    names: list[Names]
    tokenizer: Tokenizer | None = None  # That of the pieces.
    is_spy: bool = False


def read_eval_data(name: str, limit: int | None, on_progress: OnProgress) -> EvalData:
    return _of_folder(name, limit) if is_folder(name) else _of_source(name, limit, on_progress)


def measure(generator: Generator, data: EvalData, on_progress: OnProgress) -> tuple[float, float]:
    """Return the bits and the tokens per source byte. As in training, a piece's first token is not predicted."""
    pieces = _pieces_for(generator, data)
    nats = 0.0
    for done, (ids, mask) in enumerate(pieces):
        on_progress(Progress(f"Scoring {generator.files.id}", done, len(pieces), "pieces"))
        tokens = torch.from_numpy(ids.astype(np.int64)).to(generator.model.device)
        with torch.no_grad(), running(generator.files.id):
            logits = generator.model(tokens[None], use_cache=False).logits[0, :-1].float()
        losses = torch.nn.functional.cross_entropy(logits, tokens[1:], reduction="none").cpu().numpy()
        nats += float(losses.sum() if mask is None else losses[mask[1:]].sum())
    count = sum(len(ids) if mask is None else int(mask.sum()) for ids, mask in pieces)
    return nats / math.log(2) / data.source_bytes, count / data.source_bytes


def fitted(data: EvalData, generators: list[Generator]) -> EvalData:
    """Return the data in one form that all the models can read, or refuse a model that cannot.

    The stored pieces stay if all can read them. Else the texts are used, in pieces that fit the shortest context.
    """
    if data.texts and data.tokenizer and not all(_reads_the_pieces(model, data) for model in generators):
        log.info(
            "A model cannot read the stored rows, so all get each file alone. `train` prints other figures."
        )
        data = replace(data, tokenizer=None)
    if len({generator.traits.spy for generator in generators}) > 1:
        # A model that reads SPy need not predict formatting. To be fair, the others get uniformly formatted code.
        texts = [
            text._replace(content=decode(encode(text.content))) if text.is_plain_python else text
            for text in data.texts
        ]
        data = replace(data, texts=texts)
    if not data.tokenizer:
        shortest = min(generator.files.context or data.seq_length for generator in generators)
        data = replace(data, seq_length=min(data.seq_length, shortest))
    for generator in generators:
        _check_fit(generator, data)
    return data


def _check_fit(generator: Generator, data: EvalData) -> None:
    if _exceeds_context(generator, data):
        raise CodetuneError(
            f"{generator.files.id} has {generator.files.context:,} positions, and pieces have {data.seq_length:,}. "
            "Pass as --dataset a shard folder with a shorter --seq-length."
        )
    if data.is_spy and not generator.traits.spy:
        raise CodetuneError(
            f"{generator.files.id} does not read SPy, and {data.name} no longer has the plain text. "
            "Pass the source as --dataset, or a folder made with --no-spy."
        )
    if data.tokenizer and not _cuts_alike(generator, data.tokenizer):
        raise CodetuneError(
            f"{generator.files.id} would cut the text of {data.name} into other tokens than are stored. "
            f"Make that folder again with `codetune preprocess --tokenizer {generator.files.id}`."
        )


def _reads_the_pieces(generator: Generator, data: EvalData) -> bool:
    assert data.tokenizer
    needs_spy = generator.traits.spy and any(text.is_plain_python for text in data.texts)
    return _cuts_alike(generator, data.tokenizer) and not needs_spy and not _exceeds_context(generator, data)


def _exceeds_context(generator: Generator, data: EvalData) -> bool:
    return (generator.files.context or math.inf) < data.seq_length


def _cuts_alike(generator: Generator, stored: Tokenizer) -> bool:
    """Tell whether a model would cut a text into the same tokens as the stored tokenizer did."""
    return generator.tokenizer.extends(stored) and max(generator.idioms.values(), default=0) < stored.size


def _pieces_for(generator: Generator, data: EvalData) -> list[Piece]:
    """Return the stored pieces, or else cut the texts into pieces of the model's own tokens, none of them masked."""
    if data.tokenizer:
        return data.pieces
    encoder = generator.encoder
    texts = [encode(text) if generator.traits.spy and is_plain else text for text, is_plain in data.texts]
    bos = np.array(encoder.bos, np.int64)
    return [
        (piece, None)
        for ids in encoder.encode(texts)
        for piece in pieces_with_bos(np.append(ids, encoder.eos), bos, data.seq_length)
    ]


def source_documents(name: str, limit: int | None, on_progress: OnProgress) -> list[Document]:
    """Return the documents that `preprocess` would keep, so that all models get the same ones."""
    settings = SourceSettings(dataset=(name,))
    sources = open_sources(settings, on_progress, checksums=False, role="validation")
    if sources[0].kind != "code":
        raise CodetuneError(
            f"{name} holds {sources[0].kind}. Preprocess them, and pass that folder as --dataset."
        )
    units = (unit for source in sources for unit in source.units())
    kept = (
        document
        for unit in units
        for document in curate(
            unit.documents(), Curation(spy=True), Splitting(), Exclusions(), held_out=False
        )
    )
    documents = list(itertools.islice(kept, limit))
    if not documents:
        raise CodetuneError(f"No document of {name} passes the filters. Check --dataset.")
    return documents


def _of_source(name: str, limit: int | None, on_progress: OnProgress) -> EvalData:
    documents = source_documents(name, limit, on_progress)
    texts = [_Text(document.plain_text, document.language == PYTHON) for document in documents]
    names = [names_of(document.content_hash, document.repo, document.path) for document in documents]
    source_bytes = sum(document.source_bytes for document in documents)
    return EvalData(name, source_bytes, Packing.seq_length, texts=texts, pieces=[], names=names)


def _of_folder(name: str, limit: int | None) -> EvalData:
    """Read a shard folder's held-out documents as their stored pieces, and if they are code, as texts too."""
    stored = StoredDocuments(name)
    manifest = stored.manifest
    records = list(itertools.islice(stored.records(pc.field("split") == "validation"), limit))
    takes_all = len(records) == manifest.splits["validation"].documents
    pieces = (
        stored.scored_pieces()
        if takes_all
        else [piece for record in records for piece in stored.pieces(record)]
    )
    size = max(sum(record["source_bytes"] for record in records), 1)
    names = [names_of(record["content_hash"], record["repo"], record["path"]) for record in records]
    data = EvalData(str(stored.place), size, manifest.seq_length, texts=[], pieces=pieces, names=names)
    if manifest.kind != "code":
        return replace(data, tokenizer=stored.tokenizer)
    texts = []
    for record in records:
        text = stored.text(record)
        is_plain_python = not manifest.holds_spy and record["language"] == PYTHON and is_python(text)
        texts.append(_Text(text, is_plain_python))
    # A piece may hold several files, some of which --limit left out. Without a tokenizer, `texts` is scored instead.
    keeps_pieces = takes_all or not manifest.shares_pieces
    return replace(
        data, texts=texts, is_spy=manifest.holds_spy, tokenizer=stored.tokenizer if keeps_pieces else None
    )
