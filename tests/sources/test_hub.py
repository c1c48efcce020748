"""The real client against a stand-in Hub that has The Stack's layout and columns."""

import gzip
import io
import json
import random
import socket
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests import tiny
from tests.conftest import run_process
from tests.hub import TOKEN, Repo, running_hub

pytestmark = pytest.mark.slow

STACK = "bigcode/the-stack-dedup"


def stack_file(texts, language, extension, **writing):
    rows = [
        {
            "hexsha": f"{number:040x}",
            "ext": extension,
            "lang": language,
            "max_stars_repo_path": f"src/file{number}.{extension}",
            "max_stars_repo_name": f"owner/repo{number % 3}",
            "max_stars_repo_licenses": ["MIT"],
            "max_stars_count": None if number % 2 else number,
            "content": text,
        }
        for number, text in enumerate(texts)
    ]
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), file, **{"row_group_size": 10} | writing)
    return file.getvalue()


@pytest.fixture
def hub(tmp_path, model):
    files = {
        "README.md": b"---\nlicense: other\n---\n",
        "data/python/data-00000-of-00002.parquet": stack_file(map(tiny.program, range(15)), "Python", "py"),
        "data/python/data-00001-of-00002.parquet": stack_file(
            map(tiny.program, range(15, 30)), "Python", "py"
        ),
        "data/java/data-00000-of-00001.parquet": stack_file(["class A { int size; }\n"], "Java", "java"),
        "data/cpp/data-00000-of-00001.parquet": stack_file(["int main() { return 0; }\n"], "C++", "cc"),
        **{f"data/a{number}/data-00000-of-00001.parquet": b"" for number in range(60)},  # A second page.
    }
    with running_hub(tmp_path / "home") as hub:
        hub.repos[f"datasets/{STACK}"] = Repo(files, gated=True, license="other")
        weights = {file.name: file.read_bytes() for file in model.iterdir()}
        config = json.loads(weights["config.json"]) | {"max_position_embeddings": 8192}
        hub.repos["models/HuggingFaceTB/SmolLM2-135M"] = Repo(
            weights | {"config.json": json.dumps(config).encode()}
        )
        yield hub


def preprocess(hub, *flags, dataset=STACK, **env):
    return run_process("preprocess", "--dataset", dataset, "--out", "shards/", *flags, env=hub.env | env)


def test_the_two_commands_of_the_readme(hub):
    outcome = preprocess(hub, PYTHONPROFILEIMPORTTIME="1").ok()
    assert "Taking data/python" in outcome.err
    assert not [line for line in outcome.err.splitlines() if line.split("|")[-1].strip() == "torch"]
    assert "codetune train --shards shards" in outcome.out
    assert not [path for path in hub.served if path.startswith("data/") and "/python/" not in path]

    folder = tiny.Folder("shards")
    assert folder.manifest["documents"]["kept"] == 30
    assert folder.manifest["sources"][0]["revision"] == hub.repos[f"datasets/{STACK}"].commit
    assert folder.manifest["model"]["revision"] == hub.repos["models/HuggingFaceTB/SmolLM2-135M"].commit
    first = folder.kept[0]
    assert (first["repo"], first["path"], first["licenses"]) == ("owner/repo0", "src/file0.py", ["MIT"])
    assert not any(TOKEN.encode() in content for content in folder.files().values())
    assert f"huggingface.co/datasets/{STACK}" in Path("shards/README.md").read_text()

    run_process("train", "--shards", "shards/", env=hub.env).ok()
    assert Path("checkpoints/final/model.safetensors").exists()


class PaddedParquet:
    """A small parquet file that takes up `size` bytes, with zeros before its footer that are never held."""

    def __init__(self, data, size):
        footer = int.from_bytes(data[-8:-4], "little") + 8
        self.start, self.end, self.size = data[:-footer], data[-footer:], size

    def __len__(self):
        return self.size

    def __getitem__(self, span):
        first, last, _ = span.indices(self.size)
        footer_start = self.size - len(self.end)
        end = self.end[max(first - footer_start, 0) : max(last - footer_start, 0)]
        return self.start[first:last].ljust(last - first - len(end), b"\0") + end


def list_the_true_size(hub):
    """The Stack's Python is 144 files, of about 28 GB in all."""
    files = hub.repos[f"datasets/{STACK}"].files
    for name in [name for name in files if "/python/" in name]:
        del files[name]
    for number in range(144):
        texts = [tiny.program(2 * number + offset, 12) for offset in range(2)]
        data = stack_file(texts, "Python", "py")
        # The first is not padded, since the text in each byte is judged from it.
        files[f"data/python/data-{number:05}-of-00144.parquet"] = (
            PaddedParquet(data, 195_000_000) if number else data
        )


