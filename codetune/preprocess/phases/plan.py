"""Phase two. Decides what spans units (duplicates, the split, the budget) from the records, in source order.

The result is that of looking at one document after another. Records are gathered into blocks only for speed.
"""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from codetune.arrays import Array, offsets
from codetune.preprocess.dedup.exact import NONE, KeyIndex
from codetune.preprocess.dedup.minhash import SIGNATURE, NearIndex
from codetune.preprocess.phases.validation import held_out_files
from codetune.preprocess.recipe import Recipe
from codetune.sources.document import ALWAYS, NEVER

# A document's fate. The first two are splits; MAPPED_OUT means that the map phase gave the reason.
FATES = ("train", "validation", None, "duplicate", "near_duplicate", "not_sampled", "copy_of_held_out")
TRAIN, VALIDATION, MAPPED_OUT, DUPLICATE, NEAR_DUPLICATE, NOT_SAMPLED, COPY_OF_HELD_OUT = range(len(FATES))

_ALWAYS_VALIDATE_FROM = 20
_SMALLEST_BLOCK = 20_000


@dataclass(frozen=True)
class ShardWindow:
    """The documents of one shard."""

    split: str
    number: int
    ids: Array
    places: Array | None = None  # With --repo-context: each file's unit, offset and size.


@dataclass(frozen=True)
class CorpusPlan:
    """Arrays with one entry for each document read, whose index is its id."""

    fates: Array
    duplicate_of: Array
    tokens: Array
    unit_starts: Array  # The first id of each unit, then the number of documents.
    repo_keys: Array | None = None  # These two only with --repo-context.
    stored_bytes: Array | None = None

    def windows(self, split: int, shard_size: int) -> Iterator[ShardWindow]:
        ids = np.flatnonzero(self.fates == split)
        if self.repo_keys is not None:
            ids = ids[np.argsort(self.repo_keys[ids], kind="stable")]
        repos = None if self.repo_keys is None else self.repo_keys[ids]
        file_starts = None if self.stored_bytes is None else offsets(self.stored_bytes)
        for number, span in enumerate(_spans(self.tokens[ids], repos, shard_size)):
            members = np.sort(ids[span])
            places = None if file_starts is None else self._places(members, file_starts)
            yield ShardWindow(str(FATES[split]), number, members, places)

    def _places(self, ids: Array, file_starts: Array) -> Array:
        """Return each file's unit, its offset in that unit's tokens, and its size."""
        units = np.searchsorted(self.unit_starts, ids, side="right") - 1
        in_unit = file_starts[ids] - file_starts[self.unit_starts[units]]
        return np.column_stack([units, in_unit, file_starts[ids + 1] - file_starts[ids]])


def _spans(tokens: Array, repos: Array | None, shard_size: int) -> Iterator[slice]:
    """Cut documents into windows. One ends with a repository, unless that would leave it under half full."""
    totals = np.cumsum(tokens, dtype=np.int64)
    start = 0
    while start < len(tokens):
        before = totals[start - 1] if start else 0
        end = max(int(np.searchsorted(totals, before + shard_size, side="right")), start + 1)
        if repos is not None and end < len(tokens):
            repo_start = int(np.searchsorted(repos, repos[end]))
            if repo_start > start and totals[repo_start - 1] - before > shard_size // 2:
                end = repo_start
        yield slice(start, end)
        start = end


def _share_splits(draws: Array, originals: Array) -> Array:
    """Give copies one draw, and return the documents that cannot have it.

    An earlier folder may have fixed the split of some. Validation then wins, so a file that was trained on and is now
    a copy of a held-out one can be in neither split.
    """
    copies = np.flatnonzero(originals != NONE)
    if not len(copies):
        return copies
    firsts = originals[copies]
    is_free = (draws != ALWAYS) & (draws != NEVER)
    with_held_out_copy = firsts[draws[copies] == ALWAYS]
    with_trained_copy = firsts[draws[copies] == NEVER]
    draws[with_trained_copy[is_free[with_trained_copy]]] = NEVER
    draws[with_held_out_copy[is_free[with_held_out_copy]]] = ALWAYS
    draws[copies[is_free[copies]]] = draws[firsts[is_free[copies]]]

    held_out_groups = np.union1d(with_held_out_copy, firsts[draws[firsts] == ALWAYS])
    members = np.union1d(held_out_groups, copies[np.isin(firsts, held_out_groups)])
    return np.asarray(members[draws[members] == NEVER])


