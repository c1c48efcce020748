"""Honours an opt-out: writes a folder again without some documents, from the stored tokens alone.

A piece is a run of tokens in a row of a shard. The ledger lists every document with a placement (shard, row, start and
length) for each of its pieces.
"""

import itertools
import logging
import shutil
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from codetune.arrays import Array, joined, offsets
from codetune.errors import CodetuneError, UsageError
from codetune.files import written_whole
from codetune.models.tokenizer import Tokenizer
from codetune.preprocess.curation.opt_outs import within_limit
from codetune.preprocess.phases.ledger import pieces_column
from codetune.preprocess.phases.pack import PLACEMENT, Sequences, write_sequences
from codetune.preprocess.phases.plan import ShardWindow
from codetune.preprocess.removal.selection import Selection, select
from codetune.preprocess.removal.shared_pieces import rewrite_shared
from codetune.preprocess.results import Removal
from codetune.preprocess.settings import RemoveSettings
from codetune.progress import OnProgress, Progress
from codetune.shards import destination
from codetune.shards.card import CARD
from codetune.shards.finish import finish_folder
from codetune.shards.folder import ShardFolder, local_files
from codetune.shards.ledger import PIECE, read_ledger, write_ledger
from codetune.shards.manifest import MANIFEST, SPLITS, Manifest, Shard, inside, read_manifest
from codetune.shards.reader import map_shard
from codetune.shards.tally import Tally
from codetune.shards.verify import checked_tokenizer, require_whole
from codetune.shards.writer import shard_path

log = logging.getLogger(__name__)

_ABOVE_ALL_IDS = 2**62
_INHERITED = (
    "kind",
    "model",
    "seq_length",
    "tokenizer",
    "settings",
    "sources",
    "savings",
    "previous",
    "decontaminated",
    "choices",
)


def run(name: str, settings: RemoveSettings, on_progress: OnProgress) -> Removal:
    """Write the folder `name` again at --out, without the documents that the settings select."""
    place = ShardFolder(name)
    out = settings.out
    manifest = place.manifest()
    folder = local_files(place, manifest, manifest.listing.keys() - {CARD}, on_progress)
    if out.resolve() == folder.resolve():
        raise UsageError("--out is the folder itself, which a crash would then destroy. Name a new one.")
    require_whole(ShardFolder(str(folder)), on_progress, manifest)
    selection = select(folder, manifest, settings)
    without = within_limit({*manifest.without, *selection.opt_outs})
    by_shard = _placements(folder, manifest)
    in_training = (placements["id"] for (split, _), placements in by_shard.items() if split == "train")
    if all(np.isin(ids, selection.ids).all() for ids in in_training):
        raise CodetuneError("That would remove every training document. Delete the folder instead.")
    if not place.folder:  # It is not local, so `folder` is a download.
        log.warning(
            "The old shards are also in %s now. Delete that folder when you no longer need them.", folder
        )

    with destination.claim(out) as work:
        marker = work / "removing"
        if not (_may_replace(out, marker, folder, manifest, selection) or settings.overwrite):
            raise CodetuneError(f"{out} holds other shards. Pass --overwrite, or choose another --out.")
        marker.touch()
        staged = work / "staged"
        shutil.rmtree(staged, ignore_errors=True)
        try:
            shards, moved = _write_shards(folder, manifest, by_shard, selection, staged, on_progress)
            tally = _write_ledger(folder, manifest, selection, moved, staged)
            for path in manifest.tokenizer_files:
                _copy(folder, path, staged / path)
        except BaseException:
            destination.discard_work(out)
            raise
        files = [*manifest.ledger_files, *manifest.tokenizer_files]
        destination.install(out, staged, [*files, *(shard.path for shard in shards)])
        inherited = {field: getattr(manifest, field) for field in _INHERITED}
        new = finish_folder(
            out,
            shards,
            files,
            tally,
            parent=manifest.fingerprint,
            without=without,
            without_patterns=selection.patterns,
            removed=selection.removed,
            **inherited,
        )
    return Removal(
        documents=len(selection.ids),
        stored=manifest.documents.kept - new.documents.kept,
        tokens=manifest.tokens - new.tokens,
        copies=selection.copies,
        unmatched=selection.unmatched,
        fingerprint=new.fingerprint,
    )


