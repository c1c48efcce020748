"""Copies a run's final/. config.json is written last, as the marker of a whole copy: nothing loads without it."""

import json
import logging
import posixpath
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from codetune.errors import CodetuneError
from codetune.models.files import find_model
from codetune.models.parts import is_part_of_a_model
from codetune.models.runs import FINAL, STATE, checkpoints_in
from codetune.models.traits import TRAITS
from codetune.network import is_web_url
from codetune.progress import OnProgress
from codetune.shards import destination
from codetune.shards.folder import Expected, ShardFolder
from codetune.shards.transfer.delivery import Parcel, deliver, require_two_places
from codetune.shards.transfer.uploading import MODEL

log = logging.getLogger(__name__)

_LONGEST_HEADER = 1 << 24
_LENGTH_BYTES = 8  # A safetensors file opens with the length of its JSON header.
_CONFIG = "config.json"
_INDEX = "model.safetensors.index.json"
_GGUF = "model.gguf"


def find_run(place: ShardFolder) -> ShardFolder | None:
    """Return the folder with the model that a training run or a model folder holds, or None if `place` is neither."""
    if is_web_url(place.name) or place.manifest_bytes() is not None:
        return None
    if place.folder and checkpoints_in(place.folder):
        return ShardFolder(find_model(str(place.folder)).id)
    if place.folder and (place.folder / STATE).exists():
        raise CodetuneError(
            f"{place} is a checkpoint. Finish the run with `train --resume`, and copy the run."
        )
    for candidate in (place, ShardFolder(f"{place.name.rstrip('/')}/{FINAL}")):
        paths = _of_a_model(_listing(candidate))
        if _CONFIG in paths and any(path.endswith(".safetensors") for path in paths):
            return candidate
    return None


def copy(
    place: ShardFolder, target: ShardFolder, overwrite: bool, public: bool, on_progress: OnProgress
) -> dict[str, int]:
    """Check that the model at `place` is whole, copy it, and return the size of each file."""
    source = find_run(place)
    if not source:
        raise CodetuneError(f"{place} holds no model. Name a finished run, or its final/.")
    require_two_places(source, target)
    if target.folder and _is_run_or_checkpoint(target.folder):
        raise CodetuneError(f"{target} is a run or a checkpoint. Choose another place.")
    sizes = _files_to_copy(source)
    _require_whole(source, sizes)
    # Only codetune writes a TRAITS file. It goes first, so that even a copy that was cut short is known as ours.
    order = sorted(sizes, key=lambda path: (path == _CONFIG, path != TRAITS, path))
    listing: dict[str, Expected] = {path: (None, sizes[path]) for path in order}
    deliver(_Model(source, listing, overwrite), target, public, on_progress)
    return sizes


def _is_run_or_checkpoint(folder: Path) -> bool:
    return bool(checkpoints_in(folder)) or any((folder / name).exists() for name in (FINAL, STATE))


class _Model(Parcel):
    kind = MODEL
    marker = _CONFIG
    made_by_users = frozenset({_GGUF})

    def claim(self, folder: Path) -> AbstractContextManager[Path]:
        return destination.working_in(folder)

    def names_at(self, target: ShardFolder) -> set[str]:
        """Return the model's files at the target, among which someone's own scripts do not count."""
        return {
            path for path in _of_a_model(_listing(target)) if path in self.listing or not path.endswith(".py")
        }

    def outdated(self, target: ShardFolder, present: set[str], right: set[str], is_begun: bool) -> set[str]:
        """Return the target's files that differ from the source, or raise an error if they may not be replaced.

        `right` are the `present` files that match. `is_begun` says that this same copy was cut short there.
        """
        wrong = present - right
        weights_differ = any(path.endswith(".safetensors") for path in wrong)
        if _GGUF not in self.listing and not weights_differ:
            wrong.discard(_GGUF)  # The user's GGUF export stays, since its weights are unchanged.
        if not wrong or is_begun:
            return wrong
        if TRAITS not in present:  # Only codetune writes that file.
            raise CodetuneError(
                f"{target}/{min(wrong)} is in the way, and codetune did not write it. "
                "Remove it, or choose another place."
            )
        if not self.overwrite:
            raise CodetuneError(
                f"{target} holds another model ({min(wrong)} differs). Pass --overwrite, or choose another place."
            )
        return wrong


