"""Checks a folder against its manifest: every byte, then what the bytes say."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from codetune.errors import CodetuneError
from codetune.files import sha256_of
from codetune.progress import OnProgress, Progress, ignore_progress
from codetune.shards.manifest import Manifest, Shard, inside
from codetune.shards.reader import map_shard
from codetune.shards.rows import ContentHash
from codetune.shards.tokenizer import FILES, Tokenizer, load_tokenizer

_THREADS = 8  # Hashing releases the interpreter, so these keep a fast disk busy.


def damaged_shards(
    folder: Path, manifest: Manifest, on_progress: OnProgress = ignore_progress, *, fingerprint: bool = False
) -> dict[str, str]:
    """A message for each shard that is wrong. With `fingerprint` the tokens are hashed too, in a second pass."""

    def problem(shard: Shard) -> str | None:
        try:
            check_file(folder, shard.path, shard.sha256, shard.bytes)
            _check_content(folder, manifest, shard, fingerprint)
        except CodetuneError as error:
            return str(error)
        return None

    problems, done, total = {}, 0, sum(shard.bytes for shard in manifest.shards)
    threads = ThreadPoolExecutor(_THREADS)
    try:
        for shard, message in zip(manifest.shards, threads.map(problem, manifest.shards), strict=True):
            if message:
                problems[shard.path] = message
            done += shard.bytes
            on_progress(Progress("Verifying", done, total, "bytes"))
    finally:
        threads.shutdown(cancel_futures=True)
    return problems


def check_file(folder: Path, path: str, sha256: str, size: int | None = None) -> None:
    file = inside(folder, path)
    if not file.exists():
        raise CodetuneError(f"{folder / path} is missing. Get it again.")
    if size is not None and (actual := file.stat().st_size) != size:
        raise CodetuneError(f"{folder / path} is damaged ({actual:,} bytes, not {size:,}). Get it again.")
    if sha256_of(file) != sha256:
        raise CodetuneError(f"{folder / path} is damaged (its checksum is not the manifest's). Get it again.")


def checked_tokenizer(folder: Path, manifest: Manifest) -> Tokenizer:
    """The folder's tokenizer, once it is known to be the one that the shards were made with."""
    for name in (*FILES, "special_tokens_map.json", "config.json"):
        path = f"tokenizer/{name}"
        if path in manifest.files:
            check_file(folder, path, manifest.files[path])
        elif (folder / path).exists():
            raise CodetuneError(
                f"{folder / path} is not in the manifest and would change the tokenizer. Remove it."
            )
    tokenizer = load_tokenizer(folder / "tokenizer")
    if (tokenizer.sha256, tokenizer.size) != (manifest.tokenizer.sha256, manifest.tokenizer.vocab_size):
        raise CodetuneError(
            f"{folder / 'tokenizer'} is not the tokenizer that the manifest names. Get it again."
        )
    return tokenizer


def _check_content(folder: Path, manifest: Manifest, shard: Shard, fingerprint: bool) -> None:
    content = ContentHash()
    for batch in map_shard(folder, manifest, shard):
        if (largest := int(batch.rows.tokens.max(initial=0))) >= manifest.tokenizer.vocab_size:
            raise CodetuneError(
                f"{folder / shard.path} is damaged (id {largest} is not in the vocabulary). Get it again."
            )
        if fingerprint:
            content.update(replace(batch.rows, mask=batch.mask(0, len(batch.rows.tokens))))
    if fingerprint and content.hexdigest() != shard.content_sha256:
        raise CodetuneError(
            f"{folder / shard.path} is damaged (its tokens are not those fingerprinted). Get it again."
        )
