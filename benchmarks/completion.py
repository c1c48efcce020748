"""Tuning and retrieval on four repositories: `python -m benchmarks.completion [MODEL [NAME ...]]`. Needs npm.

All four were first published after SmolLM2's code was gathered in 2023. They, the seed of 0 and the metric, exact match
in 300 gaps of the held-out files, were fixed before any was scored. A finished step is not repeated.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow.compute as pc

from benchmarks.corpus import SMOLLM2, WORK, from_npm, from_pypi
from codetune.completion.prompts import Prompter
from codetune.encode.documents import StoredDocuments
from codetune.evaluate import intervals
from codetune.evaluate.completion import Completer, without_layout
from codetune.evaluate.gaps import read_gaps
from codetune.inference.devices import usual_retrieval_tokens
from codetune.inference.generator import Generator
from codetune.inference.sampling import Sampling
from codetune.models.files import find_model
from codetune.preprocess import PreprocessSettings, preprocess
from codetune.progress import ignore_progress
from codetune.train import TrainSettings, train

STEPS = 40  # Of one row of 1,024 tokens.


def own_code() -> Path:
    folder = WORK / "codetune-30212c6"
    if not folder.exists():
        folder.mkdir(parents=True)
        archive = subprocess.check_output(["git", "archive", "30212c6", "codetune"])
        subprocess.run(["tar", "-xC", folder], input=archive, check=True)
    return folder / "codetune"


REPOSITORIES = {
    "codetune": own_code,
    "tanstack-db": lambda: from_npm("@tanstack/db@0.1.0") / "src",
    "mcp": lambda: from_pypi("mcp==1.9.0") / "mcp",
    "pydantic-ai": lambda: from_pypi("pydantic-ai-slim==0.2.0") / "pydantic_ai",
}


def folder_for(model: str, name: str) -> Path:
    return WORK / "completion" / Path(model).name / name


def shards_of(model: str, name: str) -> Path:
    """Preprocess a copy of the code, since in this checkout it would be named after codetune."""
    shards = folder_for(model, name) / "shards"
    if not (shards / "manifest.json").exists():
        source = shutil.copytree(REPOSITORIES[name](), shards.parent / name, dirs_exist_ok=True)
        subprocess.run(["git", "init", "--quiet", source], check=True)
        preprocess(PreprocessSettings(dataset=str(source), out=shards, model=model))
    return shards


def checks_of(model: str, gaps: list, retrieval_tokens: int, file: Path) -> list:
    """Return for each gap whether it is filled exactly, and its bits."""
    if not file.exists():
        completer = Completer(Generator(find_model(model), False), Sampling(max_new_tokens=64), None)
        file.write_text(json.dumps([completer.check(gap, retrieval_tokens) for gap in gaps]))
    return json.loads(file.read_text())


def gaps_of(shards: Path) -> list:
    gaps = read_gaps(str(shards), 300, 0, ignore_progress)
    return sorted(gaps, key=lambda gap: (gap.path, len(gap.prefix)))  # Neighbours share the model's cache.


def report(name: str, gaps: list, cells: dict[str, list]) -> None:
    """Print each cell with its interval, and its difference from the first."""
    files = [gap.file for gap in gaps]
    sizes = [len(gap.middle.encode()) for gap in gaps]
    first = [is_exact for is_exact, _ in next(iter(cells.values()))]
    print(f"{name}: {len(gaps)} gaps in {len(set(files))} files")
    for cell, checks in cells.items():
        marks, bits = zip(*checks, strict=True)
        share = "{:.1%} ({:.1%} to {:.1%})".format(*intervals.share(marks, files))
        gain = "{:+.1%} ({:+.1%} to {:+.1%})".format(*intervals.difference(marks, first, files))
        print(f"  {cell:12} {share}  {gain}  {sum(bits) / sum(sizes):.3f} bits per byte", flush=True)


def report_repetition(model: str, name: str, gaps: list, retrieval_tokens: int) -> None:
    """Print how often a gap's text is in what the model is shown, and how often in any other file at all."""
    prompter = Prompter(Generator(find_model(model), False))
    source = folder_for(model, name) / name
    kept = StoredDocuments(str(shards_of(model, name))).records(pc.field("split").is_valid())
    texts = {record["path"]: without_layout((source / record["path"]).read_text()) for record in kept}
    retrieved = 0
    anywhere = 0
    for gap in gaps:
        wanted = without_layout(gap.middle)
        shown = prompter.within(gap.context, retrieval_tokens)
        retrieved += any(wanted in without_layout(text) for _, text in shown)
        anywhere += any(wanted in text for path, text in texts.items() if path != gap.path)
    print(f"  retrieved: {retrieved / len(gaps):.0%}; in another file: {anywhere / len(gaps):.0%}")


def measure(model: str, name: str) -> None:
    folder = folder_for(model, name)
    shards = shards_of(model, name)
    run = folder / "run"
    if not (run / "final").exists():
        train(TrainSettings(shards=str(shards), out=run, max_steps=STEPS, global_batch=1, overwrite=True))
    gaps = gaps_of(shards)
    tokens = usual_retrieval_tokens()
    ways = {
        "base": (model, 0),
        "retrieval": (model, tokens),
        "tuned": (str(run), 0),
        "both": (str(run), tokens),
    }
    cells = {
        cell: checks_of(asked, gaps, budget, folder / f"{cell}.json")
        for cell, (asked, budget) in ways.items()
    }
    report(name, gaps, cells)
    report_repetition(model, name, gaps, tokens)


if __name__ == "__main__":
    for repository in sys.argv[2:] or REPOSITORIES:
        measure(sys.argv[1] if len(sys.argv) > 1 else SMOLLM2, repository)
