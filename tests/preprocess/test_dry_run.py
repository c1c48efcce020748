import json
from pathlib import Path

import pytest

from tests import tiny

TEXTS = [tiny.program(n) if n % 5 else f"x{n} = '{'a' * 1200}'" for n in range(1500)]


@pytest.mark.slow
def test_a_dry_run_is_close_to_the_real_one_and_writes_nothing(attempt, prepare, small_units):
    expected = json.loads(attempt(TEXTS, "--dry-run", "--json").ok().out)
    assert [path.name for path in Path().iterdir()] == ["corpus.jsonl"]
    folder = prepare("corpus.jsonl", "--workers", 1)
    assert expected["sampled"] < 100
    assert expected["documents"] == pytest.approx(1500, rel=0.2)
    assert expected["dropped"]["long_line"] == pytest.approx(folder.dropped["long_line"], rel=0.2)
    assert expected["tokens"] == pytest.approx(folder.manifest["splits"]["train"]["tokens"], rel=0.3)


def test_a_dry_run_heeds_the_budget(attempt):
    lines = attempt(TEXTS, "--dry-run", "--max-tokens", "10k", "--validation-fraction", 0).ok().out
    assert all(words in lines for words in ("about 10,000", "Disk", "Time", "dropped: long_line"))
