"""Decides whether what lies in --out is this run's own work, and so can be kept."""

import json
import logging
from pathlib import Path
from typing import Any

from codetune import __version__
from codetune.errors import CodetuneError
from codetune.files import write_text
from codetune.options import flag
from codetune.preprocess.scratch import Scratch
from codetune.shards import destination
from codetune.shards.manifest import MANIFEST, Manifest, read_manifest

log = logging.getLogger(__name__)


def finished_already(
    out: Path, scratch: Scratch, identity: dict[str, Any], overwrite: bool
) -> Manifest | None:
    """The manifest, if this very run is complete. Otherwise leaves the folder ready for it to start or carry on.

    `identity` holds the manifest's fields that are known before any work: all that decides the bytes.
    """
    wanted, note = _plain(identity), scratch.folder / "run.json"
    if not overwrite and (out / MANIFEST).exists():
        manifest = read_manifest(out)
        _refuse_change(
            out, "was made with", _plain({name: getattr(manifest, name) for name in identity}), wanted
        )
        if missing := [
            p for p in [*manifest.files, *(s.path for s in manifest.shards)] if not (out / p).exists()
        ]:
            raise CodetuneError(f"{out / missing[0]} is missing. Pass --overwrite to make the folder again.")
        log.info("%s is already complete, from the same sources and settings. There is nothing to do.", out)
        return manifest
    wanted["codetune version"] = __version__
    if not overwrite and note.exists() and any(scratch.folder.glob("units/*.records")):
        _refuse_change(out, "holds unfinished work with", json.loads(note.read_bytes()), wanted)
        destination.remove_partial_files(out)
        log.info("Carrying on with the unfinished work in %s.", out)
    else:
        destination.clear(out)
        write_text(note, json.dumps(wanted))
    return None


def _plain(identity: dict[str, Any]) -> dict[str, Any]:
    plain: dict[str, Any] = json.loads(json.dumps(identity, default=lambda record: record.model_dump()))
    if plain["model"]["revision"] is None:
        plain["model"] = Path(plain["model"]["id"]).name  # A model folder may move.
    else:
        plain["model"] = plain["model"]["id"]
    return plain


def _refuse_change(out: Path, state: str, before: dict[str, Any], now: dict[str, Any]) -> None:
    settings = [
        name for name, value in now["settings"].items() if before["settings"].get(name, value) != value
    ]
    others = [name for name in now if name != "settings" and before.get(name) != now[name]]
    if settings:
        difference = (
            f"{flag(settings[0])} {before['settings'][settings[0]]}, not {now['settings'][settings[0]]}"
        )
    elif others:
        difference = "other source data" if "sources" in others else f"another {others[0]}"
    else:
        return
    raise CodetuneError(
        f"{out} {state} {difference}. Pass --overwrite to start again, or choose another --out."
    )
