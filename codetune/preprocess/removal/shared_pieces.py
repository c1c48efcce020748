"""Takes files, with their headers, out of pieces that several of them share."""

from pathlib import Path

import numpy as np

from codetune.arrays import Array, offsets
from codetune.encode.repository import repo_format
from codetune.errors import CodetuneError
from codetune.models.tokenizer import Tokenizer
from codetune.preprocess.phases.pack import write_shared_pieces
from codetune.preprocess.phases.plan import ShardWindow
from codetune.preprocess.phases.repositories import closed
from codetune.shards.manifest import Manifest, Shard


def rewrite_shared(
    manifest: Manifest,
    tokenizer: Tokenizer,
    tokens: Array,
    piece_lengths: Array,
    starts: Array,
    old: Array,
    stays: Array,
    window: ShardWindow,
    out: Path,
) -> tuple[Shard, Array]:
    """`starts` and `stays` are those of `old`, the parts in the ledger's order, which the result keeps."""
    layout = repo_format(tokenizer)
    eos = tokenizer.ids[tokenizer.config["eos_token"]]
    separators = np.flatnonzero(tokens == tokenizer.ids[layout.file]) if layout else starts[:0]
    if len(separators) != len(old):
        raise CodetuneError("The ledger does not describe the files in its shards. Get the folder again.")
    order = np.argsort(starts)
    bounds = offsets(piece_lengths)
    pieces = []
    for own in np.split(np.arange(len(old)), np.searchsorted(starts[order], bounds[1:-1])):
        ends = starts[order[own]] + old["length"][order[own]]
        has_eos = tokens[ends[-1] - 1] == eos
        ends[-1] -= has_eos
        parts = [
            (int(order[n]), tokens[separators[n] : end])
            for n, end in zip(own, ends, strict=True)
            if stays[order[n]]
        ]
        if parts:
            is_cut = not has_eos and stays[order[own[-1]]]
            pieces.append(
                closed(parts, tokens[starts[order[own[0]]] : separators[own[0]]], None if is_cut else eos)
            )
    mode = "none" if manifest.settings.get("packing") == "none" else "best-fit"
    shard, placements = write_shared_pieces(out, window, pieces, manifest.seq_length, mode)
    placements = placements[np.argsort(placements["id"])]
    placements["id"] = old["id"][placements["id"]]
    return shard, placements
