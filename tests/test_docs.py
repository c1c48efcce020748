"""Runs what the docs show. The Hub's names in them are local folders here, with a tiny model and corpus."""

import ast
import itertools
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from codetune.shards import copy_folder
from tests import tiny
from tests.conftest import COMMAND, run_process
from tests.train.conftest import Run

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page.read_text() for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
PAIRS = [{"input": f"Give {n}.", "output": f"# Note\nx = {n}\nprint(x)\n"} for n in range(12)]
TASK = {
    "task_id": "T/0",
    "prompt": "def f():\n",
    "entry_point": "f",
    "test": "def check(f):\n    assert f()\n",
}
TASK["canonical_solution"] = "    return 'a passage that is long enough to be looked for'\n"
# Whatever a model writes lies inside a string here, so a runner that works must pass it.
SOLVED_TASK = TASK | {
    "task_id": "T/1",
    "prompt": "def f():\n    return 1\n    r'''",
    "test": "'''\n" + TASK["test"],
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


def commands(page):
    lines = (line.removeprefix("srun ") for block in blocks(page, "sh") for line in block.splitlines())
    return [line for line in lines if re.match(r"(\[ .*? \] && )?codetune ", line)]


def write_parquet(path, records):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(records), path)


@pytest.fixture
def project(tokenizer):
    tiny.save_model(Path("HuggingFaceTB/SmolLM2-135M"), tokenizer, max_position_embeddings=2048)
    shutil.copytree("HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2")
    shutil.copytree(ROOT / "examples", "examples")
    records = [{"content": tiny.program(n, 1), "repo": "owner/name" if n % 2 else "a/b"} for n in range(60)]
    write_parquet("bigcode/the-stack-dedup/data/python/a.parquet", records)
    marked = [{"content": f"<reponame>a/b\n{record['content']}"} for record in records]
    write_parquet("bigcode/starcoderdata/python/a.parquet", marked)
    for number, name in enumerate(["first", "second", "evaluation"]):
        write_parquet(f"data/{name}.parquet", PAIRS[number::3])
    for number, name in enumerate(["src/a.py", "src/b.py", "src/c.py", "held-out-project/a.py", "app.py"]):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(tiny.program(100 + number))
    Path("opt-outs.txt").write_text("owner/name\n")
    Path("humaneval").mkdir()
    files = {
        "pairs.jsonl": PAIRS,
        "more.jsonl": records,
        "mbpp.jsonl": [TASK, SOLVED_TASK],
        "humaneval/test.jsonl": [TASK, SOLVED_TASK],
    }
    for name, content in files.items():
        tiny.write_jsonl(name, content)
    with pa.output_stream("HumanEval.jsonl.gz") as file:
        file.write(Path("mbpp.jsonl").read_bytes())


@pytest.fixture
def shell(project, codetune, request):
    """Runs a line, after making any folder that it takes for granted."""
    makers = {
        "shards": "preprocess --dataset more.jsonl --out shards",
        "code": "preprocess --dataset more.jsonl --out code",
        "chat": "preprocess --dataset pairs.jsonl --out chat --tokenizer code",
        "week1": "preprocess --dataset more.jsonl --out week1",
        "run1": "train --shards week1 --out run1 --max-steps 1",
        "checkpoints": "train --shards shards --max-steps 1",
    }

    def run(line, *flags):
        condition, _, line = line.replace("/data/", "").rpartition(" && ")
        run_process("-c", condition, command=["bash"]).ok()
        if "s3://" in line:
            request.getfixturevalue("s3")
        if "s3://team/shards" in line:
            run("codetune preprocess --dataset more.jsonl --out shards")
            codetune("copy", "shards", "s3://team/shards").ok()
        if "--cluster" in line:
            line = line.replace("tcp://scheduler:8786", request.getfixturevalue("cluster").scheduler_address)
        if "|" in line:
            env = {"PATH": f"{Path(COMMAND).parent}{os.pathsep}{os.environ['PATH']}"}
            return run_process("-o", "pipefail", "-c", line, command=["bash"], env=env).ok()
        _, *words = shlex.split(line, comments=True)
        if words[0] == "preprocess":
            shutil.rmtree("shards", ignore_errors=True)
        elif words[0] == "train":
            shutil.rmtree("checkpoints", ignore_errors=True)
        elif words == ["evaluate"] and not Path("checkpoints").exists():
            run(f"codetune {makers['checkpoints']}")
        for name in (word.rstrip("/") for word in words if words[0] != "preprocess" or word == "week1/"):
            if name in makers and not Path(name).exists() and f"--out {name} " not in f"{line} ":
                run(f"codetune {makers[name]}")
        return codetune(*words, *flags).ok()

    return run