@pytest.mark.thorough
def test_the_stack_at_its_true_size_gets_spy_and_trains_under_deepspeed(hub):
    list_the_true_size(hub)
    # The budget only spares the test a disk that could hold all of it.
    preprocess(hub, "--max-tokens", "500M").ok()
    folder = tiny.Folder("shards")
    assert folder.changed == {"spy": 288}
    assert "spy" in folder.manifest["choices"]
    run_process("train", "--shards", "shards/", "--zero", 2, "--max-steps", 2, env=hub.env).ok()
    assert list(Path("checkpoints").glob("checkpoint-2/global_step2/*optim_states.pt"))


def test_a_gated_dataset_names_its_terms_and_the_login(hub):
    preprocess(hub, HF_TOKEN="").refused(f"https://huggingface.co/datasets/{STACK}", "hf auth login")
    assert not hub.served


@pytest.mark.parametrize(
    ("flags", "language"), [(("--language", "C++"), "cpp"), (("--data-dir", "data/java"), "java")]
)
def test_another_language_is_chosen(hub, flags, language):
    preprocess(hub, *flags).ok()
    assert [row["language"] for row in tiny.Folder("shards").kept] == [language]


def test_wrong_names_are_explained(hub):
    preprocess(hub, dataset="bigcode/nothing").refused("bigcode/nothing", "neither")
    preprocess(hub, "--revision", "v9").refused("v9", "--revision")
    preprocess(hub, "--language", "go").refused("java", "--language")
    preprocess(hub, "--split", "test").refused("--split", "train")
    preprocess(hub, "--model", "nobody/nothing").refused("nobody/nothing", "neither")


def test_a_subset_and_split_are_those_that_the_card_defines(hub):
    card = "---\nconfigs:\n" + "".join(
        f"- config_name: {name}\n  data_files:\n  - split: test\n    path: {name}.jsonl\n" for name in "ab"
    )
    files = {f"{name}.jsonl": json.dumps({"code": f"{name} = 1\n"}).encode() for name in "ab"}
    hub.repos["datasets/some/sets"] = Repo(files | {"README.md": f"{card}---\n".encode()})
    preprocess(hub, dataset="some/sets").refused("--subset", "'a', 'b'")
    preprocess(hub, "--subset", "b", "--split", "test", "--no-spy", dataset="some/sets").ok()
    assert tiny.Folder("shards").texts() == ["b = 1\n"]


def test_a_budget_fetches_little_more_than_it_needs_and_a_cut_reply_is_fetched_again(hub, tokenizer):
    texts = [f"x = {number}\n" + "value = name + total\n" * 2000 for number in range(3000)]
    big = stack_file(texts, "Python", "py", row_group_size=100, compression="none", use_dictionary=False)
    hub.repos["datasets/team/big"] = Repo({"data/train-00000.parquet": big})
    flags = ("--dataset", "team/big", "--model", tokenizer, "--no-spy", "--max-tokens", "12M", "--workers", 2)
    run_process("preprocess", *flags, "--out", "whole", env=hub.env).ok()
    needed = json.loads(Path("whole/manifest.json").read_text())["documents"]["read"] / len(texts) * len(big)
    assert hub.served["data/train-00000.parquet"] < needed + 3 * len(big) / 30 < len(big) / 2
    hub.cut_short = 2
    run_process("preprocess", *flags, "--out", "cut", env=hub.env).ok()
    assert hub.cut_short == 0
    assert Path("cut/manifest.json").read_text() == Path("whole/manifest.json").read_text()


def line(text):
    return json.dumps({"code": text}).encode()


def test_a_language_keeps_the_splits_that_the_card_gives_it(hub):
    card = "---\nconfigs:\n" + "".join(
        f"- config_name: {name}\n  data_files:\n  - split: train\n    path: {name}/part-*\n"
        f"  - split: test\n    path: {name}/heldout*\n"
        for name in ("python", "java")
    )
    files = {
        f"{name}/{part}.jsonl": line(part) for name in ("python", "java") for part in ("part-0", "heldout")
    }
    hub.repos["datasets/some/set"] = Repo(files | {"README.md": f"{card}---\n".encode()})
    preprocess(hub, "--no-spy", "--validation-dataset", "some/set", dataset="some/set").ok()
    folder = tiny.Folder("shards")
    assert (folder.texts(), [row["split"] for row in folder.kept]) == (
        ["heldout", "part-0"],
        ["validation", "train"],
    )
    preprocess(hub, "--subset", "java", "--data-dir", "python").refused("exclude each other", code=2)


