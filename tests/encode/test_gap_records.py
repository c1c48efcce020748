"""Records of a gap are stored in the model's FIM format, and only their middles are trained."""

import itertools
import json
from pathlib import Path

import pytest

from tests import tiny

SENTINELS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
LOG = [
    {"prompt": "def area(w, h):\n    return ", "suffix": "\n", "completion": "w * h", "accepted": True},
    {"prompt": "def area(w, h):\n    return ", "suffix": "\n", "completion": "w + h", "accepted": False},
    {"prompt": "def area(w, h):\n    ", "suffix": "w * h\n", "completion": "return ", "accepted": True},
    {"prompt": "total = 1", "suffix": None, "completion": "", "accepted": True},
]


@pytest.fixture
def with_fim(tmp_path):
    return "--tokenizer", tiny.save_tokenizer(tmp_path / "fim", tiny.byte_level([tiny.EOS, *SENTINELS]))


def shown(folder, row):
    """Returns the text that is only read, and the text that is trained."""
    pairs = zip(folder.ids(row), folder.ids(row, "completion_mask"), strict=True)
    runs = itertools.groupby(pairs, key=lambda pair: pair[1])
    return [
        folder.tokenizer.decode([token for token, _ in run], skip_special_tokens=False) for _, run in runs
    ]


def test_an_editors_log_trains_the_accepted_middles(prepare, with_fim):
    folder = prepare(LOG, *with_fim)
    assert (folder.manifest["kind"], folder.dropped) == ("gaps", {"undesirable": 1})
    assert [shown(folder, row) for row in folder.kept] == [
        [
            f"<|fim_prefix|>{record['prompt']}<|fim_suffix|>{record['suffix'] or ''}<|fim_middle|>",
            record["completion"] + tiny.EOS,
        ]
        for record in LOG
        if record["accepted"]
    ]
    renamed = [
        {"prefix": r["prompt"], "middle": r["completion"], "suffix": r["suffix"]}
        for r in LOG
        if r["accepted"]
    ]
    assert prepare(renamed, *with_fim, out="b").manifest["fingerprint"] == folder.manifest["fingerprint"]


def test_a_long_record_loses_what_is_far_from_its_gap(prepare, with_fim):
    prefix, suffix = tiny.program(1, 9), tiny.program(2, 9)
    records = [{"prefix": prefix, "middle": middle, "suffix": suffix} for middle in ("x = 1", prefix)]
    folder = prepare(records, *with_fim, "--seq-length", 96)
    assert (folder.dropped, folder.changed) == ({"too_long": 1}, {"context_cut": 1})
    context, trained = shown(folder, folder.kept[0])
    before, after = context.removeprefix(SENTINELS[0]).removesuffix(SENTINELS[2]).split(SENTINELS[1])
    assert (len(folder.ids(folder.kept[0])), trained) == (96, f"x = 1{tiny.EOS}")
    assert prefix.endswith(before)
    assert suffix.startswith(after)
    assert len(before) > len(after) > 0


def test_a_secret_is_redacted_and_one_that_the_gap_parts_from_its_name_drops_the_record(prepare):
    key = "q7Zp2mK9xW4vB8nT"
    records = [
        {"prefix": f'api_key = "{key}"\n', "middle": "x = 1", "suffix": "\n"},
        {"prefix": 'api_key = "', "middle": key, "suffix": '"\n'},
    ]
    folder = prepare(records)
    assert folder.dropped == {"secret": 1}
    assert 'api_key = "REDACTED"' in folder.texts()[0]


def test_flags_for_code_or_conversations_and_ambiguous_columns_are_refused(attempt):
    for flags in (["--fim-rate", 1], ["--template", "chatml"], ["--spy"], ["--packing", "concat"]):
        attempt(LOG, *flags).refused(flags[0], "gaps", code=2)
    attempt([LOG[0] | {"content": "x = 1"}]).refused("code or gaps", "--text-column")


def test_a_model_trained_on_gaps_completes_code_and_its_folder_can_be_updated(codetune, make_shards, prepare):
    records = [
        {
            "prefix": tiny.program(number, 1),
            "middle": f"x = {number}",
            "suffix": "\n",
            "repo": f"r{number % 2}",
        }
        for number in range(12)
    ]
    folder = make_shards(records)
    codetune("train", "--shards", folder, "--max-steps", 2).ok()
    traits = json.loads(Path("checkpoints/final/codetune.json").read_text())
    assert (traits["chat"], traits["fim_training"] > 0) == (False, True)
    codetune("evaluate").ok()
    codetune("remove", folder, "--repo", "r1", "--out", "fewer").ok()
    codetune("verify", "fewer").ok()
    new = [{"prefix": f"total_{number} = ", "middle": "sum(items)", "suffix": ""} for number in range(8)]
    tiny.write_jsonl("more.jsonl", [*records, *new])
    codetune("preprocess", "--dataset", "more.jsonl", "--previous", "fewer", "--out", "week2").ok()
    assert len(tiny.Folder("week2").kept) == 8
