"""What `codetune tune` plans for a machine and a time, and what it refuses."""

import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from codetune.train.distributed import gpus, speeds
from codetune.tune import choosing
from tests import tiny
from tests.tune.conftest import OLD, code, commit, result_of


def test_what_cannot_be_tuned_is_refused_and_leaves_nothing(project, tune):
    Path("empty").mkdir()
    tiny.write_tree({"small/a.py": code(1), "small/b.py": code(2), "mine/notes.txt": "Keep."})
    tune(folder="empty").refused("empty", "no source code")
    tune(folder="missing").refused("missing", "not a folder")
    tune(folder="small").refused("too little code", "--repo small")
    tune("--time", "soon").refused("20m", code=2)
    tune("--out", "mine", "--overwrite").refused("other files")
    assert not Path("tuned").exists()


def test_the_disk_must_hold_the_download_too(project, tune, monkeypatch):
    monkeypatch.setattr(choosing, "download_size", lambda model: shutil.disk_usage(".").total)
    tune("--dry-run").refused("disk", "--model")


def test_a_time_that_is_too_short_trains_nothing_and_names_one_that_does(project, tune, monkeypatch):
    monkeypatch.setattr(speeds, "matrix_speed", lambda gpu, dtype: 1e7)
    plan = result_of(tune("--dry-run", "--time", "30s"))["plan"]
    assert (plan["training"], plan["left_out"]) == ([], 20)
    enough = re.search(r"--time (\d+m) would train", plan["choices"]["training"])[1]
    assert set(result_of(tune("--dry-run", "--time", enough))["plan"]["training"]) == set(OLD)
    assert not Path("tuned").exists()


def test_the_time_goes_to_the_latest_changed_files_however_large(project, tune, monkeypatch):
    commit({f"big/{number}.py": code(number, 700) for number in range(30, 42)})
    commit({f"newer/{number}.py": code(number) for number in range(200, 208)})
    monkeypatch.setattr(speeds, "matrix_speed", lambda gpu, dtype: 1e9)
    plan = result_of(tune("--dry-run", "--time", "5m"))["plan"]
    assert {Path(path).parent.name for path in plan["training"]} == {"big"}
    assert plan["left_out"] > 25


@pytest.mark.slow
@pytest.mark.parametrize(
    ("speed", "free", "cards", "flags", "size", "rank", "quantize"),
    [
        pytest.param(790, 80, 1, (), "7B", 16, "none", id="H100"),
        pytest.param(790, 80, 8, ("--time", "15m"), "7B", 16, "none", id="eight H100s"),
        pytest.param(400, 96, 1, (), "7B", 16, "none", id="RTX PRO 6000"),
        pytest.param(160, 23.5, 1, (), "7B", 16, "none", id="RTX 4090"),
        pytest.param(160, 12, 1, (), "7B", 16, "4bit", id="RTX 4090 that also serves"),
        pytest.param(70, 23.5, 1, (), "1.5B", 16, "none", id="RTX 3090"),
        pytest.param(15, 15.5, 1, (), "0.5B", None, "none", id="a slow card"),
    ],
)
def test_a_gpu_gets_the_largest_model_that_trains_and_is_quick(
    project, codetune, tokenizer, monkeypatch, speed, free, cards, flags, size, rank, quantize
):
    from transformers import Qwen2Config

    shapes = {"7B": (3584, 18944, 28, 28, 4), "1.5B": (1536, 8960, 28, 12, 2), "0.5B": (896, 4864, 24, 14, 2)}
    names = [
        "hidden_size",
        "intermediate_size",
        "num_hidden_layers",
        "num_attention_heads",
        "num_key_value_heads",
    ]
    for name, shape in shapes.items():
        folder = shutil.copytree(tokenizer, f"Qwen/Qwen2.5-Coder-{name}")
        Qwen2Config(vocab_size=152_064, **dict(zip(names, shape, strict=True))).save_pretrained(folder)
    monkeypatch.setattr(gpus, "find_card", lambda: gpus.Card("Any name", (9, 0), 96 * 2**30))
    monkeypatch.setattr("codetune.train.distributed.hardware.free_memory", lambda card: int(free * 2**30))
    monkeypatch.setattr(speeds, "matrix_speed", lambda gpu, dtype: speed * 1e12)
    monkeypatch.setattr(gpus, "why_unusable", lambda card: None)
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: cards)
    monkeypatch.setattr("codetune.train.distributed.hardware.has_native_bf16", lambda gpu: True)
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=10**12))
    plan = result_of(codetune("tune", "project", "--dry-run", "--json", *flags))["plan"]
    assert plan["training"]
    assert plan["saving_seconds"] < (5 if rank else 20)
    assert (Path(plan["model"]).name, plan["lora_rank"], plan["quantize"]) == (
        f"Qwen2.5-Coder-{size}",
        rank,
        quantize,
    )