def check_output(line, out):
    """What each command printed, against the files that it read or wrote."""
    _, command, *words = shlex.split(line.replace("/data/", "").rpartition(" && ")[2], comments=True)
    value = dict(itertools.pairwise(words)).get
    if command == "preprocess":
        if "://" in value("--out"):
            copy_folder(value("--out"), "fetched")
            value = {"--out": "fetched"}.get
        rows = tiny.Folder(value("--out")).rows()
        assert f"{sum(len(row['input_ids']) for row in rows):,} tokens in {len(rows):,} row" in out
    elif command == "train" and "--dry-run" in words:
        assert re.search(r"Memory per device +about \d", out)
        assert not Path("checkpoints").exists()
    elif command == "train":
        run = Run(value("--out", "checkpoints"))
        assert re.search(rf"Steps +{run.lines[-1]['step']}\n", out)
        assert (run.final / "model.safetensors").exists()
    elif command == "generate":
        assert out.startswith(value("--prompt")) == value("--prompt").startswith("def ")
        assert value("--suffix", "\n") in out
    elif command == "evaluate" and value("--benchmark") == "completion":
        assert re.search(r"left side, retrieval +\d+ +\d+\.\d% [+-]\d", out)
    elif command == "evaluate" and value("--benchmark"):
        assert re.search(r"pass@1.*\n.* 50\.0% ", out)
    elif command == "evaluate":
        assert re.search(r"Bits per byte.*\n.* \d\.\d{4} ", out)
    elif command == "remove":
        assert {row["repo"] for row in tiny.Folder(value("--out")).ledger} == {"a/b"}
    elif "decode" in words:
        assert ast.dump(ast.parse(out)) == ast.dump(ast.parse(Path("app.py").read_text()))
    elif "--show" in words:
        assert re.search(r"Give \d+\..*⟦# Note", out, re.DOTALL)
    elif "--files" in words:
        assert all(row["path"] in out for row in tiny.Folder("shards").kept if row["split"] == "validation")
    elif command == "inspect":
        assert tiny.Folder("shards").manifest["fingerprint"] in out
    else:
        assert re.search(
            {"copy": "Copied to s3://", "verify": "Every file is whole", "spy": r"\d\.\d%"}[command], out
        )


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if commands(page) and page not in ("migrating.md", "editors.md", "tune.md")],
)
def test_the_commands_of_a_page_do_what_it_says(shell, page):
    for number in range(12):
        Path(f"src/m{number}.py").write_text(tiny.program(200 + number))
    for line in commands(page):
        if line.split()[1] not in ("tune", "serve"):
            check_output(line, shell(line).out)


def test_the_commands_that_tune_end_in_a_verdict(shell):
    for number in range(24):
        Path(f"src/m{number}.py").write_text(tiny.program(200 + number, 3))
    first = next(line for line in commands("README.md") if " tune " in line)
    dry, *others = (shell(line, "--gaps", 12).out for line in [*commands("tune.md"), first])
    assert re.search(r"Time +about \d", dry)
    assert all(out.endswith("codetune serve --model tuned\n") for out in others)


