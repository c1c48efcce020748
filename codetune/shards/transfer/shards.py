"""Copies a shard folder. The manifest says which files it has, and which a copy may replace."""

import hashlib
import logging
from contextlib import AbstractContextManager
from pathlib import Path

from codetune.errors import CodetuneError
from codetune.progress import OnProgress
from codetune.shards import destination
from codetune.shards.card import CARD
from codetune.shards.folder import Expected, ShardFolder
from codetune.shards.manifest import MANIFEST, Manifest, parse_manifest
from codetune.shards.transfer.delivery import Parcel, deliver, require_two_places
from codetune.shards.transfer.uploading import SHARDS
from codetune.shards.verify import require_whole

log = logging.getLogger(__name__)


def copy(
    source: ShardFolder, target: ShardFolder, overwrite: bool, public: bool, on_progress: OnProgress
) -> Manifest:
    """Copy the files that the source's manifest lists, and return that manifest. An edited card is tolerated."""
    content = source.manifest_bytes() or b""
    # Without content, `source.manifest()` raises the error that says what is wrong with the folder.
    manifest = parse_manifest(content, f"{source}/{MANIFEST}") if content else source.manifest()
    require_two_places(source, target)
    card_sha256 = source.sha256(CARD)
    if card_sha256 and CARD in manifest.files and card_sha256 != manifest.files[CARD]:
        log.warning("%s/%s has been edited, and is copied as it is.", source, CARD)
        manifest = manifest.model_copy(update={"files": manifest.files | {CARD: card_sha256}})

    listing: dict[str, Expected] = dict(manifest.listing)
    listing[MANIFEST] = (hashlib.sha256(content).hexdigest(), len(content))
    target_content = target.manifest_bytes()
    if target_content == content and not overwrite and target.sha256(CARD):
        listing.pop(CARD, None)  # The recipient may have edited it.
    holds_other_shards = target_content not in (None, content)
    if overwrite and not target.folder and holds_other_shards:
        # A remote target loses its old files before the new ones come, so those are checked first.
        require_whole(source, on_progress, manifest)
    deliver(_Shards(source, listing, overwrite), target, public, on_progress)

    for gated in (entry for entry in manifest.sources if entry.terms):
        log.warning("%s is gated. Each recipient must accept its terms: %s", gated.name, gated.terms)
    return manifest


class _Shards(Parcel):
    kind = SHARDS
    marker = MANIFEST

    def claim(self, folder: Path) -> AbstractContextManager[Path]:
        return destination.claim(folder)

    def names_at(self, target: ShardFolder) -> set[str]:
        if target.folder:
            names = destination.our_files(target.folder)
        else:
            names = target.names()
            if target.manifest_bytes() is not None:
                names.add(MANIFEST)
        if CARD not in self.listing and not self.overwrite:
            names.discard(CARD)  # The target keeps its own card.
        return names

    def outdated(self, target: ShardFolder, present: set[str], right: set[str], is_begun: bool) -> set[str]:
        wrong = present - right
        # Claiming a local folder has shown that its files are codetune's.
        ours = present if target.folder else set()
        if MANIFEST in present and not target.folder:
            ours = {MANIFEST, *target.manifest().listing}
        is_this_copy = MANIFEST in right or is_begun
        if wrong & ours and not (is_this_copy or self.overwrite):
            raise CodetuneError(f"{target} holds other shards. Pass --overwrite, or choose another place.")
        if foreign := wrong - ours:
            raise CodetuneError(
                f"{target}/{min(foreign)} is in the way, and no manifest says that codetune wrote it. "
                "Remove it, or choose another place."
            )
        return wrong
