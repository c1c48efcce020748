import ast
import random
import re
from pathlib import Path

import pytest

from tests import tiny

FLAGS = ("--dedup", "near", "--no-spy", "--filters", "none")


def jaccard(one, other):
    words = [re.findall(r"[A-Za-z0-9_]+", text) for text in (one, other)]
    first, second = ({tuple(own[n : n + 5]) for n in range(len(own) - 4)} for own in words)
    return len(first & second) / len(first | second)


def edited(text, share, chance):
    return re.sub(
        r"\w+", lambda found: f"v{chance.randrange(10**6)}" if chance.random() < share else found[0], text
    )


def originals():
    paths = sorted(Path(ast.__file__).parent.glob("*.py"))
    return [path.read_text(encoding="utf-8")[2000:7000] for path in paths if path.stat().st_size > 8000][:100]


@pytest.mark.slow
def test_planted_edits_are_found_and_distant_files_stay(prepare, monkeypatch):
    monkeypatch.setattr("codetune.sources.formats.json_records.UNIT_BYTES", 40_000)
    chance, texts = random.Random(0), originals()
    count = len(texts)
    texts += [edited(text, share, chance) for share in (0.003, 0.012, 0.1) for text in texts[:count]]
    folder = prepare(texts, *FLAGS, "--workers", 1)
    near = [n for n in range(count, len(texts)) if jaccard(texts[n], texts[n % count]) > 0.85]
    dropped = {row["id"]: row["duplicate_of"] for row in folder.ledger if row["dropped"]}
    assert len(near) > 150
    assert sum(dropped.get(n) == n % count for n in near) >= 0.95 * len(near)
    assert min(jaccard(texts[copy], texts[first]) for copy, first in dropped.items()) > 0.5
    monkeypatch.setattr("codetune.preprocess.phases.plan._SMALLEST_BLOCK", 7)
    assert prepare(texts, *FLAGS, "--workers", 1, out="blocks").ledger == folder.ledger


def test_a_near_copy_of_a_validation_document_is_not_trained_on(prepare):
    first, other = originals()[:2]
    held_out = tiny.write_jsonl("held.jsonl", [first])
    folder = prepare([first + "\nmore", first + "\nmore", other], *FLAGS, "--validation-dataset", held_out)
    fates = [(row["dropped"] or row["split"], row["duplicate_of"]) for row in folder.ledger]
    assert fates == [("validation", None), ("near_duplicate", 0), ("duplicate", 0), ("train", None)]


def test_texts_in_other_scripts_are_not_all_alike(prepare):
    texts = [
        "# coding: utf-8 by the same author\n" + "# 这是 一个 函数 " * 40 * n + f"结果 {'甲乙'[n - 1]} " * 90
        for n in (1, 2)
    ]
    assert prepare(texts, *FLAGS).dropped == {}
