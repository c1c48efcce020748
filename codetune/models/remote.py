"""Fetches a model from a bucket into the cache."""

import hashlib
import logging
import re
from pathlib import Path

from codetune import cache
from codetune.buckets import RemotePath
from codetune.errors import CodetuneError
from codetune.files import written_whole
from codetune.network import has_changed, is_web_url, version_of

log = logging.getLogger(__name__)

_MARKERS = ("config.json", "adapter_config.json")
_WEIGHTS = (".safetensors", ".bin")
_WANTED = re.compile(r"(?:adapter/)?\w[\w.-]*\.(?:json|jinja|txt|model|md|py|safetensors|bin)")


def fetch_model(url: str, with_weights: bool) -> Path:
    """Return a local copy of the model at a URL, or of its final/. A model that has changed is fetched anew."""
    import filelock  # Late, so that `--help` need not wait for asyncio.

    place = RemotePath(url.rstrip("/"))
    if is_web_url(url):
        raise CodetuneError(f"{place} is a web address, and --model takes a Hub id, a folder or a bucket.")
    if (place / "final" / "config.json").exists():
        place /= "final"
    if not any((place / marker).exists() for marker in _MARKERS):
        raise CodetuneError(
            f"{place} holds no whole model. Put one there with `codetune copy`. Shards go to `train --shards`."
        )
    files = {name: info for name, info in place.files().items() if _WANTED.fullmatch(name)}
    versions = [(name, version_of(info)) for name, info in files.items()]
    digest = hashlib.sha256(repr([str(place), versions]).encode()).hexdigest()
    folder = cache.entry(f"model-{digest:.16}")
    with cache.naming_a_full_disk(), filelock.FileLock(folder / ".fetching"):
        for name, info in files.items():
            is_weights = name.endswith(_WEIGHTS) and "model" in name
            if (folder / name).exists() or (is_weights and not with_weights):
                continue
            if is_weights:
                log.info("Fetching %s.", place / name)
            with written_whole(folder / name) as temporary:
                (place / name).download(temporary)
                if has_changed(version_of(info), (place / name).info()):
                    raise CodetuneError(f"{place} changed while it was read. Run the same command again.")
    return folder
