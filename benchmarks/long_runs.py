"""Whether SPy pays at a real budget, on a GPU: python -m benchmarks.long_runs [BUDGET [FORM ...]]

SmolLM2-135M is tuned on five forms of the Python that is installed beside torch, and scored on packages that are newer
than the model. The runs of a budget share the card. Without a budget, this prepares the shards and prints the table.
"""

import importlib.util
import json
import multiprocessing
import random
import subprocess
import sys
from pathlib import Path

import torch

from benchmarks import corpus
from codetune import spy
from codetune.preprocess.curation.exclusions import Exclusions
from codetune.preprocess.curation.steps import curate
from codetune.preprocess.recipe import Curation, Splitting
from codetune.report import read_run
from codetune.shards import inspect_folder
from codetune.sources.document import Document
from codetune.units import parse_count

WORK = corpus.WORK / "long-runs"
INSTALLED = Path(torch.__file__).parents[1]
# The text that a form starts from, and its flags.
FORMS = {
    "plain": ("original", ["--no-spy"]),
    "round-trip": ("round-trip", ["--no-spy"]),
    "spy": ("original", ["--spy"]),
    "spy-idioms": ("original", ["--spy", "--idioms", 2048]),
    "plain-idioms": ("original", ["--no-spy", "--idioms", 2048]),
}
# The learning rate, and the rows in a step.
BUDGETS = {"1M": (1e-4, 4), "8M": (2e-4, 16), "32M": (3e-4, 16)}
ROW = 2048
UNSEEN_BYTES = 1_000_000


def codetune(*arguments):
    return subprocess.Popen([sys.executable, "-m", "codetune", *map(str, arguments)], stdout=sys.stderr)


def wait_for(processes):
    statuses = [process.wait() for process in processes]
    if any(statuses):
        sys.exit("A run has failed.")


def in_both_texts(record):
    """Return a file as it is and after a round trip through SPy, or None if the filters or SPy refuse it."""
    document = Document(record["path"], text=record["content"], path=record["path"], language="python")
    for kept in curate([document], Curation(), Splitting(), Exclusions(), held_out=False):
        try:
            again = spy.decode(spy.encode(kept.text))
        except ValueError:
            return None
        return {"original": record | {"content": kept.text}, "round-trip": record | {"content": again}}
    return None


def installed_file(path):
    name = path.relative_to(INSTALLED)
    try:
        text = importlib.util.decode_source(path.read_bytes())
    except (SyntaxError, UnicodeError):
        return None
    return in_both_texts({"content": text, "repo": name.parts[0], "path": str(name)})


def write_texts(split, files):
    for text in ("original", "round-trip"):
        with (WORK / f"{split}-{text}.jsonl").open("w") as lines:
            lines.writelines(json.dumps(file[text]) + "\n" for file in files)


def write_unseen():
    records = [record for record in corpus.files("newer") if 1000 < len(record["content"]) < 20_000]
    random.Random(1).shuffle(records)
    chosen = []
    size = 0
    for file in filter(None, map(in_both_texts, records)):
        chosen.append(file)
        size += len(file["original"]["content"])
        if size >= UNSEEN_BYTES:
            break
    write_texts("unseen", chosen)


def prepare():
    """Give every form the same files in the same order."""
    WORK.mkdir(parents=True, exist_ok=True)
    write_unseen()
    paths = sorted(INSTALLED.rglob("*.py"))
    random.Random(0).shuffle(paths)
    with multiprocessing.Pool() as pool:
        write_texts("train", [file for file in pool.map(installed_file, paths, 20) if file])
    processes = []
    for form, (text, flags) in FORMS.items():
        sources = [
            "--dataset",
            WORK / f"train-{text}.jsonl",
            "--validation-dataset",
            WORK / f"unseen-{text}.jsonl",
        ]
        shared = [
            "--seq-length",
            ROW,
            "--filters",
            "none",
            "--secrets",
            "keep",
            "--workers",
            4,
            "--overwrite",
        ]
        processes.append(codetune("preprocess", *sources, "--out", WORK / form, *shared, *flags))
    wait_for(processes)


def train(budget, form):
    rate, rows = BUDGETS[budget]
    split = inspect_folder(WORK / form).splits["train"]
    steps = round(parse_count(budget) / rows / (split.tokens / split.rows))
    flags = ["--max-steps", steps, "--global-batch", rows, "--batch-size", 4, "--learning-rate", rate]
    flags += ["--eval-every", steps, "--save-every", steps, "--compile", "--overwrite"]
    return codetune("train", "--shards", WORK / form, "--out", WORK / f"{form}-{budget}", *flags)


def show():
    """Print bits per byte of the original text, whatever text a form has."""
    plain = inspect_folder(WORK / "plain").splits
    print(
        f"{plain['train'].source_bytes / 1e6:.0f} MB to train on, {plain['validation'].source_bytes:,} bytes to score."
    )
    print("| Form | Tokens saved | " + " | ".join(BUDGETS) + " |")
    for form in FORMS:
        unseen = inspect_folder(WORK / form).splits["validation"]
        assert unseen.documents == plain["validation"].documents
        cells = [form, f"{1 - unseen.tokens / plain['validation'].tokens:.1%}"]
        for budget in BUDGETS:
            run = WORK / f"{form}-{budget}"
            if not (run / "final").exists():
                cells.append("")
                continue
            to_original = unseen.source_bytes / plain["validation"].source_bytes
            (_, before), (_, after) = read_run(run).series("eval_bits_per_byte")
            cells.append(f"{before * to_original:.4f} to {after * to_original:.4f}")
        print("| " + " | ".join(cells) + " |", flush=True)


def main(budget=None, *forms):
    if not all((WORK / form / "manifest.json").exists() for form in FORMS):
        prepare()
    if budget:
        wait_for([train(budget, form) for form in forms or FORMS])
    show()


if __name__ == "__main__":
    main(*sys.argv[1:])
