"""Takes files, with their headers, out of pieces that several of them share."""

from pathlib import Path

import numpy as np

from codetune.arrays import Array, offsets
from codetune.errors import CodetuneError
from codetune.models.repo_formats import repo_format
from codetune.models.tokenizer import Tokenizer
from codetune.preprocess.phases.pack import write_shared_pieces
from codetune.preprocess.phases.plan import ShardWindow
from codetune.preprocess.phases.repositories import Part, closed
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
    """Write a shard again with only the files that stay, and return it with their placements.

    A part is what one file has in one piece, and opens with a separator token. `old` has each part's placement in the
    ledger's order, which the result keeps. `starts` has where each begins in `tokens`, and `stays` whether it stays.
    """
    layout = repo_format(tokenizer)
    eos = tokenizer.ids[tokenizer.config["eos_token"]]
    separators = np.flatnonzero(tokens == tokenizer.ids[layout.file]) if layout else starts[:0]
    if len(separators) != len(old):
        raise CodetuneError("The ledger does not describe the files in its shards. Get the folder again.")
    order = np.argsort(starts)
    bounds = offsets(piece_lengths)
    pieces = []
    first_parts = np.searchsorted(starts[order], bounds[1:-1])  # Of each piece after the first.
    for members in np.split(np.arange(len(old)), first_parts):
        placed = order[members]  # The numbers that this piece's parts have in `old`.
        ends = starts[placed] + old["length"][placed]
        has_eos = tokens[ends[-1] - 1] == eos
        if has_eos:
            ends[-1] -= 1
        parts = [
            Part(int(number), tokens[separator:end])
            for number, separator, end in zip(placed, separators[members], ends, strict=True)
            if stays[number]
        ]
        if parts:
            opening = tokens[starts[placed[0]] : separators[members[0]]]
            is_cut = not has_eos and stays[placed[-1]]  # Its last file goes on in another piece.
            pieces.append(closed(parts, opening, None if is_cut else eos))
    mode = "none" if manifest.settings.get("packing") == "none" else "best-fit"
    shard, placements = write_shared_pieces(out, window, pieces, manifest.seq_length, mode)
    placements = placements[np.argsort(placements["id"])]
    # The ids are still the parts' numbers in `old`, and now become those of the documents.
    placements["id"] = old["id"][placements["id"]]
    return shard, placements
