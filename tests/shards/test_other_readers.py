"""The folder is of use without codetune. tiny.Folder, which most tests use, reads it with pyarrow alone."""

import re
from pathlib import Path

import pytest

FORMAT = Path(__file__).parents[2] / "docs" / "format.md"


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