class Planner:
    def __init__(self, recipe: Recipe, is_update: bool = False) -> None:
        self.is_full = False  # The limit or the budget is reached, so no more units are wanted.
        self.read = 0  # Documents, apart from those of --validation-dataset.
        self._settings = recipe.splitting
        self._dedup = recipe.curation.dedup
        self._is_update = is_update
        self._exact = KeyIndex(1, np.uint64)
        self._near = NearIndex()
        self._copies = KeyIndex(1, np.uint64)  # This and the next only with --dedup none.
        self._kept_copies: list[tuple[Array, Array]] = []  # Their ids, and those of their first copies.
        self._unit_starts = [0]
        self._waiting: list[dict[str, Array]] = []
        self._waiting_tokens = 0
        self._train_tokens = 0
        self._settled = 0  # The documents whose duplicates and cost are decided.
        self._unsampled = 0
        self._columns: dict[str, list[Array]] = {
            name: [] for name in ("fates", "duplicate_of", "tokens", "validation_draw", "sampled", "is_code")
        }
        self._by_repo = ("repo_key", "stored_bytes") if recipe.packing.repo_context else ()
        self._columns |= {name: [] for name in self._by_repo}
        self._lowest_draws: list[tuple[float, int]] = []  # A heap of (-draw, tokens), for --validation-size.

    @property
    def tokens_so_far(self) -> int:
        """Return the training tokens, counting the duplicates that have not been looked for yet."""
        return self._train_tokens + self._waiting_tokens

    def add(self, records: pa.Table, held_out: bool) -> None:
        """Take the records of the next unit."""
        limit = self._settings.limit
        budget = self._settings.max_tokens
        if not held_out:
            records = records.slice(0, limit - self.read) if limit else records
            self.read += len(records)
        names = ("key", "tokens", "validation_draw", "sampled", "is_code", *self._by_repo)
        unit = {name: np.array(records[name].to_numpy()) for name in names}
        unit["fates"] = np.where(records["dropped"].is_valid().to_numpy(), MAPPED_OUT, TRAIN).astype(np.uint8)
        if self._dedup == "near":
            signatures = records["signature"].fill_null(bytes(SIGNATURE.itemsize)).to_pylist()
            unit["signature"] = np.frombuffer(b"".join(signatures), SIGNATURE)
        self._unsampled += records["dropped"].drop_null().to_pylist().count("not_sampled")
        self._waiting.append(unit)
        self._waiting_tokens += int(unit["tokens"][unit["sampled"]].sum())
        self._unit_starts.append(self._unit_starts[-1] + len(records))
        block = max(_SMALLEST_BLOCK, self._settled // 24)
        if self._unit_starts[-1] - self._settled >= block or (budget and self.tokens_so_far > budget):
            self._settle()
        self.is_full |= self.read == limit

    def finish(self) -> CorpusPlan:
        self._settle()
        del self._exact, self._near, self._copies
        fates, duplicate_of, tokens, draws, sampled, is_code, *by_repo = (
            np.concatenate([np.empty(0, np.uint8), *self._columns.pop(name)]) for name in list(self._columns)
        )
        copies = np.flatnonzero(fates == DUPLICATE)
        copies = copies[fates[duplicate_of[copies]] == NEAR_DUPLICATE]
        duplicate_of[copies] = duplicate_of[duplicate_of[copies]]  # So that each names a document that stays.
        originals = duplicate_of
        if self._kept_copies:
            originals = duplicate_of.copy()
            for ids, firsts in self._kept_copies:
                originals[ids[ids < len(fates)]] = firsts[ids < len(fates)]
        in_neither = _share_splits(draws, originals)
        fates[in_neither[fates[in_neither] == TRAIN]] = COPY_OF_HELD_OUT
        kept = fates == TRAIN
        fates[kept & (sampled == 0)] = NOT_SAMPLED
        if self._settings.validation_files and not self._is_update:
            self._hold_out_files(fates, kept, draws, tokens, is_code.astype(bool))
        else:
            fates[kept & self._held_out(draws, kept)] = VALIDATION
        starts = [start for start in self._unit_starts[:-1] if start < len(fates)]
        return CorpusPlan(fates, duplicate_of, tokens, np.array([*starts, len(fates)]), *by_repo)

    def _settle(self) -> None:
        """Decide the duplicates and the budget for the waiting records, as one block."""
        if not self._waiting:
            return
        block = {name: np.concatenate([unit[name] for unit in self._waiting]) for name in self._waiting[0]}
        self._waiting = []
        self._waiting_tokens = 0
        self._mark_duplicates(block)
        count = self._spend_budget(block)
        for name, column in self._columns.items():
            column.append(block[name][:count])
        self._settled += count

    def _mark_duplicates(self, block: dict[str, Array]) -> None:
        first = block["duplicate_of"] = np.full(len(block["fates"]), NONE, np.int64)
        rows = np.flatnonzero(block["fates"] == TRAIN)
        if self._dedup != "none":
            first[rows] = self._exact.admit(block["key"][rows, None], rows + self._settled)
        else:  # Even so, a copy of a document in --validation-dataset is never trained on.
            held_out = block["validation_draw"][rows] < 0
            self._exact.store(block["key"][rows[held_out], None], rows[held_out] + self._settled)
            first[rows[~held_out]] = self._exact.find(block["key"][rows[~held_out], None], rows[~held_out])
            self._give_copies_one_draw(block, rows[first[rows] == NONE])
        block["fates"][first != NONE] = DUPLICATE
        if self._dedup == "near":
            rows = np.flatnonzero(block["fates"] == TRAIN)
            first[rows] = self._near.admit(block["signature"][rows], rows + self._settled)
            block["fates"][rows[first[rows] != NONE]] = NEAR_DUPLICATE

    def _give_copies_one_draw(self, block: dict[str, Array], rows: Array) -> None:
        """Give each copy the draw of the first, and with it its split, since copies may have different names."""
        originals = self._copies.admit(block["key"][rows, None], rows + self._settled)
        is_copy = originals != NONE
        if not is_copy.any():
            return
        self._kept_copies.append((rows[is_copy] + self._settled, originals[is_copy]))
        # The budget needs the draws now. Those that an earlier folder fixed are settled at the end.
        draws = np.concatenate([*self._columns["validation_draw"], block["validation_draw"]])
        is_free = ~np.isin(block["validation_draw"][rows], (ALWAYS, NEVER))
        block["validation_draw"][rows[is_copy & is_free]] = draws[originals[is_copy & is_free]]

    def _spend_budget(self, block: dict[str, Array]) -> int:
        """Return how many of the block's documents come before the one that would exceed --max-tokens.

        With --validation-size, the lowest draws so far are held out, and cost nothing until a lower one displaces them.
        """
        size = self._settings.validation_size
        budget = self._settings.max_tokens
        lowest = self._lowest_draws
        rows = np.flatnonzero(
            (block["fates"] == TRAIN) & (block["validation_draw"] >= self._settings.held_out_share)
        )
        draws = block["validation_draw"][rows]
        costs = np.where(block["sampled"][rows], block["tokens"][rows], 0)
        for row, draw, tokens in zip(rows.tolist(), draws.tolist(), costs.tolist(), strict=True):
            if size and len(lowest) < size and draw < NEVER:
                heapq.heappush(lowest, (-draw, tokens))
                continue
            displaces = lowest and draw < -lowest[0][0]
            spent = lowest[0][1] if displaces else tokens
            if budget and self._train_tokens + spent > budget:
                self.is_full = True
                return int(row)
            if displaces:
                heapq.heapreplace(lowest, (-draw, tokens))
            self._train_tokens += spent
        return len(block["fates"])

    def _hold_out_files(self, fates: Array, kept: Array, draws: Array, tokens: Array, is_code: Array) -> None:
        settings = self._settings
        held_out = held_out_files(kept, draws, tokens, is_code, fates == TRAIN, settings)
        fates[held_out] = VALIDATION
        # The budget has not counted those whose low draw promised them to validation.
        uncounted = (fates == TRAIN) & (draws < settings.held_out_share)
        if settings.max_tokens and tokens[fates == TRAIN].sum() > settings.max_tokens:
            fates[uncounted] = NOT_SAMPLED

    def _held_out(self, draws: Array, kept: Array) -> Array:
        """Return a mask of the draws below a threshold, so that copies, whose draws are equal, share a split."""
        if self._lowest_draws:
            return np.asarray(draws <= -self._lowest_draws[0][0])
        share = self._settings.held_out_share
        kept = kept & (draws < NEVER)
        has_many = kept.any() and kept.sum() + self._unsampled >= _ALWAYS_VALIDATE_FROM
        if share and has_many and not self._settings.validation_files:
            lowest = draws[kept].min()
            highest = draws[kept].max()
            if share <= lowest < highest:
                return np.asarray(draws <= lowest)
        return draws < share
