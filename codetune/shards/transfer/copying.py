"""Copies a folder between any two places. A file that is already right is kept, and the manifest goes last."""

import hashlib
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path

from codetune.errors import CodetuneError, UsageError
from codetune.files import written_whole
from codetune.progress import OnProgress, Progress
from codetune.shards import destination
from codetune.shards.card import CARD
from codetune.shards.folder import ShardFolder
from codetune.shards.manifest import MANIFEST, Manifest, parse_manifest
from codetune.shards.transfer.uploading import Uploader
from codetune.shards.verify import require_whole

log = logging.getLogger(__name__)

_BATCH_FILES, _BATCH_BYTES = 50, 2_000_000_000  # The Hub makes a commit of each batch, and limits commits.


def copy(source: ShardFolder, target: ShardFolder, overwrite: bool, on_progress: OnProgress) -> Manifest:
    content = source.manifest_bytes()
    manifest = source.manifest() if content is None else parse_manifest(content, f"{source}/{MANIFEST}")
    require_two_places(source, target)
    if (card := source.sha256(CARD)) and card != manifest.files.get(CARD, card):
        log.warning("%s/%s has been edited, and is copied as it is.", source, CARD)
        manifest = manifest.model_copy(update={"files": manifest.files | {CARD: card}})
    if overwrite and target.manifest_bytes() not in (None, content):
        require_whole(source, on_progress, manifest)  # Before a whole folder makes way for it.
    total, done = len(manifest.listing), 0
    if target.folder:
        steps = _to_folder(source, target.folder, manifest, content or b"", overwrite)
    else:
        steps = _to_remote(source, target, manifest, content or b"", overwrite)
    for count in steps:
        on_progress(Progress("Copying", done := done + count, total, "files"))
    for gated in (entry for entry in manifest.sources if entry.terms):
        log.warning("%s is gated. Each recipient must accept its terms: %s", gated.name, gated.terms)
    return manifest


def require_two_places(source: ShardFolder, target: ShardFolder) -> None:
    if str(source) == str(target) or (
        source.folder and target.folder and source.folder.resolve() == target.folder.resolve()
    ):
        raise UsageError(f"{source} is both the source and the target. Name another target.")


def _to_folder(
    source: ShardFolder, folder: Path, manifest: Manifest, content: bytes, overwrite: bool
) -> Iterator[int]:
    target = ShardFolder(str(folder))
    with destination.claim(folder) as work:
        note = work / f"copying-{hashlib.sha256(content).hexdigest():.16}"
        was_whole = target.manifest_bytes() == content
        if not (was_whole or (note.exists() and not (folder / MANIFEST).exists())):
            if not overwrite and ((folder / MANIFEST).exists() or destination.holds_work(folder)):
                raise CodetuneError(
                    f"{folder} holds other shards. Pass --overwrite, or choose another folder."
                )
            destination.clear(folder)
        note.touch()
        destination.remove_partial_files(folder)
        for path, (sha256, _) in manifest.listing.items():
            is_edited = path == CARD and was_whole and (folder / path).exists() and not overwrite
            if not is_edited and target.sha256(path) != sha256:
                (folder / MANIFEST).unlink(missing_ok=True)
                source.fetch(path, manifest, folder / path)
            yield 1
        with written_whole(folder / MANIFEST) as temporary:
            temporary.write_bytes(content)


def _to_remote(
    source: ShardFolder, target: ShardFolder, manifest: Manifest, content: bytes, overwrite: bool
) -> Iterator[int]:
    uploader = Uploader(target)
    uploader.prepare()
    present, before = target.names(), target.manifest_bytes()
    ours = parse_manifest(before, f"{target}/{MANIFEST}").listing.keys() if before else set()
    if before not in (None, content) and not overwrite:
        raise CodetuneError(f"{target} holds other shards. Pass --overwrite, or choose another place.")
    wrong, right = present - manifest.listing.keys(), set[str]()
    for path in sorted(present - wrong):
        is_edited = path == CARD and before == content and not overwrite
        (right if is_edited or target.sha256(path) == manifest.listing[path][0] else wrong).add(path)
        yield path in right
    if foreign := wrong - ours:
        raise CodetuneError(
            f"{target}/{min(foreign)} is in the way, and no manifest says that codetune wrote it. "
            "Remove it, or choose another place."
        )
    waiting = [path for path in manifest.listing if path not in right]
    if before == content and not waiting and not wrong:
        return
    uploader.remove([MANIFEST] * (before is not None) + sorted(wrong))
    for batch in _batches(waiting, manifest):
        with tempfile.TemporaryDirectory() as folder:
            for path in batch:
                source.fetch(path, manifest, Path(folder, path))
            uploader.put(Path(folder), batch)
        if lost := [path for path in batch if target.sha256(path) != manifest.listing[path][0]]:
            uploader.remove(lost)
            raise CodetuneError(f"{target}/{lost[0]} did not arrive whole. Run the same command again.")
        yield len(batch)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, MANIFEST).write_bytes(content)
        uploader.put(Path(folder), [MANIFEST])


def _batches(paths: list[str], manifest: Manifest) -> Iterator[list[str]]:
    start = size = 0
    for end, path in enumerate(paths, 1):
        size += manifest.listing[path][1] or 0
        if size >= _BATCH_BYTES or end - start >= _BATCH_FILES or end == len(paths):
            yield paths[start:end]
            start, size = end, 0
