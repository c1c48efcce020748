"""Chooses which split of a dataset is read, so that one meant for testing is not trained on."""

import logging
import posixpath
import re
from collections.abc import Collection

from codetune.errors import CodetuneError
from codetune.sources.datafile import DataFile, format_of

log = logging.getLogger(__name__)

_SPELLINGS = {"train": "train training", "validation": "validation valid val dev", "test": "test eval"}
_FROM_DATASETS = re.compile(r"(?:dataset_(?:infos?|dict)|state)\.json|cache-[0-9a-f]{16}\w*\.arrow")


def holds_records(name: str) -> bool:
    """Tell whether a file has records, and is none of the notes and caches that `datasets` leaves beside them."""
    return format_of(name) is not None and not _FROM_DATASETS.fullmatch(posixpath.basename(name))


def choose_split(name: str, offered: Collection[str], role: str, asked: str) -> str:
    """Return which of the splits that the source `name` offers is read. `asked` is the value of --split.

    `role` is "train" or "validation". For validation, the source's own validation or test split wins over `asked`.
    """
    held_out = [split for split in ("validation", "test") if split in offered]
    if role == "validation" and held_out:
        log.info("Taking the %s split of %s as held-out data.", held_out[0], name)
        return held_out[0]
    if asked not in (*offered, "all"):
        raise CodetuneError(
            f"{name} has no split {asked!r}. Pass --split with one of: {', '.join(offered)}, all."
        )
    return asked


def files_of_split(name: str, files: list[DataFile], role: str, asked: str) -> list[DataFile] | None:
    """Return the files of the split to read, going by names such as dev/a.csv, or None if all are of one split.

    `name` is the source's, `role` is "train" or "validation", and `asked` is the value of --split.
    """
    splits: dict[str, list[DataFile]] = {}
    for file in files:
        splits.setdefault(_split_in_name(file.name), []).append(file)
    if len(splits) < 2:
        return None
    split = choose_split(name, splits, role, asked)
    if split == "all":
        return files
    if role == "train":
        other = next(its_files[0].name for key, its_files in splits.items() if key != split)
        log.warning(
            "Only the %s split of %s is read, not files such as %s. --split all reads them too.",
            split,
            name,
            other,
        )
    return splits[split]


def _split_in_name(name: str) -> str:
    words = set(re.findall("[a-z]+", name.lower()))
    return next((split for split, spellings in _SPELLINGS.items() if words & set(spellings.split())), "train")
