import json
from pathlib import Path

import pytest

from codetune import UsageError, __version__
from codetune.preprocess import PreprocessSettings
from codetune.units import parse_count
from tests import tiny
from tests.conftest import run_process

TEXTS = [tiny.program(number) for number in range(30)]


@pytest.mark.parametrize(("command", "group"), [("preprocess", "Packing:"), ("train", "Optimiser:")])
def test_help_is_grouped_and_imports_nothing_heavy(command, group):
    outcome = run_process(command, "--help", env={"PYTHONPROFILEIMPORTTIME": "1"}).ok()
    imported = {line.split("|")[-1].strip() for line in outcome.err.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "numpy", "pyarrow", "transformers", "huggingface_hub", "pydantic", "rich"}
    assert group in outcome.out


def test_version(codetune):
    assert codetune("--version").ok().out == f"codetune {__version__}\n"


def test_wrong_usage_exits_with_two(attempt, codetune):
    assert codetune("preprocess").code == 2
    assert attempt(TEXTS, "--no-such-flag").code == 2
    attempt(TEXTS, "--sample", 2).refused("--sample", "at most 1", code=2)
    attempt(TEXTS, "--sample", "nan").refused("--sample", code=2)
    attempt(TEXTS, "--max-tokens", "lots").refused("--max-tokens", "500M", code=2)
    with pytest.raises(UsageError, match="--packing"):
        PreprocessSettings(dataset="a", out="b", packing="tight")


@pytest.mark.slow
def test_a_traceback_comes_only_with_debug():
    arguments = ("train", "--shards", "nowhere")
    run_process(*arguments).refused("nowhere", "does not exist")
    assert "Traceback" in run_process(*arguments, "--debug").err


def test_the_summary_and_json_go_to_stdout(attempt):
    summary = attempt([*TEXTS, TEXTS[0]]).ok().out
    for words in (
        "dropped: duplicate",
        "Characters per token",
        "Row fill",
        "--spy would save",
        "codetune train --shards out",
    ):
        assert words in summary
    assert json.loads(attempt("corpus.jsonl", "--json").ok().out) == tiny.Folder("out").manifest


def test_a_config_file_holds_any_option_and_flags_win(codetune, tokenizer):
    tiny.write_jsonl("a.jsonl", TEXTS)
    Path("run.toml").write_text(
        f'[preprocess]\ndataset = "a.jsonl"\nout = "out"\nmodel = "{tokenizer}"\nseq-length = 32\n'
        'max_tokens = "2k"\nspy = false\nseed = 3\n[train]\nepochs = 2\n'
    )
    codetune("preprocess", "--config", "run.toml", "--seed", 0).ok()
    settings = tiny.Folder("out").manifest["settings"]
    assert [settings[name] for name in ("seq_length", "max_tokens", "spy", "seed")] == [32, 2000, False, 0]


@pytest.mark.slow
def test_flags_also_overrule_a_switch_and_what_excludes_them(codetune, shards):
    Path("run.toml").write_text("epochs = 2\noffload = true\ndry-run = true\n")
    arguments = ("train", "--shards", shards, "--config", "run.toml", "--json", "--max-steps", 7)
    codetune(*arguments).refused("--offload", code=2)
    assert json.loads(codetune(*arguments, "--no-offload").ok().out)["steps"] == 7
    codetune(*arguments, "--epochs", 1).refused("exclude each other", code=2)


@pytest.mark.parametrize(("typed", "offered"), [("pre", "preprocess"), ("train --lora-r", "--lora-rank")])
def test_the_shell_completes_commands_and_flags(typed, offered):
    env = {"_CODETUNE_COMPLETE": "complete_bash", "COMP_WORDS": f"codetune {typed}"}
    assert run_process(env=env | {"COMP_CWORD": str(len(typed.split()))}).ok().out.split() == [offered]


@pytest.mark.parametrize(
    ("content", "words"), [("seq-lenght = 3", "seq-length"), ("seed = [1, 2]", "seed"), ("seed =", "line 1")]
)
def test_a_wrong_config_file_is_explained(attempt, content, words):
    Path("run.toml").write_text(content + "\n")
    attempt(TEXTS, "--config", "run.toml").refused("run.toml", words, code=2)


def test_text_from_a_file_cannot_steer_the_terminal(attempt):
    outcome = attempt([{"\x1b]0;title\x07[bold]": 1}])
    assert "\x1b" not in outcome.err
    outcome.refused("\\x1b]0;title\\x07[bold]")


def test_counts_are_read_as_people_write_them():
    assert [parse_count(text) for text in ("15", "1,500", "1.5k", "500M", "2b", "1e6")] == [
        15,
        1500,
        1500,
        5e8,
        2e9,
        1e6,
    ]
    assert parse_count("1,500k") == 1_500_000
    for text in ("1.5", "1,5k", "1,50k", "", "M", "inf", "nan", "1e999999"):
        with pytest.raises(ValueError, match="whole number"):
            parse_count(text)