def _files_to_copy(source: ShardFolder) -> dict[str, int]:
    """Return the size of each of the model's files, and warn of the rest. Scripts count if the config has auto_map."""
    has_code = b'"auto_map"' in b"".join(source.blocks(_CONFIG))
    listing = _listing(source)
    sizes = {
        path: size for path, size in _of_a_model(listing).items() if has_code or not path.endswith(".py")
    }
    if others := sorted(path for path in listing.keys() - sizes.keys() if not path.startswith(".")):
        log.warning("These are no part of the model, and are not copied: %s.", ", ".join(others))
    return sizes


def _require_whole(source: ShardFolder, sizes: dict[str, int]) -> None:
    """Refuse a model whose weights or tokenizer are missing, or that has a damaged file."""
    if _INDEX not in sizes:
        weight_files = ["model.safetensors"]
    elif _is_whole(source, _INDEX, sizes[_INDEX]):
        weight_files = json.loads(b"".join(source.blocks(_INDEX)))["weight_map"].values()
    else:
        weight_files = []  # The loop below reports the damaged index.
    if missing := {*weight_files, "tokenizer.json"} - sizes.keys():
        raise CodetuneError(f"{source}/{min(missing)} is missing. Get it again.")
    for path, size in sizes.items():
        if not _is_whole(source, path, size):
            raise CodetuneError(f"{source}/{path} is cut short or damaged. Get it again.")


def _is_whole(source: ShardFolder, path: str, size: int) -> bool:
    """Tell whether weights are as long as their header says, or JSON parses. Other files pass unchecked."""
    if path.endswith(".safetensors"):
        return _stated_size(source, path) == size
    if path.endswith(".json"):
        try:
            json.loads(b"".join(source.blocks(path)))
        except ValueError:
            return False
    return True


def _stated_size(source: ShardFolder, path: str) -> int | None:
    """Return the size that a safetensors file should have, by its header, which says where each tensor ends."""
    head = next(source.blocks(path, _LONGEST_HEADER), b"")
    header_end = _LENGTH_BYTES + int.from_bytes(head[:_LENGTH_BYTES], "little")
    try:
        header = json.loads(head[_LENGTH_BYTES:header_end])
        tensors = (entry for name, entry in header.items() if name != "__metadata__")
        return header_end + max(int(tensor["data_offsets"][1]) for tensor in tensors)
    except (ValueError, LookupError, TypeError, AttributeError):
        return None


def _of_a_model(sizes: dict[str, int]) -> dict[str, int]:
    return {path: size for path, size in sorted(sizes.items()) if is_part_of_a_model(path)}


def _listing(place: ShardFolder) -> dict[str, int]:
    """Return the size of each file in a model's folder and in its adapter/."""
    return {
        posixpath.join(subfolder, name): size
        for subfolder in ("", "adapter")
        for name, size in _sizes_in(place, subfolder).items()
    }


def _sizes_in(place: ShardFolder, subfolder: str) -> dict[str, int]:
    """Return the size of each file directly in a subfolder, by name. A missing subfolder has no files."""
    if place.folder:
        files = (place.folder / subfolder).glob("*")
        return {file.name: file.stat().st_size for file in files if file.is_file()}
    filesystem, root = place.remote
    with suppress(FileNotFoundError), place.errors_named():
        entries = filesystem.ls(f"{root}/{subfolder}".rstrip("/"), detail=True)
        return {
            posixpath.basename(entry["name"]): entry["size"] for entry in entries if entry["type"] == "file"
        }
    return {}