def test_files_that_datasets_leaves_out_are_named(hub):
    hub.repos["datasets/some/set"] = Repo({"a.jsonl": line("a"), "b.jsonl": line("b"), "c.csv": b"code\nc\n"})
    assert "c.csv" in preprocess(hub, dataset="some/set").ok().err


def test_an_hf_url_is_read_at_one_commit_and_in_few_requests(hub):
    chance = random.Random(0)
    lines = b"\n".join(line(chance.randbytes(40).hex()) for _ in range(25_000))
    repo = hub.repos["datasets/some/set"] = Repo(
        {"train.jsonl.gz": gzip.compress(lines), "test.jsonl": line("t")}
    )
    preprocess(hub, "--no-spy", "--limit", 24_000, "--workers", 1, dataset="hf://datasets/some/set").ok()
    assert json.loads(Path("shards/manifest.json").read_text())["sources"][0]["revision"] == repo.commit
    assert "test.jsonl" not in hub.served
    assert hub.requests < hub.served["train.jsonl.gz"] / 200_000


def test_a_silent_hub_is_given_up_on():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        script = "from codetune import cli\nimport codetune.network as n\n"
        script += "n._SECONDS_OF_SILENCE = 0.5\ncli.main()"
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}", "HF_HUB_OFFLINE": "0"}
        arguments = ("-c", script, "preprocess", "--dataset", "some/set", "--out", "shards")
        run_process(*arguments, command=[sys.executable], env=env).refused("timed out", "network")


def test_languages_are_read_from_their_own_folders_and_take_turns(hub):
    files = hub.repos[f"datasets/{STACK}"].files
    for folder, label in {
        "javascript": "JavaScript",
        "jsx": "JSX",
        "f-sharp": "F#",
        "solidity": None,
    }.items():
        files[f"data/{folder}/data-0.parquet"] = stack_file([f"let {folder} = 1\n"], label, "odd")
    preprocess(hub, "--language", "python,javascript,f-sharp,solidity", "--limit", 18).ok()
    kept = [row["language"] for row in tiny.Folder("shards").kept]
    assert kept == ["python"] * 15 + ["javascript", "f-sharp", "solidity"]
    assert not [path for path in hub.served if "/jsx/" in path]


def test_a_dataset_with_a_loading_script_is_read_from_its_files(hub):
    files = {"set.py": b"open('ran', 'w')", "paths.json": b'{"python": []}'}
    by_language = {f"data/{name}/data.jsonl": line(f"{name} = 1") for name in ("python", "go")}
    hub.repos["datasets/some/set"] = Repo(files | by_language)
    preprocess(hub, "--no-spy", dataset="some/set").ok()
    assert tiny.Folder("shards").texts() == ["python = 1"]
    hub.repos["datasets/some/set"] = Repo(files | {f"data/{n}-0.jsonl": line(n) for n in ("train", "test")})
    preprocess(hub, "--no-spy", "--overwrite", dataset="some/set").ok()
    assert tiny.Folder("shards").texts() == ["train"]
    assert not Path("ran").exists()


def test_a_row_group_takes_one_request_and_a_limit_is_waited_out(hub, tokenizer):
    chance = random.Random(0)
    rows = [
        {
            "repo": "a/b",
            "first": chance.randbytes(500),
            "content": f"x = {n}\n" + "y = 1\n" * 7000,
            "second": chance.randbytes(500),
            "path": "a.py",
        }
        for n in range(660)
    ]
    pq.write_table(pa.Table.from_pylist(rows), "a.parquet", row_group_size=110, compression="none")
    hub.repos["datasets/some/set"] = Repo({"train.parquet": Path("a.parquet").read_bytes()})
    hub.failures["auth-check"] = [429]
    notes = preprocess(hub, "--no-spy", "--model", tokenizer, "--workers", 1, dataset="some/set").ok().err
    assert "Waiting 1 s" in notes
    for_six, hub.requests = hub.requests, 0
    pq.write_table(pa.Table.from_pylist(rows[:220]), "b.parquet", row_group_size=110, compression="none")
    hub.repos["datasets/some/less"] = Repo({"train.parquet": Path("b.parquet").read_bytes()})
    preprocess(hub, "--no-spy", "--model", tokenizer, "--workers", 1, "--overwrite", dataset="some/less").ok()
    assert for_six - hub.requests == 4
