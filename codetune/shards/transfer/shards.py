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
    """Copy the source's manifest and the files that it lists, and return that manifest."""
    content = source.manifest_bytes() or b""
    # Without content, `source.manifest()` raises the error that says what is wrong with the folder.
    manifest = parse_manifest(content, f"{source}/{MANIFEST}") if content else source.manifest()
    require_two_places(source, target)
    manifest = _accepting_edited_card(manifest, source)

    listing: dict[str, Expected] = dict(manifest.listing)
    listing[MANIFEST] = (hashlib.sha256(content).hexdigest(), len(content))
    target_content = target.manifest_bytes()
    if target_content == content and not overwrite and target.sha256(CARD):
        listing.pop(CARD, None)  # The target has these shards already, and keeps its card in case of edits.
    holds_other_shards = target_content not in (None, content)
    if overwrite and not target.folder and holds_other_shards:
        # A remote target loses its old files before the new ones come, so make sure that the source is sound.
        require_whole(source, on_progress, manifest)
    deliver(_Shards(source, listing, overwrite), target, public, on_progress)

    for gated in (entry for entry in manifest.sources if entry.terms):
        log.warning("%s is gated. Each recipient must accept its terms: %s", gated.name, gated.terms)
    return manifest


def _accepting_edited_card(manifest: Manifest, source: ShardFolder) -> Manifest:
    """Return the manifest with the present checksum of the card (README.md), and warn if that has changed."""
    card_sha256 = source.sha256(CARD)
    if card_sha256 and CARD in manifest.files and card_sha256 != manifest.files[CARD]:
        log.warning("%s/%s has been edited, and is copied as it is.", source, CARD)
        return manifest.model_copy(update={"files": manifest.files | {CARD: card_sha256}})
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
        """Return the target's files that differ from the source, or raise an error if they may not be replaced.

        `right` are the `present` files that match. `is_begun` says that this same copy was cut short there.
        """
        wrong = present - right
        if target.folder:
            ours = present  # `claim` has already refused files that codetune did not write.
        else:
            ours = {MANIFEST, *target.manifest().listing} if MANIFEST in present else set()
        is_this_copy = MANIFEST in right or is_begun
        if wrong & ours and not (is_this_copy or self.overwrite):
            raise CodetuneError(f"{target} holds other shards. Pass --overwrite, or choose another place.")
        if foreign := wrong - ours:
            raise CodetuneError(
                f"{target}/{min(foreign)} is in the way, and no manifest says that codetune wrote it. "
                "Remove it, or choose another place."
            )
        return wrong
