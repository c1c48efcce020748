"""Phase two. Decides what spans units (duplicates, the split, the budget) from the records, in source order.

The result is that of looking at one document after another. Records are gathered into blocks only for speed.

A document's draw is a seeded hash between 0 and 1, and the lowest draws are held out. One whose split is already
fixed has the draw ALWAYS or NEVER instead. Among copies, the earliest document is called the original.
"""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from codetune.arrays import Array, containing, offsets
from codetune.preprocess.dedup.exact import NONE, KeyIndex
from codetune.preprocess.dedup.minhash import SIGNATURE, NearIndex
from codetune.preprocess.phases.validation import held_out_files
from codetune.preprocess.recipe import Recipe
from codetune.sources.document import ALWAYS, NEVER

# A document's fate. The first two are splits; MAPPED_OUT means that the map phase gave the reason.
FATES = ("train", "validation", None, "duplicate", "near_duplicate", "not_sampled", "copy_of_held_out")
TRAIN, VALIDATION, MAPPED_OUT, DUPLICATE, NEAR_DUPLICATE, NOT_SAMPLED, COPY_OF_HELD_OUT = range(len(FATES))

# Where a file lies in the scratch file of its unit, in bytes.
SPAN = np.dtype([("unit", "<i8"), ("start", "<i8"), ("length", "<i8")])

_ALWAYS_VALIDATE_FROM = 20  # Documents.
_SMALLEST_BLOCK = 20_000
# Blocks grow with the corpus, since each is merged into the index of all before it.
_BLOCKS_IN_THE_SETTLED = 24


@dataclass(frozen=True)
class ShardWindow:
    """The documents of one shard."""

    split: str
    number: int
    ids: Array
    spans: Array | None = None  # With --repo-context: the SPAN of each file.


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
        """Cut a split's documents into shards. With --repo-context, a repository's files are first put together."""
        name = str(FATES[split])
        ids = np.flatnonzero(self.fates == split)
        if self.repo_keys is None or self.stored_bytes is None:
            for number, cut in enumerate(_cuts(self.tokens[ids], repos=None, shard_size=shard_size)):
                yield ShardWindow(name, number, ids[cut])
            return
        ids = ids[np.argsort(self.repo_keys[ids], kind="stable")]
        file_starts = offsets(self.stored_bytes)
        for number, cut in enumerate(_cuts(self.tokens[ids], self.repo_keys[ids], shard_size)):
            members = np.sort(ids[cut])
            yield ShardWindow(name, number, members, self._spans(members, file_starts))

    def _spans(self, ids: Array, file_starts: Array) -> Array:
        """Return each file's span. `file_starts` counts the bytes before each file, over all units."""
        spans = np.zeros(len(ids), SPAN)
        spans["unit"] = containing(ids, self.unit_starts)
        first_of_unit = self.unit_starts[spans["unit"]]
        spans["start"] = file_starts[ids] - file_starts[first_of_unit]
        spans["length"] = file_starts[ids + 1] - file_starts[ids]
        return spans


def _cuts(tokens: Array, repos: Array | None, shard_size: int) -> Iterator[slice]:
    """Cut documents into windows of up to `shard_size` tokens, each with at least one document.

    With `repos`, which are sorted, a window ends between two repositories unless that would leave it half empty.
    """
    totals = np.cumsum(tokens, dtype=np.int64)
    start = 0
    while start < len(tokens):
        tokens_before = totals[start - 1] if start else 0
        first_beyond = int(np.searchsorted(totals, tokens_before + shard_size, side="right"))
        end = max(first_beyond, start + 1)
        if repos is not None and end < len(tokens):
            repo_start = int(np.searchsorted(repos, repos[end]))
            if repo_start > start and totals[repo_start - 1] - tokens_before > shard_size // 2:
                end = repo_start
        yield slice(start, end)
        start = end


def _point_at_documents_that_stay(duplicate_of: Array, fates: Array) -> None:
    """Make an exact copy of a near duplicate name the document that was kept for both."""
    copies = np.flatnonzero(fates == DUPLICATE)
    of_near_duplicates = copies[fates[duplicate_of[copies]] == NEAR_DUPLICATE]
    near_duplicates = duplicate_of[of_near_duplicates]
    duplicate_of[of_near_duplicates] = duplicate_of[near_duplicates]


