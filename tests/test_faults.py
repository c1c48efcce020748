"""A few trials of the fault harness, and sources and working files that change under a run."""

import json
import sys
from pathlib import Path

import pandas as pd
import pytest

from codetune.preprocess.execution import scheduling
from codetune.preprocess.phases import ledger
from tests import tiny
from tests.conftest import run_process, thorough

pytestmark = pytest.mark.slow

TEXTS = [tiny.program(number) for number in range(60)]


@pytest.mark.parametrize(("trials", "first_seed"), [(10, 0), thorough(30, 10)])
def test_seeded_kills_failed_writes_and_damage_change_no_byte(trials, first_seed):
    harness, root = (sys.executable, "-m", "tests.faults"), {"PYTHONPATH": str(Path(__file__).parents[1])}
    endings = json.loads(run_process(trials, first_seed, command=harness, env=root).ok().out)
    assert sum(endings.values()) == trials


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet", "src"])
def test_a_source_that_changes_during_the_run_stops_it(attempt, monkeypatch, small_units, name):
    def save(texts):
        table = pd.DataFrame({"content": texts})
        (
            table.to_json("a.jsonl", orient="records", lines=True),
            table.to_csv("a.csv"),
            table.to_parquet("a.parquet"),
        )
        Path("src").mkdir(exist_ok=True)
        Path("src/a.py").write_text("".join(texts))

    save(TEXTS)
    with monkeypatch.context() as patch:
        planner = scheduling.Planner
        patch.setattr(scheduling, "Planner", lambda *settings: save(TEXTS[:3]) or planner(*settings))
        attempt(name, "--workers", 1).refused("changed while", "--overwrite")
    attempt(name, "--overwrite").ok()


@pytest.mark.parametrize(
    "pattern", ["units/*.tokens", "units/*.mask", "units/*.records", "packed/*", "staged/*/*"]
)
@pytest.mark.parametrize("harm", ["zero", "cut", "delete"])
def test_damaged_unfinished_work_is_done_again(attempt, prepare, monkeypatch, small_units, pattern, harm):
    records, flags = (
        [{"prompt": "Write.", "response": text} for text in TEXTS],
        ("--workers", 1, "--shard-size", 4096),
    )
    expected = prepare(records, *flags, out="whole").files()
    with monkeypatch.context() as patch:
        patch.setattr(ledger, "write_ledger", lambda *_: sys.exit(9))
        assert attempt("corpus.jsonl", *flags).code == 9
    for path in [
        *Path("out").glob(f".codetune/*/{pattern}"),
        max(Path("out").glob(".codetune/*/staged/train/*")),
    ]:
        size = path.exists() and path.stat().st_size
        path.write_bytes(bytes(size) if harm == "zero" else path.read_bytes()[: size // 2] if size else b"")
        if harm == "delete":
            path.unlink()
    attempt("corpus.jsonl", *flags).ok()
    assert tiny.Folder("out").files() == expected
