"""Takes files, with their headers, out of pieces that several of them share.

Such a piece is an opening (such as the repository's name), then a part of each file, and an EOS unless its last file
goes on in another piece. Each part starts with a separator token.
"""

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

    `tokens` and `piece_lengths` are the old shard's. `old` has each part's placement in the ledger's order, which the
    result keeps. `starts` has where each begins in `tokens`, and `stays` whether it stays.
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
    # One piece at a time. `in_shard` numbers its parts by position, and `in_ledger` by their index in `old`.
    for in_shard in np.split(np.arange(len(old)), first_parts):
        in_ledger = order[in_shard]
        ends = starts[in_ledger] + old["length"][in_ledger]
        has_eos = tokens[ends[-1] - 1] == eos
        if has_eos:
            ends[-1] -= 1
        parts = [
            Part(int(number), tokens[separator:end])
            for number, separator, end in zip(in_ledger, separators[in_shard], ends, strict=True)
            if stays[number]
        ]
        if parts:
            opening = tokens[starts[in_ledger[0]] : separators[in_shard[0]]]
            is_cut = not has_eos and stays[in_ledger[-1]]
            pieces.append(closed(parts, opening, None if is_cut else eos))
    mode = "none" if manifest.settings.get("packing") == "none" else "best-fit"
    shard, placements = write_shared_pieces(out, window, pieces, manifest.seq_length, mode)
    placements = placements[np.argsort(placements["id"])]
    # The ids are still the parts' numbers in `old`, and now become those of the documents.
    placements["id"] = old["id"][placements["id"]]
    return shard, placements
