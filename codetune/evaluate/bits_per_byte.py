"""Bits per byte: how well a model predicts some code, whatever its tokenizer and whether or not it reads SPy."""

import itertools
import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import torch

from codetune.arrays import Array
from codetune.errors import CodetuneError
from codetune.inference.generator import Generator
from codetune.models.tokenizer import Tokenizer
from codetune.network import is_url
from codetune.preprocess.curation.steps import curate
from codetune.preprocess.languages import PYTHON
from codetune.preprocess.phases.bin_packing import pieces_with_bos
from codetune.preprocess.settings import CorpusSettings
from codetune.preprocess.sources.open import open_sources
from codetune.progress import OnProgress, Progress
from codetune.shards.folder import ShardFolder, local_files
from codetune.shards.ledger import read_ledger
from codetune.shards.manifest import MANIFEST, Manifest
from codetune.shards.reader import SplitReader
from codetune.shards.verify import check_file, check_shard, checked_tokenizer
from codetune.spy import encode
from codetune.spy.syntax import is_python

Piece = tuple[Array, Array | None]  # Ids, and the mask of those that count.


@dataclass(frozen=True)
class EvalData:
    """Texts, which each model cuts into its own tokens. Conversations and gaps stay as `pieces`."""

    name: str
    source_bytes: int
    seq_length: int
    texts: list[tuple[str, bool]]  # Each with whether it is plain Python.
    pieces: list[Piece]
    tokenizer: Tokenizer | None = None  # That of the pieces.
    is_spy: bool = False


def read_eval_data(name: str, limit: int | None, on_progress: OnProgress) -> EvalData:
    is_folder = (
        ShardFolder(name).manifest_bytes() is not None
        if is_url(name) and "*" not in name
        else Path(name, MANIFEST).exists()
    )
    return _of_folder(ShardFolder(name), limit) if is_folder else _of_source(name, limit, on_progress)


def measure(generator: Generator, data: EvalData, on_progress: OnProgress) -> tuple[float, float]:
    """Bits per source byte, and tokens per source byte. As in training, a piece's first token is not predicted."""
    pieces, nats = _pieces_for(generator, data), 0.0
    for done, (ids, mask) in enumerate(pieces):
        on_progress(Progress(f"Scoring {generator.files.id}", done, len(pieces), "pieces"))
        tokens = torch.from_numpy(ids.astype(np.int64)).to(generator.model.device)
        with torch.no_grad():
            logits = generator.model(tokens[None], use_cache=False).logits[0, :-1].float()
        losses = torch.nn.functional.cross_entropy(logits, tokens[1:], reduction="none").cpu().numpy()
        nats += float(losses.sum() if mask is None else losses[mask[1:]].sum())
    count = sum(len(ids) if mask is None else int(mask.sum()) for ids, mask in pieces)
    return nats / math.log(2) / data.source_bytes, count / data.source_bytes


def fitted(data: EvalData, generators: list[Generator]) -> EvalData:
    """Texts are cut to the shortest context, so that all models see as much."""
    if data.texts:
        shortest = min(generator.files.context or data.seq_length for generator in generators)
        data = replace(data, seq_length=min(data.seq_length, shortest))
    for generator in generators:
        _check_fit(generator, data)
    return data


def _check_fit(generator: Generator, data: EvalData) -> None:
    if (generator.files.context or math.inf) < data.seq_length:
        raise CodetuneError(
            f"{generator.files.id} has {generator.files.context:,} positions, and pieces have {data.seq_length:,}. "
            "Pass as --dataset a shard folder with a shorter --seq-length."
        )
    if data.is_spy and not generator.traits.spy:
        raise CodetuneError(
            f"{generator.files.id} does not read SPy, and {data.name} no longer has the plain text. "
            "Pass the source as --dataset, or a folder made with --no-spy."
        )
    stored = data.tokenizer
    if stored and not (
        generator.tokenizer.extends(stored) and max(generator.idioms.values(), default=0) < stored.size
    ):
        raise CodetuneError(
            f"{generator.files.id} would cut the text of {data.name} into other tokens than are stored. "
            f"Make that folder again with `codetune preprocess --tokenizer {generator.files.id}`."
        )


def _pieces_for(generator: Generator, data: EvalData) -> list[Piece]:
    if data.tokenizer:
        return data.pieces
    encoder = generator.encoder
    texts = [encode(text) if generator.traits.spy and is_code else text for text, is_code in data.texts]
    bos = np.array(encoder.bos, np.int64)
    return [
        (piece, None)
        for ids in encoder.encode(texts)
        for piece in pieces_with_bos(np.append(ids, encoder.eos), bos, data.seq_length)
    ]


def _of_source(name: str, limit: int | None, on_progress: OnProgress) -> EvalData:
    """The documents that `preprocess` would keep, so that every model is judged on the same."""
    settings = CorpusSettings(dataset=(name,))
    sources = open_sources(settings, on_progress, checksums=False, role="validation")
    if sources[0].kind != "code":
        raise CodetuneError(
            f"{name} holds conversations. Preprocess them, and pass that folder as --dataset."
        )
    settings, units = settings.resolved("code"), (unit for source in sources for unit in source.units())
    kept = (
        document for unit in units for document in curate(unit.documents(), settings, None, held_out=False)
    )
    documents = list(itertools.islice(kept, limit))
    if not documents:
        raise CodetuneError(f"No document of {name} passes the filters. Check --dataset.")
    texts = [(document.plain_text, document.language == PYTHON) for document in documents]
    return EvalData(
        name, sum(document.source_bytes for document in documents), settings.seq_length, texts, []
    )


def _of_folder(place: ShardFolder, limit: int | None) -> EvalData:
    manifest = place.manifest()
    shards = manifest.splits["validation"].shards
    if not shards:
        raise CodetuneError(f"{place} has no validation split. Pass another --dataset.")
    folder = local_files(place, manifest, [*manifest.files, *(shard.path for shard in shards)])
    for shard in shards:
        check_shard(folder, manifest, shard, fingerprint=False)
    tokenizer, documents = checked_tokenizer(folder, manifest), _validation(folder, manifest)[:limit]
    pieces = [piece for _, _, own in documents for piece in own]
    data = EvalData(
        str(place), max(sum(size for size, _, _ in documents), 1), manifest.seq_length, [], pieces
    )
    if manifest.kind != "code" or manifest.settings.get("fim_rate"):
        return replace(data, tokenizer=tokenizer)
    built, texts = tokenizer.build(), []
    for _, language, own in documents:
        text = built.decode(np.concatenate([ids for ids, _ in own]).tolist(), skip_special_tokens=True)
        texts.append((text, not manifest.holds_spy and language == PYTHON and is_python(text)))
    return replace(data, texts=texts, is_spy=manifest.holds_spy)


def _validation(folder: Path, manifest: Manifest) -> list[tuple[int, str | None, list[Piece]]]:
    """Each document's source bytes, language and pieces."""
    reader, documents = SplitReader(folder, manifest, "validation"), []
    for path in manifest.ledger_files:
        check_file(folder, path, manifest.files[path])
        ledger = read_ledger(folder, path, ["split", "source_bytes", "language", "pieces"])
        for record in ledger.filter(pc.field("split") == "validation").to_pylist():
            pieces = []
            for piece in record["pieces"]:
                row, span = (
                    reader.row(piece["shard"], piece["row"]),
                    slice(piece["start"], piece["start"] + piece["length"]),
                )
                pieces.append((row.tokens[span], None if row.mask is None else row.mask[span]))
            documents.append((record["source_bytes"], record["language"], pieces))
    return documents
