"""Guesses the size of the job from the start of each source, to refuse one that cannot fit on the disk."""

import hashlib
import logging
import shutil
from pathlib import Path

from codetune.errors import CodetuneError
from codetune.preprocess.dedup.known import PreviousIndex
from codetune.preprocess.recipe import Packing, Recipe
from codetune.shards.manifest import MANIFEST, WORK
from codetune.shards.rows import token_type
from codetune.sources.unit import Source
from codetune.units import size_text

log = logging.getLogger(__name__)

_CHARACTERS_PER_TOKEN = 3.2  # On the low side for code, so that the guess errs towards more disk.
_BYTES_PER_RECORD = 400  # In the scratch files and the ledger together.
_BYTES_PER_ENTRY = 30  # Of the tokenizer, which is also among the scratch files.


def disk_needed(
    sources: list[Source], recipe: Recipe, vocab_size: int, workers: int, new_share: float = 1.0
) -> int:
    """Estimate the bytes that a run needs at its peak. `new_share` is the part that no previous folder has."""
    settings = recipe.splitting
    documents = sum(source.documents for source in sources)
    tokens = sum(source.characters for source in sources) / _CHARACTERS_PER_TOKEN * new_share
    if not settings.validation_size:
        tokens *= min(settings.sample + settings.held_out_share, 1)
    share_by_limit = (settings.limit or documents) / max(documents, 1)
    share_by_budget = (settings.max_tokens or tokens) / max(tokens, 1)
    share = min(1, share_by_limit, share_by_budget)
    return disk_for(documents * share, tokens * share, recipe.packing, vocab_size, workers)


def disk_for(documents: float, tokens: float, settings: Packing, vocab_size: int, workers: int) -> int:
    """Return the bytes on disk at the peak: the shards, the scratch tokens not yet deleted, records and tokenizer."""
    shards_in_flight = 2 * workers + 1  # As many as `Workers.in_order` runs ahead.
    at_peak = tokens + min(tokens, shards_in_flight * settings.shard_size)
    if settings.repo_context:  # Any shard may need any scratch file, so none is deleted before the end.
        at_peak = 2 * tokens
    stored = at_peak * token_type(vocab_size).itemsize + documents * _BYTES_PER_RECORD
    return int(stored + 2 * vocab_size * _BYTES_PER_ENTRY)


def unknown_share(sources: list[Source], known: PreviousIndex, limit: int | None) -> float:
    """Estimate the share of the sources' text that the previous folders lack, from a few units of each."""
    unknown = 0.0
    for source in sources:
        texts = [document.text for unit in source.spread_units(limit) for document in unit.documents()]
        new = [text for text in texts if not known.holds(hashlib.sha256(text.encode()).hexdigest())]
        unknown += source.characters * sum(map(len, new)) / max(sum(map(len, texts)), 1)
    return unknown / max(sum(source.characters for source in sources), 1)


def room_in(out: Path) -> int:
    """Return the free bytes, with those of unfinished work. A finished folder stays until it is replaced."""
    reusable = out / WORK if (out / MANIFEST).exists() else out
    written = sum(path.stat().st_size for path in reusable.rglob("*") if path.is_file())
    return shutil.disk_usage(out).free + written


def check_disk(needed: int, out: Path) -> None:
    free = shutil.disk_usage(out).free
    if needed > room_in(out):
        raise CodetuneError(
            f"This needs about {size_text(needed)} in {out}, which has {size_text(free)} free. "
            "Take a part with --max-tokens (500M needs about 1 GB), or choose another --out."
        )
    log.info("This needs up to about %s of disk; %s is free.", size_text(needed), size_text(free))