def _share_splits(draws: Array, originals: Array) -> Array:
    """Change `draws` so that copies share a split, and return the ids of the documents that cannot share theirs.

    `originals` has the id of each document's original, or NONE if it is no copy. A free draw may change, and a fixed
    one may not. So a document that is fixed for training, but has a copy fixed for validation, goes in neither split.
    """
    copies = np.flatnonzero(originals != NONE)
    if not len(copies):
        return copies
    their_originals = originals[copies]
    is_free = (draws != ALWAYS) & (draws != NEVER)

    # A free original takes the draw of a fixed copy. ALWAYS is set last, so validation wins.
    with_trained_copy = their_originals[draws[copies] == NEVER]
    with_held_out_copy = their_originals[draws[copies] == ALWAYS]
    draws[with_trained_copy[is_free[with_trained_copy]]] = NEVER
    draws[with_held_out_copy[is_free[with_held_out_copy]]] = ALWAYS
    # Each free copy then takes the draw of its original.
    free_copies = copies[is_free[copies]]
    draws[free_copies] = draws[originals[free_copies]]

    # Gather each family, an original and its copies, in which any member is fixed for validation.
    held_out_originals = np.union1d(with_held_out_copy, their_originals[draws[their_originals] == ALWAYS])
    members = np.union1d(held_out_originals, copies[np.isin(their_originals, held_out_originals)])
    return np.asarray(members[draws[members] == NEVER])


class _KeptCopies(NamedTuple):
    """Copies that --dedup none keeps."""

    ids: Array
    originals: Array


class _HeldOutSoFar(NamedTuple):
    """An entry in the heap of --validation-size, whose top is the highest draw."""

    negated_draw: float
    tokens: int


