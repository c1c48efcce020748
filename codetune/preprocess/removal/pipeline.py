"""Honours an opt-out: writes a folder again without some documents, from the stored tokens alone."""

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
    if all(
        np.isin(old["id"], selection.ids).all() for (split, _), old in by_shard.items() if split == "train"
    ):
        raise CodetuneError("That would remove every training document. Delete the folder instead.")
    if not place.folder:
        log.warning(
            "The old shards are also in %s now. Delete that folder when you no longer need them.", folder
        )

    with destination.claim(out) as work:
        note = work / "removing"
        if (out / MANIFEST).exists():
            is_free = _is_result(out, folder, manifest, selection)
        else:
            is_free = note.exists() or not destination.holds_work(out)
        if not (is_free or settings.overwrite):
            raise CodetuneError(f"{out} holds other shards. Pass --overwrite, or choose another --out.")
        note.touch()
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


def _is_result(out: Path, folder: Path, manifest: Manifest, selection: Selection) -> bool:
    """Tell whether this very removal made `out`, as when it was killed at its last moment."""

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
    """Write every shard again, and return them with the new placement of each piece that stays."""
    shards: list[Shard] = []
    tokenizer = checked_tokenizer(folder, manifest)
    moved = [np.empty(0, PLACEMENT)]
    done = itertools.count(1)
    for split in SPLITS:
        first = len(shards)
        for number, shard in enumerate(manifest.splits[split].shards):
            old = by_shard.pop((split, number), np.empty(0, PLACEMENT))
            window = ShardWindow(split, len(shards) - first, old["id"])
            if written := _rewrite(
                folder, manifest, shard, old, ~np.isin(old["id"], selection.ids), window, out, tokenizer
            ):
                shards.append(written[0])
                moved.append(written[1])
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

    `old` has the ledger's placements in this shard, which are first checked against the shard itself.
    """
    batches = map_shard(folder, manifest, shard)
    row_starts = offsets(np.concatenate([np.diff(batch.rows.row_ends) for batch in batches]))
    starts = row_starts[np.minimum(old["row"], shard.rows)] + old["start"]
    lengths = np.concatenate([batch.rows.piece_lengths for batch in batches])
    order = np.argsort(starts)
    spans = offsets(old["length"][order])
    bounds = offsets(lengths)
    are_pieces = (
        np.isin(bounds, spans).all()
        if manifest.shares_pieces
        else len(bounds) == len(spans) and (bounds == spans).all()
    )
    if not (are_pieces and spans[-1] == bounds[-1] and np.array_equal(starts[order], spans[:-1])):
        raise CodetuneError(f"The ledger does not describe {folder / shard.path}. Get the folder again.")
    if stays.all():
        path = shard_path(window.split, window.number)
        old["shard"] = window.number
        _copy(folder, shard.path, out / path)
        return shard.model_copy(update={"path": path}), old
    if not stays.any():
        return None

    tokens = np.concatenate([batch.rows.tokens for batch in batches])
    if manifest.shares_pieces:
        return rewrite_shared(manifest, tokenizer, tokens, lengths, starts, old, stays, window, out)
    bos = tuple(tokenizer.bos) if manifest.settings.get("bos_in_each_piece") else ()
    starts = starts[stays]
    lengths = old["length"][stays].astype(np.int64)
    owners = old["id"][stays]
    tokens = joined(tokens, starts, lengths)
    masks = [mask for batch in batches if (mask := batch.mask(0, len(batch.rows.tokens))) is not None]
    mask = joined(np.concatenate(masks), starts, lengths) if masks else None
    mode = str(manifest.settings.get("packing"))
    if mode == "concat":  # Its cuts fall where rows end, so its documents are made whole and cut again.
        is_later = np.append(False, owners[1:] == owners[:-1])
        tokens = np.delete(tokens, (offsets(lengths)[:-1][is_later, None] + np.arange(len(bos))).ravel())
        lengths = np.where(is_later, lengths - len(bos), lengths)
        owners, firsts = np.unique(owners, return_index=True)
        lengths = np.add.reduceat(lengths, firsts)
    return write_sequences(
        out, window, Sequences(tokens, mask, lengths, owners), manifest.seq_length, mode, bos
    )


def _placements(folder: Path, manifest: Manifest) -> dict[tuple[str, int], Array]:
    """Return, for each shard, its pieces in the order of the documents."""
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
    """Write the ledger without the removed documents. The others keep their ids, so that `duplicate_of` stays true."""
    tally = Tally()
    gone = pa.array(selection.ids)
    for path, ledger in zip(manifest.ledger_files, _ledgers(folder, manifest, None), strict=True):
        ledger = ledger.filter(pc.invert(pc.is_in(ledger["id"], gone)))
        ids = ledger["id"].to_numpy()
        first = ledger["duplicate_of"]
        nearby = moved[slice(*np.searchsorted(moved["id"], [ids.min(initial=2**62), ids.max(initial=0) + 1]))]
        changed = {
            "pieces": pieces_column(nearby, ids),
            "duplicate_of": pc.if_else(pc.is_in(first, gone), None, first),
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