def test_the_page_for_editors_ends_in_a_completion(shell):
    shell("codetune preprocess --dataset more.jsonl --out shards")
    shell("codetune train --shards shards --max-steps 1")
    (line,), (asking,) = commands("editors.md"), re.findall(r"^curl .*", PAGES["editors.md"], re.MULTILINE)
    command = [COMMAND, *shlex.split(line)[1:], "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            address = next(
                found[0] for said in process.stderr if (found := re.search(r"127.0.0.1:\d+", said))
            )
            reply = run_process(
                *shlex.split(asking.replace("127.0.0.1:8012", address)), "--noproxy", "*", command=()
            )
        finally:
            process.terminate()
    assert 0 < json.loads(reply.ok().out)["usage"]["completion_tokens"] <= 16


def test_the_config_file_and_the_python_of_the_docs_run_and_type_check(shell):
    Path("run.toml").write_text(*blocks("preprocess.md", "toml"))
    shell("codetune preprocess --config run.toml")
    shell("codetune train --config run.toml")
    exec(blocks("format.md", "python")[0], names := {})
    assert names["rows"].to_pylist() == tiny.Folder("shards").rows()
    exec(*blocks("curation.md", "python"), {})
    shutil.rmtree("shards")
    shutil.rmtree("checkpoints")
    Path("script.py").write_text(*blocks("python.md", "python"))
    run_process("script.py", command=[sys.executable]).ok()
    assert Path("checkpoints/final").exists()
    checking = ("-m", "mypy", "--strict", "--follow-imports=silent", "--cache-dir", ROOT / ".mypy_cache")
    outcome = run_process(*checking, "script.py", command=[sys.executable], env={"MYPYPATH": str(ROOT)})
    assert outcome.code == 0, outcome.out


def example(shell, name, preprocess=(), train=()):
    """Runs the example's part of the page, with flags that fit it to two cores."""
    section = PAGES["migrating.md"].split(f"## {name}")[1].split("##")[0]
    for line in filter(section.__contains__, commands("migrating.md")):
        shell(line, *{"preprocess": preprocess, "train": train}.get(line.split()[1], ()))
    return tiny.Folder("shards"), Run("checkpoints")


def test_the_santacoder_example(shell):
    flags = ("--max-steps", 2, "--warmup", 0, "--precision", "fp32", "--report-to", "none")
    folder, run = example(shell, "SantaCoder", ("--validation-size", 4), flags)
    assert {len(row["input_ids"]) for row in folder.rows()[:-1]} == {1024}
    assert folder.texts()[0] == tiny.program(0, 1)
    assert list(run.path.glob("checkpoint-2/global_step2/zero_pp_rank_0*"))
    assert run.series("eval_loss")[-1] < run.series("eval_loss")[0]


def test_the_simpy_example(shell):
    folder, run = example(shell, "SimPy", train=["--no-compile"])
    assert 0 < folder.manifest["splits"]["train"]["documents"] < 15
    assert all("<def_stmt>" in text and "<reponame>" not in text for text in folder.texts())
    assert len(run.series("eval_loss")) == 4
    assert "best_step" in (run.final / "README.md").read_text()


def test_the_minicpm_example(shell):
    folder, run = example(shell, "MiniCPM")
    assert folder.texts()[0] == "<用户>Give 2.<AI>x = 2\n"
    assert [folder.manifest["splits"][name]["documents"] for name in ("train", "validation")] == [8, 4]
    assert "<用户>" in (run.final / "chat_template.jinja").read_text()


def test_the_table_of_cards_is_the_estimators():
    from benchmarks.memory import table

    assert table() in PAGES["training.md"]


def test_every_link_leads_to_a_page_and_a_heading():
    links = [(page, link) for page, text in PAGES.items() for link in re.findall(r"\]\(([^):]+)\)", text)]
    assert len(links) > 30
    for page, link in links:
        name, _, anchor = link.partition("#")
        file = (ROOT if page == "README.md" else ROOT / "docs") / (name or page)
        assert file.exists(), (page, link)
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings], (page, link)