class Planner:
    """Takes each unit's records with `add`, and settles them a block at a time. `is_update` means --previous."""

    def __init__(self, recipe: Recipe, is_update: bool = False) -> None:
        self.is_full = False  # The limit or the budget is reached, so no more units are wanted.
        self.read = 0  # Documents, apart from those of --validation-dataset.
        self._settings = recipe.splitting
        self._dedup = recipe.curation.dedup
        self._is_update = is_update
        self._exact = KeyIndex(bands=1, key_type=np.uint64)
        self._near = NearIndex()
        self._copies = KeyIndex(bands=1, key_type=np.uint64)  # This and the next only with --dedup none.
        self._kept_copies: list[_KeptCopies] = []
        self._unit_starts = [0]
        self._waiting: list[dict[str, Array]] = []  # The columns of each unit that is not settled yet.
        self._waiting_tokens = 0
        self._train_tokens = 0
        self._settled = 0  # The documents whose duplicates and cost are decided.
        self._unsampled = 0  # The documents that the map phase dropped for --sample.
        self._columns: dict[str, list[Array]] = {
            name: [] for name in ("fates", "duplicate_of", "tokens", "validation_draw", "sampled", "is_code")
        }
        self._repo_columns = ("repo_key", "stored_bytes") if recipe.packing.repo_context else ()
        self._columns |= {name: [] for name in self._repo_columns}
        self._lowest_draws: list[_HeldOutSoFar] = []  # A heap, which only --validation-size fills.

    @property
    def tokens_so_far(self) -> int:
        """Return the training tokens, counting the duplicates that have not been looked for yet."""
        return self._train_tokens + self._waiting_tokens

    def add(self, records: pa.Table, held_out: bool) -> None:
        """Take the records of the next unit. A `held_out` one is of --validation-dataset, and ignores --limit."""
        limit = self._settings.limit
        budget = self._settings.max_tokens
        if not held_out:
            records = records.slice(0, limit - self.read) if limit else records
            self.read += len(records)
        unit = self._columns_of(records)
        self._unsampled += records["dropped"].drop_null().to_pylist().count("not_sampled")
        self._waiting.append(unit)
        self._waiting_tokens += int(unit["tokens"][unit["sampled"]].sum())
        self._unit_starts.append(self._unit_starts[-1] + len(records))
        waiting = self._unit_starts[-1] - self._settled
        has_full_block = waiting >= max(_SMALLEST_BLOCK, self._settled // _BLOCKS_IN_THE_SETTLED)
        may_exceed_budget = budget and self.tokens_so_far > budget
        if has_full_block or may_exceed_budget:
            self._settle()
        self.is_full |= self.read == limit

    def _columns_of(self, records: pa.Table) -> dict[str, Array]:
        """Return what the plan needs of a unit's records. Each document that is not dropped starts as trained."""
        names = ("key", "tokens", "validation_draw", "sampled", "is_code", *self._repo_columns)
        unit = {name: np.array(records[name].to_numpy()) for name in names}
        is_dropped = records["dropped"].is_valid().to_numpy()
        unit["fates"] = np.where(is_dropped, MAPPED_OUT, TRAIN).astype(np.uint8)
        if self._dedup == "near":
            signatures = records["signature"].fill_null(bytes(SIGNATURE.itemsize)).to_pylist()
            unit["signature"] = np.frombuffer(b"".join(signatures), SIGNATURE)
        return unit

    def finish(self) -> CorpusPlan:
        """Decide the split, which needs all documents, and return the plan."""
        self._settle()
        del self._exact, self._near, self._copies  # Their memory is needed for what follows.
        fates = self._whole_column("fates")
        duplicate_of = self._whole_column("duplicate_of")
        tokens = self._whole_column("tokens")
        draws = self._whole_column("validation_draw")
        is_sampled = self._whole_column("sampled").astype(bool)
        is_code = self._whole_column("is_code").astype(bool)

        _point_at_documents_that_stay(duplicate_of, fates)
        in_neither_split = _share_splits(draws, self._originals(duplicate_of))
        kept_in_neither = in_neither_split[fates[in_neither_split] == TRAIN]
        fates[kept_in_neither] = COPY_OF_HELD_OUT
        kept = fates == TRAIN
        fates[kept & ~is_sampled] = NOT_SAMPLED
        if self._settings.validation_files and not self._is_update:
            self._hold_out_files(fates, kept, draws, tokens, is_code)
        else:
            fates[kept & self._held_out(draws, kept)] = VALIDATION

        # The budget may have ended the corpus before the last units.
        starts = [start for start in self._unit_starts[:-1] if start < len(fates)]
        unit_starts = np.array([*starts, len(fates)])
        repo_columns = [self._whole_column(name) for name in self._repo_columns]
        return CorpusPlan(fates, duplicate_of, tokens, unit_starts, *repo_columns)

    def _whole_column(self, name: str) -> Array:
        """Join a column's blocks, and let go of them."""
        return np.concatenate([np.empty(0, np.uint8), *self._columns.pop(name)])

    def _originals(self, duplicate_of: Array) -> Array:
        """Return `duplicate_of`, with the originals of the copies that --dedup none keeps filled in too."""
        if not self._kept_copies:
            return duplicate_of
        originals = duplicate_of.copy()
        for copies in self._kept_copies:
            is_within_budget = copies.ids < len(originals)
            originals[copies.ids[is_within_budget]] = copies.originals[is_within_budget]
        return originals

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
        """Fill in the block's `duplicate_of`, and change the fates of the duplicates."""
        fates = block["fates"]
        duplicate_of = np.full(len(fates), NONE, np.int64)
        block["duplicate_of"] = duplicate_of
        ids = np.arange(len(fates)) + self._settled
        keys = block["key"][:, None]  # As the index's one band.
        rows = np.flatnonzero(fates == TRAIN)
        if self._dedup != "none":
            duplicate_of[rows] = self._exact.admit(keys[rows], ids[rows])
        else:  # Copies are kept, except those of a document that is always held out, as in --validation-dataset.
            is_held_out = block["validation_draw"][rows] == ALWAYS
            held_out = rows[is_held_out]
            others = rows[~is_held_out]
            self._exact.store(keys[held_out], ids[held_out])
            duplicate_of[others] = self._exact.find(keys[others], others)
            self._note_kept_copies(block, rows[duplicate_of[rows] == NONE])
        fates[duplicate_of != NONE] = DUPLICATE
        if self._dedup == "near":
            distinct = np.flatnonzero(fates == TRAIN)
            duplicate_of[distinct] = self._near.admit(block["signature"][distinct], ids[distinct])
            near_duplicates = distinct[duplicate_of[distinct] != NONE]
            fates[near_duplicates] = NEAR_DUPLICATE

    def _note_kept_copies(self, block: dict[str, Array], rows: Array) -> None:
        """For --dedup none, record the copies among the block's `rows`, and give each its original's draw.

        A draw may be hashed from a file's name, so copies could otherwise land in different splits.
        """
        originals = self._copies.admit(block["key"][rows, None], rows + self._settled)
        is_copy = originals != NONE
        if not is_copy.any():
            return
        self._kept_copies.append(_KeptCopies(rows[is_copy] + self._settled, originals[is_copy]))
        # The budget needs the draws now. Copies with a fixed draw are left to `_share_splits`.
        draws = np.concatenate([*self._columns["validation_draw"], block["validation_draw"]])
        is_free = ~np.isin(block["validation_draw"][rows], (ALWAYS, NEVER))
        is_free_copy = is_copy & is_free
        block["validation_draw"][rows[is_free_copy]] = draws[originals[is_free_copy]]

    def _spend_budget(self, block: dict[str, Array]) -> int:
        """Add up the block's training tokens, and return how many of its documents fit before --max-tokens is exceeded.

        With --validation-size, the lowest draws so far are held out, and cost nothing until a lower one displaces them.
        """
        size = self._settings.validation_size
        budget = self._settings.max_tokens
        lowest = self._lowest_draws
        rows = np.flatnonzero(  # A draw below the share goes to validation, and costs nothing.
            (block["fates"] == TRAIN) & (block["validation_draw"] >= self._settings.held_out_share)
        )
        draws = block["validation_draw"][rows]
        costs = np.where(block["sampled"][rows], block["tokens"][rows], 0)
        for row, draw, tokens in zip(rows.tolist(), draws.tolist(), costs.tolist(), strict=True):
            is_filling_validation = size and len(lowest) < size
            if is_filling_validation and draw < NEVER:
                heapq.heappush(lowest, _HeldOutSoFar(-draw, tokens))
                continue
            # `lowest[0]` is the held-out document with the highest draw. A lower draw displaces it into training.
            displaces = lowest and draw < -lowest[0].negated_draw
            spent = lowest[0].tokens if displaces else tokens
            if budget and self._train_tokens + spent > budget:
                self.is_full = True
                return int(row)
            if displaces:
                heapq.heapreplace(lowest, _HeldOutSoFar(-draw, tokens))
            self._train_tokens += spent
        return len(block["fates"])

    def _hold_out_files(self, fates: Array, kept: Array, draws: Array, tokens: Array, is_code: Array) -> None:
        """Hold out enough files of code to score a model on, even where --validation-fraction would give fewer.

        `kept` marks the documents that may be held out, which include those that --sample leaves out of training.
        """
        settings = self._settings
        held_out = held_out_files(kept, draws, tokens, is_code, is_sampled=fates == TRAIN, settings=settings)
        fates[held_out] = VALIDATION
        # --max-tokens did not count the low draws. Any that stayed in training are dropped if the total exceeds it.
        uncounted = (fates == TRAIN) & (draws < settings.held_out_share)
        if settings.max_tokens and tokens[fates == TRAIN].sum() > settings.max_tokens:
            fates[uncounted] = NOT_SAMPLED

    def _held_out(self, draws: Array, kept: Array) -> Array:
        """Return a mask of the draws to hold out: the --validation-size lowest, or those below --validation-fraction.

        If none is below the fraction, a corpus of _ALWAYS_VALIDATE_FROM documents or more holds out its lowest draw,
        unless `validation_files` is set.
        """
        if self._lowest_draws:  # With --validation-size, the threshold is the heap's highest draw.
            return np.asarray(draws <= -self._lowest_draws[0].negated_draw)
        share = self._settings.held_out_share
        eligible = kept & (draws < NEVER)
        has_many = eligible.any() and eligible.sum() + self._unsampled >= _ALWAYS_VALIDATE_FROM
        if share and has_many and not self._settings.validation_files:
            lowest = draws[eligible].min()
            highest = draws[eligible].max()
            if share <= lowest < highest:  # If all draws were equal, nothing would be left to train on.
                return np.asarray(draws <= lowest)
        return draws < share