def _may_replace(out: Path, marker: Path, folder: Path, manifest: Manifest, selection: Selection) -> bool:
    """Tell whether `out` holds no work, an unfinished removal (which left `marker`), or this removal's result."""
    if not (out / MANIFEST).exists():
        return marker.exists() or not destination.holds_work(out)

    def ids(folder: Path, manifest: Manifest) -> Array:
        return np.concatenate([ledger["id"].to_numpy() for ledger in _ledgers(folder, manifest, ["id"])])

    try:
        made = read_manifest(out)
        staying = np.setdiff1d(ids(folder, manifest), selection.ids)
        return made.parent == manifest.fingerprint and np.array_equal(ids(out, made), staying)
    except CodetuneError:
        return False


def _write_shards(
    folder: Path,
    manifest: Manifest,
    by_shard: dict[tuple[str, int], Array],
    selection: Selection,
    out: Path,
    on_progress: OnProgress,
) -> tuple[list[Shard], Array]:
    """Write every shard again, and return them with the new placement of each piece that stays.

    `by_shard` has the old placements by split and shard number, and is emptied. A shard of which nothing stays is left
    out, so the later ones are renumbered.
    """
    shards: list[Shard] = []
    tokenizer = checked_tokenizer(folder, manifest)
    moved = [np.empty(0, PLACEMENT)]
    done = itertools.count(1)
    for split in SPLITS:
        in_earlier_splits = len(shards)
        for number, shard in enumerate(manifest.splits[split].shards):
            old = by_shard.pop((split, number), np.empty(0, PLACEMENT))
            new_number = len(shards) - in_earlier_splits
            window = ShardWindow(split, new_number, old["id"])
            stays = ~np.isin(old["id"], selection.ids)
            if written := _rewrite(folder, manifest, shard, old, stays, window, out, tokenizer):
                new_shard, new_placements = written
                shards.append(new_shard)
                moved.append(new_placements)
            on_progress(Progress("Rewriting", next(done), len(manifest.shards), "shards"))
    if by_shard:
        raise CodetuneError(
            f"The ledger of {folder} names shards that it does not have. Get the folder again."
        )
    placements = np.concatenate(moved)
    return shards, placements[np.argsort(placements["id"], kind="stable")]


def _rewrite(
    folder: Path,
    manifest: Manifest,
    shard: Shard,
    old: Array,
    stays: Array,
    window: ShardWindow,
    out: Path,
    tokenizer: Tokenizer,
) -> tuple[Shard, Array] | None:
    """Write one shard with only the pieces that stay, and return it with their placements, or None if none stays.

    `old` has the ledger's placements in this shard, which are first checked against the shard itself. `stays` tells for
    each of them whether its document stays. `window` has the new shard's split and number.
    """
    batches = map_shard(folder, manifest, shard)
    row_starts = offsets(np.concatenate([np.diff(batch.rows.row_ends) for batch in batches]))
    starts = row_starts[np.minimum(old["row"], shard.rows)] + old["start"]
    lengths = np.concatenate([batch.rows.piece_lengths for batch in batches])
    if not _describes(starts, old["length"], lengths, shares_pieces=manifest.shares_pieces):
        raise CodetuneError(f"The ledger does not describe {folder / shard.path}. Get the folder again.")
    if stays.all():
        path = shard_path(window.split, window.number)
        old["shard"] = window.number
        _copy(folder, shard.path, out / path)
        return shard.model_copy(update={"path": path}), old
    if not stays.any():
        return None

    tokens = np.concatenate([batch.rows.tokens for batch in batches])
    if manifest.shares_pieces:  # Several files of a repository may lie in one piece.
        return rewrite_shared(manifest, tokenizer, tokens, lengths, starts, old, stays, window, out)
    bos = tuple(tokenizer.bos) if manifest.settings.get("bos_in_each_piece") else ()
    kept_starts = starts[stays]
    kept_lengths = old["length"][stays].astype(np.int64)
    tokens = joined(tokens, kept_starts, kept_lengths)
    masks = [mask for batch in batches if (mask := batch.mask(0, len(batch.rows.tokens))) is not None]
    mask = joined(np.concatenate(masks), kept_starts, kept_lengths) if masks else None
    owners = old["id"][stays]
    mode = str(manifest.settings.get("packing"))
    if mode == "concat":  # Documents were cut at the old rows' ends, so they are joined, to be cut anew.
        sequences = _whole_documents(tokens, mask, kept_lengths, owners, len(bos))
    else:
        sequences = Sequences(tokens, mask, kept_lengths, owners)
    return write_sequences(out, window, sequences, manifest.seq_length, mode, bos)


