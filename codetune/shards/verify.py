"""Checks a folder against its manifest: checksums, then layout and token ids."""

import logging
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

from codetune.errors import CodetuneError
from codetune.files import sha256_of
from codetune.models.tokenizer import FILES, Tokenizer, load_tokenizer
from codetune.progress import OnProgress, Progress, ignore_progress
from codetune.shards.card import CARD
from codetune.shards.folder import ShardFolder, local_files
from codetune.shards.ledger import read_ledger
from codetune.shards.manifest import MANIFEST, Manifest, Shard, inside
from codetune.shards.reader import map_shard
from codetune.shards.rows import ContentHash
from codetune.shards.tally import Tally

log = logging.getLogger(__name__)

_THREADS = 8  # Hashing releases the interpreter, so these keep a fast disk busy.


def problems_of(
    place: ShardFolder, on_progress: OnProgress, manifest: Manifest | None = None
) -> dict[str, str]:
    """Return a message, by path, for each file that is damaged, missing or not in the manifest.

    `manifest` defaults to the folder's own. An edited card (README.md) is only warned of.
    """
    manifest = manifest or place.manifest()
    problems, tallies = _check_listed_files(place, manifest, on_progress)
    for path in sorted(place.names() - manifest.listing.keys()):
        problems[path] = f"{place}/{path} is not in the manifest, and other tools would read it. Remove it."
    is_ledger_whole = len(tallies) == len(manifest.ledger_files)
    if is_ledger_whole and (contradiction := _contradiction(str(place), manifest, tallies)):
        problems[MANIFEST] = contradiction
    card_problem = problems.pop(CARD, "")
    if "checksum" in card_problem:
        log.warning("%s/%s has been edited, so trust the manifest over it.", place, CARD)
    elif card_problem:  # Put back last, since it matters least.
        problems[CARD] = card_problem
    return problems


def _check_listed_files(
    place: ShardFolder, manifest: Manifest, on_progress: OnProgress
) -> tuple[dict[str, str], list[Tally]]:
    """Return a message, by path, for each listed file that is wrong, and the totals of each sound ledger file.

    A remote folder's files are fetched, checked and deleted one by one.
    """
    shards = {shard.path: shard for shard in manifest.shards}
    tallies: list[Tally] = []

    def check(folder: Path, path: str) -> None:
        if path in shards:
            check_shard(folder, manifest, shards[path], fingerprint=True)
        else:
            check_file(folder, path, manifest.files[path])
        if path.startswith("documents/"):
            tallies.append(_tally_of(folder, path))

    def check_remote(folder: Path, path: str) -> None:
        place.fetch(path, manifest.listing[path], folder / path)
        check(folder, path)
        if path not in manifest.tokenizer_files:  # Those stay, to be loaded together below.
            (folder / path).unlink()

    with tempfile.TemporaryDirectory() as temporary:
        folder = place.folder or Path(temporary)
        check_path = partial(check if place.folder else check_remote, folder)
        problems = _failures(check_path, list(manifest.listing), on_progress)
        if problems.keys().isdisjoint(manifest.tokenizer_files):
            problems |= _failures(
                lambda _: checked_tokenizer(folder, manifest), ["tokenizer"], ignore_progress
            )
    # Messages name the user's folder, not the temporary one.
    return {path: text.replace(str(folder), str(place)) for path, text in problems.items()}, tallies


def check_totals(place: ShardFolder, manifest: Manifest) -> None:
    """Check the manifest's counts against the ledger. Training can do without the ledger, so a lost one only warns."""
    tallies = []
    try:
        folder = local_files(place, manifest, manifest.ledger_files)
        for path in manifest.ledger_files:
            check_file(folder, path, manifest.files[path])
            tallies.append(_tally_of(folder, path))
    except CodetuneError as error:
        log.warning("The manifest cannot be checked against the ledger: %s", error)
        return
    if contradiction := _contradiction(str(place), manifest, tallies):
        raise CodetuneError(contradiction)


def _tally_of(folder: Path, path: str) -> Tally:
    tally = Tally()
    tally.count(read_ledger(folder, path))
    return tally


def _contradiction(place: str, manifest: Manifest, tallies: list[Tally]) -> str | None:
    """Return a message if a field of the manifest differs from the ledger's totals."""
    total = Tally()
    for tally in tallies:
        total.add(tally)
    field = total.contradicted(manifest)
    return field and f"{place}/{MANIFEST} has been edited: its {field} is not the ledger's. Get it again."


def require_whole(place: ShardFolder, on_progress: OnProgress, manifest: Manifest) -> None:
    """Raise an error for the first fault in any file but the card, which nothing needs."""
    for path, problem in problems_of(place, on_progress, manifest).items():
        if path != CARD:
            raise CodetuneError(problem)


def damaged_shards(
    folder: Path, manifest: Manifest, on_progress: OnProgress, chosen: list[Shard] | None = None
) -> dict[str, str]:
    """Return a message, by path, for each shard whose checksum, layout or ids are wrong.

    It checks the `chosen` shards, or else all. Unlike `codetune verify`, it does not hash their tokens.
    """
    shards = {shard.path: shard for shard in chosen or manifest.shards}
    return _failures(
        lambda path: check_shard(folder, manifest, shards[path], fingerprint=False), list(shards), on_progress
    )


def _failures(check: Callable[[str], object], paths: list[str], on_progress: OnProgress) -> dict[str, str]:
    """Run a check on each path in threads, and return the messages of those that fail."""

    def problem(path: str) -> str | None:
        try:
            check(path)
        except CodetuneError as error:
            return str(error)
        return None

    problems = {}
    threads = ThreadPoolExecutor(_THREADS)
    try:
        messages = threads.map(problem, paths)
        for done, (path, message) in enumerate(zip(paths, messages, strict=True), 1):
            if message:
                problems[path] = message
            on_progress(Progress("Verifying", done, len(paths), "files"))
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
    """Return the folder's tokenizer, once it is known to be the one that the shards were made with."""
    for name in (*FILES, "special_tokens_map.json", "config.json", "chat_template.json"):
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
    if manifest.kind == "code" and manifest.settings.get("spy") and "<block_start>" not in tokenizer.ids:
        raise CodetuneError(
            f"{folder / MANIFEST} has been edited: settings.spy is on, and the tokenizer has no SPy. Get it again."
        )
    return tokenizer


def check_shard(folder: Path, manifest: Manifest, shard: Shard, *, fingerprint: bool) -> None:
    """Check a shard's checksum, layout and ids. With `fingerprint`, its tokens are hashed too."""
    check_file(folder, shard.path, shard.sha256, shard.bytes)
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
