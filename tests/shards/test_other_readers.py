"""The folder is of use without codetune. tiny.Folder, which most tests use, reads it with pyarrow alone."""

import math
import re
import shutil
from pathlib import Path

import pytest

from tests import tiny

FORMAT = Path(__file__).parents[2] / "docs" / "format.md"
TRAINING = FORMAT.with_name("training.md")


def test_datasets_loads_the_folder_by_its_card_and_by_its_files(shards, tmp_path):
    import datasets

    by_card = datasets.load_dataset(str(shards), cache_dir=tmp_path)
    by_files = datasets.load_dataset(
        "arrow", data_files=f"{shards}/train/*.arrow", split="train", cache_dir=tmp_path
    )
    assert by_card["train"].to_list() == by_files.to_list() == shards.rows()
    assert by_card["validation"].to_list() == shards.rows("validation")


@pytest.mark.slow
def test_the_documented_recipe_trains_in_trl_with_the_right_masks(make_shards, model, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path)
    folder = make_shards([{"prompt": f"q{n}", "completion": "7" * n} for n in range(1, 12)])
    context = re.search(r"```python\n([^`]*SFTTrainer[^`]*)```", FORMAT.read_text())[1]
    context = context.replace("SFTConfig(", "SFTConfig(use_cpu=True, bf16=False, max_steps=1, report_to=[],")
    exec(
        context.replace('"shards', f'"{folder}').replace("HuggingFaceTB/SmolLM2-135M", str(model)),
        names := {},
    )
    trainer, row = names["trainer"], max(folder.rows(), key=lambda row: len(row["seq_lengths"]))
    batch = trainer.data_collator([trainer.train_dataset[folder.rows().index(row)]])
    assert trainer.state.global_step == 1
    assert batch["labels"][0].tolist() == [
        t if m else -100 for t, m in zip(row["input_ids"], row["completion_mask"], strict=True)
    ]
    assert batch["position_ids"][0].tolist() == [n for length in row["seq_lengths"] for n in range(length)]
    assert len(row["seq_lengths"]) > 1


@pytest.mark.slow
def test_trl_goes_on_from_final_with_the_documented_preferences(make_shards, learn, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path)
    folder = make_shards([{"prompt": f"q{n}", "completion": "7" * n} for n in range(1, 12)])
    shutil.copytree(learn(folder, steps=2), "checkpoints/final")
    preferences = [
        {
            "prompt": [{"role": "user", "content": f"q{n}"}],
            "chosen": [{"role": "assistant", "content": "7" * n}],
            "rejected": [{"role": "assistant", "content": "no"}],
        }
        for n in range(1, 9)
    ]
    tiny.write_jsonl("preferences.jsonl", preferences)
    example = re.search(r"```python\n([^`]*DPOTrainer[^`]*)```", TRAINING.read_text())[1]
    on_a_cpu = "DPOConfig(use_cpu=True, bf16=False, learning_rate=1e-3, logging_steps=1, report_to=[],"
    exec(example.replace("DPOConfig(", on_a_cpu), names := {})

    trainer = names["trainer"]
    first = trainer.train_dataset[0]
    as_codetune_stored_it = next(row for row in folder.kept if row["location"].endswith(":1"))
    stored = folder.ids(as_codetune_stored_it)
    assert [*first["prompt_ids"], *first["chosen_ids"]][: len(stored)] == stored
    losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    assert losses[0] == pytest.approx(math.log(2), abs=1e-3)  # The reference is the model of final/.
    assert losses[-1] < losses[0]
    assert Path("dpo/model.safetensors").exists()
