"""What final/ holds for other runtimes. `make interop` runs them on it."""

import json
import re
import shutil
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from transformers import AutoConfig

from codetune.models.tokenizer import load_tokenizer
from codetune.models.traits import ModelTraits
from codetune.train.export.modelfile import LLAMA_3_SPLIT, modelfile, needs_gguf
from codetune.train.export.older_keys import add_older_keys
from tests import tiny
from tests.train.architectures import ARCHITECTURES


@pytest.fixture(scope="module")
def final(shards, learn):
    return learn(shards, steps=1)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_older_keys_change_nothing_for_transformers_5(tokenizer, tmp_path, name):
    kind, changes = ARCHITECTURES[name]
    folder = tiny.save_model(tmp_path / name, tokenizer, kind, **changes)
    before = AutoConfig.from_pretrained(folder).to_dict()
    add_older_keys(folder, load_tokenizer(folder))
    after = AutoConfig.from_pretrained(folder).to_dict()
    after.get("rope_parameters", {}).pop("type", None)  # The older name of rope_type.
    assert {key: after[key] for key in before} == before
    older = json.loads((folder / "config.json").read_text())
    if "rope_parameters" in changes:
        assert older["rotary_emb_base" if kind == "gpt_neox" else "rope_theta"] == 123_456
        assert ("rope_scaling" in older) == ("factor':" in str(changes).replace("rotary_factor", ""))


def test_the_card_has_settings_that_parse_and_sends_spy_through_serve(final):
    card = (final / "README.md").read_text()
    blocks = dict(re.findall(r"```(yaml|toml)\n(.*?)```", card, re.DOTALL))
    url = "http://127.0.0.1:8012/v1"
    assert yaml.safe_load(blocks["yaml"])["models"][0]["apiBase"] == url
    assert tomllib.loads(blocks["toml"])["model"]["completion"]["http"]["api_endpoint"] == url
    assert "codetune serve --model . --backend" in card
    assert "SPy" in (final / "Modelfile").read_text()


def test_a_released_run_gets_the_new_files_by_resuming(codetune, final, shards):
    shutil.copytree(final.parent, "run", ignore=shutil.ignore_patterns("Modelfile"))
    flags = (
        "--max-steps",
        1,
        "--learning-rate",
        1e-2,
        "--batch-size",
        4,
        "--global-batch",
        4,
        "--precision",
        "fp32",
    )
    for name in ("LICENSE", "q4.gguf"):
        Path("run/final", name).write_text("mine")
    codetune("train", "--shards", shards, "--out", "run", "--resume", *flags).ok()
    assert Path("run/final/q4.gguf").read_text() == "mine"
    for name in ("Modelfile", "config.json", "model.safetensors"):
        assert (final / name).read_bytes() == Path("run/final", name).read_bytes()
    longer = codetune("train", "--shards", shards, "--out", "run", "--resume", *flags, "--max-steps", 3).ok()
    assert "q4.gguf was made from the earlier model" in longer.err
    assert Path("run/final/q4.gguf.old1").read_text() == "mine"
    assert [Path("run/final", name).exists() for name in ("LICENSE", "q4.gguf")] == [True, False]


def test_qwens_tokens_after_a_middle_are_stops(make_shards, learn, tmp_path):
    tokenizer = tiny.byte_level()
    tokenizer.add_tokens(["<|fim_pad|>", "<|file_sep|>"])
    base = tiny.save_model(tmp_path / "base", tiny.save_tokenizer(tmp_path / "tokenizer", tokenizer))
    final = learn(make_shards([tiny.program(1)], model=str(base), validation_size=None), steps=1)
    stops = json.loads((final / "generation_config.json").read_text())["eos_token_id"]
    assert [tokenizer.id_to_token(stop) for stop in stops] == [tiny.EOS, "<|fim_pad|>", "<|file_sep|>"]
    assert 'PARAMETER stop "<|fim_pad|>"' in (final / "Modelfile").read_text()


def test_the_modelfile_has_the_models_own_gap_turns_and_stops(final):
    tokens = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
    template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}.{% endfor %}"
    template += "{{ '<assistant>' * add_generation_prompt }}"
    tokenizer = replace(load_tokenizer(final).with_tokens(tokens, special=True), chat_template=template)
    assert modelfile(final, tokenizer, ModelTraits(chat=True), False).splitlines()[:3] == [
        "FROM .",
        'TEMPLATE """{{ if .Suffix }}<|fim_prefix|>{{ .Prompt }}<|fim_suffix|>{{ .Suffix }}<|fim_middle|>{{ else }}'
        "{{ if .System }}<system>{{ .System }}.<user>{{ else }}<user>{{ end }}"
        '{{ range .Messages }}{{ if eq .Role "user" }}{{ .Content }}{{ else if eq .Role "assistant" }}'
        '.<assistant>{{ .Content }}.<user>{{ end }}{{ end }}.<assistant>{{ end }}"""',
        f'PARAMETER stop "{tiny.EOS}"',
    ]
    numbered = replace(tokenizer, chat_template=template.replace("m.role", "loop.index"))
    assert "could not be rewritten" in modelfile(final, numbered, ModelTraits(chat=True), False)


def test_ollama_gets_the_folder_itself_only_if_it_knows_how_to_cut_the_text(final):
    own = load_tokenizer(final)
    steps = {"type": "Sequence", "pretokenizers": [{"type": "Split", "pattern": {"Regex": LLAMA_3_SPLIT}}]}
    assert "FROM ./model.gguf" in (final / "Modelfile").read_text()
    assert not needs_gguf(final, replace(own, definition=own.definition | {"pre_tokenizer": steps}))


def test_a_run_that_made_the_model_worse_says_so(attempt_training):
    for rate, is_worse in ((1e-3, False), (3, True)):
        told = attempt_training("--max-steps", 3, "--learning-rate", rate, "--overwrite").ok().out
        for text in (told, Path("run/final/README.md").read_text()):
            assert ("Tuning did not help" in text) == is_worse


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("--precision", "bf16"), ("--quantize", "4bit")])
def test_an_export_that_lost_its_tuning_is_not_made_final(attempt_training, monkeypatch, flags):
    monkeypatch.setattr("peft.tuners.lora.Linear.merge", lambda *arguments, **more: None)
    monkeypatch.setattr(
        "peft.tuners.trainable_tokens.TrainableTokensLayer.merge", lambda *arguments, **more: None
    )
    outcome = attempt_training("--max-steps", 10, "--lora-rank", 4, "--learning-rate", 1e-2, *flags)
    outcome.refused("differ from the trained model's", "checkpoint-10")
    assert not Path("run/final").exists()


def test_overwrite_keeps_the_earlier_model_until_the_new_one_is_whole(attempt_training):
    attempt_training("--max-steps", 1, "--lora-rank", 2).ok()
    tiny.write_tree({"LICENSE": "mine", "model.gguf": "mine"}, "run/final")
    weights = Path("run/final/model.safetensors").read_bytes()
    attempt_training("--max-steps", 9, "--learning-rate", 1e30, "--overwrite").refused("not finite")
    assert Path("run/final-earlier/model.safetensors").read_bytes() == weights
    assert not Path("run/final").exists()
    attempt_training("--max-steps", 1, "--overwrite").ok()
    assert [path.name for path in Path("run").glob("final*")] == ["final"]
    assert [Path("run/final", name).read_text() for name in ("LICENSE", "model.gguf.old1")] == ["mine"] * 2
    assert not Path("run/final/adapter").exists()
