"""What a run must leave out, beside what its filters drop. Workers read it from files.

An index, `known` or `held_out`, is a dataclass of arrays. Its field `near` is itself a tuple of arrays.
"""

import functools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import orjson

from codetune.buckets import AnyPath
from codetune.files import write_text, written_whole
from codetune.preprocess.curation.contamination import Benchmarks, HeldOut
from codetune.preprocess.dedup.known import PreviousIndex
from codetune.preprocess.dedup.minhash import NearSet
from codetune.shards.manifest import StoredPattern

_INDEXES: dict[str, Any] = {"known": PreviousIndex, "held_out": HeldOut}


@dataclass(frozen=True)
class Exclusions:
    passages: list[str] = field(default_factory=list)  # From the benchmarks that --decontaminate names.
    held_out: HeldOut | None = None  # From the shard folders that it names.
    opt_outs: frozenset[str] = frozenset()
    patterns: list[StoredPattern] = field(default_factory=list)  # Those that `remove` was given.
    known: PreviousIndex | None = None  # What the folders of --previous hold.

    @functools.cached_property
    def benchmarks(self) -> Benchmarks | None:
        return Benchmarks(self.passages) if self.passages else None

    def save(self, folder: AnyPath) -> None:
        """Write each index as a folder with a file for each array, and all the rest as lists.json."""
        present = [name for name in _INDEXES if getattr(self, name)]
        for name in present:
            arrays = dict(vars(getattr(self, name)))
            near = arrays.pop("near")
            arrays |= {f"near_{part}": array for part, array in near._asdict().items()}
            for part, array in arrays.items():
                with written_whole(folder / name / part) as temporary, temporary.open("wb") as file:
                    np.save(file, array)
        patterns = [pattern.model_dump() for pattern in self.patterns]
        lists = [self.passages, list(self.opt_outs), patterns, present]
        write_text(folder / "lists.json", orjson.dumps(lists).decode())

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Read what `save` wrote. The arrays are mapped into memory, not copied."""

        def index(name: str) -> Any:
            def mapped(part: str) -> Any:
                return np.asarray(np.load(folder / name / part, mmap_mode="r"))

            near = NearSet(*(mapped(f"near_{part}") for part in NearSet._fields))
            parts = _INDEXES[name].__dataclass_fields__
            return _INDEXES[name](**{part: near if part == "near" else mapped(part) for part in parts})

        passages, opt_outs, patterns, present = orjson.loads((folder / "lists.json").read_bytes())
        return cls(
            passages,
            opt_outs=frozenset(opt_outs),
            patterns=list(map(StoredPattern.model_validate, patterns)),
            **{name: index(name) for name in present},
        )
