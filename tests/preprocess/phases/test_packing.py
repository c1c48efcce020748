import random

import numpy as np
import pytest

from codetune.preprocess.phases.bin_packing import pack
from tests import tiny

MODES = ["best-fit", "concat", "none"]


def of_length(tokens, letter):
    return chr(0x10 + letter) * (tokens - 1)  # One token for each of these bytes, then EOS.


@pytest.mark.parametrize("mode", MODES)
def test_every_token_is_stored_once_whatever_the_lengths(prepare, mode):
    lengths = [7, 8, 16, 17, 24, 9, 2]
    texts = [of_length(length, letter) for letter, length in enumerate(lengths)]
    folder = prepare(
        texts,
        "--seq-length",
        8,
        "--packing",
        mode,
        "--filters",
        "none",
        "--shard-size",
        40,
        "--validation-fraction",
        0,
    )
    assert folder.texts() == texts
    assert [folder.ids(row).index(0) + 1 for row in folder.kept] == lengths
    assert sum(len(row["input_ids"]) for row in folder.rows()) == sum(lengths)
    assert all(sum(row["seq_lengths"]) == len(row["input_ids"]) <= 8 for row in folder.rows())
    assert len(folder.shards["train"]) == 3
    if mode != "concat":  # An EOS alone in its piece would never be a target.
        assert [len(piece) for piece in folder.pieces(folder.kept[3])] == [8, 7, 2]


def test_each_mode_fills_its_rows_as_it_says(prepare):
    texts = [tiny.program(number) for number in range(300)]
    best, concat, none = (prepare(texts, "--seq-length", 256, "--packing", mode).rows() for mode in MODES)
    assert all(len(row["input_ids"]) == 256 for row in concat[:-1])
    assert all(len(row["seq_lengths"]) == 1 for row in none)
    assert len(concat) <= len(best) < len(none)


def test_best_fit_agrees_with_the_textbook_method():
    chance = random.Random(0)
    for _ in range(50):
        lengths = [chance.randint(1, 50) for _ in range(chance.randint(1, 80))]
        rows = []
        for length in sorted(lengths, reverse=True):
            if fitting := [index for index, used in enumerate(rows) if used + length <= 50]:
                rows[max(fitting, key=rows.__getitem__)] += length
            else:
                rows.append(length)
        pieces = pack(np.array(lengths), 50, "best-fit")
        assert sorted(np.bincount(pieces.rows, pieces.lengths)) == sorted(rows)