def _describes(starts: Array, lengths: Array, piece_lengths: Array, *, shares_pieces: bool) -> bool:
    """Tell whether the ledger's `starts` and `lengths` cover a shard without gaps, and end where its pieces do."""
    order = np.argsort(starts)
    in_ledger = offsets(lengths[order])
    in_shard = offsets(piece_lengths)
    if shares_pieces:  # A piece may hold several of the ledger's entries.
        bounds_agree = bool(np.isin(in_shard, in_ledger).all())
    else:
        bounds_agree = np.array_equal(in_shard, in_ledger)
    ends_agree = bool(in_ledger[-1] == in_shard[-1])
    return bounds_agree and ends_agree and np.array_equal(starts[order], in_ledger[:-1])


def _whole_documents(
    tokens: Array, mask: Array | None, lengths: Array, owners: Array, bos_length: int
) -> Sequences:
    """Join adjacent pieces of one document (its id is in `owners`), without the BOS tokens of the later pieces."""
    is_later = np.append(False, owners[1:] == owners[:-1])
    later_starts = offsets(lengths)[:-1][is_later]
    bos_positions = (later_starts[:, None] + np.arange(bos_length)).ravel()
    without_bos = np.where(is_later, lengths - bos_length, lengths)
    ids, firsts = np.unique(owners, return_index=True)
    return Sequences(np.delete(tokens, bos_positions), mask, np.add.reduceat(without_bos, firsts), ids)


def _placements(folder: Path, manifest: Manifest) -> dict[tuple[str, int], Array]:
    """Return the ledger's placements by split and shard number, each shard's in the order of the documents."""
    found = defaultdict(list)
    ledgers = _ledgers(folder, manifest, ["id", "split", "pieces"])
    for ledger, split in ((ledger, split) for ledger in ledgers for split in SPLITS):
        in_split = ledger.filter(pc.equal(ledger["split"], split)).combine_chunks()
        pieces = pc.list_flatten(in_split["pieces"])
        placements = np.empty(len(pieces), PLACEMENT)
        placements["id"] = in_split["id"].take(pc.list_parent_indices(in_split["pieces"])).to_numpy()
        for field in PIECE.names:
            placements[field] = pc.struct_field(pieces, field).fill_null(0).to_numpy()
        for number in np.unique(placements["shard"]).tolist():
            found[split, number].append(placements[placements["shard"] == number])
    return {shard: np.concatenate(parts) for shard, parts in found.items()}


def _write_ledger(folder: Path, manifest: Manifest, selection: Selection, moved: Array, out: Path) -> Tally:
    """Write the ledger's remaining rows under their old ids. `moved` has their new placements, sorted by id."""
    tally = Tally()
    gone = pa.array(selection.ids)
    for path, ledger in zip(manifest.ledger_files, _ledgers(folder, manifest, columns=None), strict=True):
        ledger = ledger.filter(pc.invert(pc.is_in(ledger["id"], gone)))
        ids = ledger["id"].to_numpy()
        originals = ledger["duplicate_of"]
        # The placements of this file's documents. The range is empty if none of them is left.
        start, end = np.searchsorted(moved["id"], [ids.min(initial=_ABOVE_ALL_IDS), ids.max(initial=0) + 1])
        changed = {
            "pieces": pieces_column(moved[start:end], ids),
            "duplicate_of": pc.if_else(pc.is_in(originals, gone), None, originals),
        }
        ledger = pa.table({name: ledger[name] for name in ledger.column_names} | changed)
        write_ledger(out / path, ledger)
        tally.count(ledger)
    return tally


def _ledgers(folder: Path, manifest: Manifest, columns: list[str] | None) -> Iterator[pa.Table]:
    return (read_ledger(folder, path, columns) for path in manifest.ledger_files)


def _copy(folder: Path, path: str, target: Path) -> None:
    with written_whole(target) as temporary:
        shutil.copyfile(inside(folder, path), temporary)
