"""Decides whether --out holds finished or unfinished work of the same sources and settings."""

import json
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from codetune import __version__
from codetune.buckets import AnyPath
from codetune.errors import CodetuneError
from codetune.files import sha256_of, write_text
from codetune.options import first_change
from codetune.preprocess.execution.scratch import RECORDS, SCRATCH_FORMAT, Scratch
from codetune.shards import destination
from codetune.shards.card import CARD
from codetune.shards.manifest import MANIFEST, Manifest, hash_lines, read_manifest

log = logging.getLogger(__name__)

_DIFFERENCES = {
    "sources": "other source data",
    "previous": "other --previous folders",
    "without": "another --without",
}

Identity = dict[str, Any]  # The manifest's fields that are known before any work: all that decides the bytes.


def finished_already(out: AnyPath, identity: Identity) -> Manifest | None:
    """Return the manifest in `out`, or None if there is none. Refuse a folder that is damaged or another run's."""
    if not (out / MANIFEST).exists():
        return None
    try:
        manifest = read_manifest(out)
    except CodetuneError as error:
        raise CodetuneError(
            f"{out / MANIFEST} cannot be read. Pass --overwrite to make the folder again."
        ) from error
    if manifest.parent:
        raise CodetuneError(
            f"{out} was made by `codetune remove`, and this would undo that. Choose another --out."
        )
    stored = {name: getattr(manifest, name) for name in identity}
    _refuse_change(out, "was made with", _plain(stored), _plain(identity))
    is_local = isinstance(out, Path)  # The checksums in a bucket are left to `verify`.
    for path, (sha256, _) in manifest.listing.items():
        is_checked = is_local and path != CARD
        if not (out / path).exists() or (is_checked and sha256_of(out / path) != sha256):
            raise CodetuneError(
                f"{out / path} is missing or damaged. Pass --overwrite to make the folder again."
            )
    log.info("%s is already complete, from the same sources and settings. There is nothing to do.", out)
    return manifest


def start_or_resume(work: AnyPath, identity: Identity, overwrite: bool) -> Scratch:
    """Return the run's scratch folder. Unfinished work of the same identity is kept, even with `overwrite`.

    Other unfinished work is discarded, which takes `overwrite` if this version of codetune made it. The folder is named
    by the identity, so that a cluster's task left over from another run cannot write into it.
    """
    wanted = _plain(identity) | {"codetune version": [__version__, SCRATCH_FORMAT, *RECORDS.names]}
    note = work / "run.json"
    out = work.parent
    scratch = Scratch(work / _folder_name(wanted))
    before = None
    with suppress(FileNotFoundError, ValueError):  # Without its note, nobody can use the work.
        before = json.loads(note.read_bytes())
    finished = Scratch(work / _folder_name(before)).finished()
    # There is nothing to resume if no unit was finished, or if a damaged note leads to the wrong folder.
    if not any(path.name.endswith(".records") for path in finished):
        before = None
    if before == wanted:
        log.info("Carrying on with the unfinished work in %s.", out)
        scratch.discard_damaged()
        return scratch
    if before and before.get("codetune version") == wanted["codetune version"] and not overwrite:
        _refuse_change(out, "holds unfinished work with", before, wanted)
    destination.discard_work(out)  # Also another version's work, whose scratch files may differ.
    write_text(note, json.dumps(wanted))
    return scratch


def _folder_name(identity: Identity | None) -> str:
    return hash_lines([json.dumps(identity)])[:16]


def _plain(identity: dict[str, Any]) -> dict[str, Any]:
    """Return an identity as plain JSON, without the details that may change between two runs of one command."""
    plain: dict[str, Any] = json.loads(json.dumps(identity, default=lambda record: record.model_dump()))
    for source in plain["sources"]:
        if source["content_hash"]:  # The content decides, so a new commit of the same files changes nothing.
            source.update(repository=None, commit=None, license=None)
    if plain["model"]["revision"] is None:
        plain["model"] = Path(plain["model"]["id"]).name  # A model folder may move.
    else:
        plain["model"] = plain["model"]["id"]
    return plain


def _refuse_change(out: AnyPath, state: str, before: Identity, now: Identity) -> None:
    """Raise an error that names one difference between two identities, if any. `state` is, say, "was made with"."""
    others = [
        name
        for name in now
        if name not in ("settings", "codetune version") and before.get(name, []) != now[name]
    ]
    if change := first_change(before.get("settings", {}), now["settings"]):
        _, difference = change
    elif others:
        # Prefer a field that _DIFFERENCES has a description for.
        name = next((name for name in _DIFFERENCES if name in others), others[0])
        difference = _DIFFERENCES.get(name, f"another {name}")
    else:
        return
    raise CodetuneError(
        f"{out} {state} {difference}. Pass --overwrite to start again, or choose another --out."
    )
