"""The base model, lone files and --repo-context at equal tokens: `python -m benchmarks.completion [TOKENS [GAPS]]`.

The corpus is codetune's own source at a fixed commit, which the model cannot have seen. The seed is 0, and the metric
is exact match with the other files as context.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import pyarrow.parquet as pq

from codetune.evaluate.completion import Completer, marks_of, paired_difference, read_gaps
from codetune.inference.generator import Generator
from codetune.inference.sampling import Sampling
from codetune.models.files import find_model
from codetune.preprocess import PreprocessSettings, RemoveSettings, preprocess, remove
from codetune.progress import ignore_progress
from codetune.shards import inspect_folder
from codetune.train import TrainSettings, train

BASE, COMMIT = "HuggingFaceTB/SmolLM2-135M", "2e1768c"
SHARDS = {
    "language": "python",
    "fim_rate": 0.5,
    "hold_out_by": "file",
    "validation_size": 16,
    "seq_length": 512,
}


def main(folder, tokens=50_000, count=200):
    source = folder / "codetune"
    source.mkdir()
    subprocess.run(
        ["tar", "-xC", source],
        input=subprocess.check_output(["git", "archive", COMMIT, "codetune"]),
        check=True,
    )
    models = {}
    for name, joined in (("Lone files", False), ("--repo-context", True)):
        shards = folder / f"shards-{joined}"
        preprocess(PreprocessSettings(dataset=str(source), out=shards, repo_context=joined, **SHARDS))
        # Training gets a copy without the held-out files, to save the time of scoring them twice.
        held_out = [
            row["path"]
            for row in pq.read_table(shards / "documents").to_pylist()
            if row["split"] == "validation"
        ]
        remove(shards, RemoveSettings(path=tuple(held_out), out=folder / f"train-{joined}"))
        split = inspect_folder(folder / f"train-{joined}").splits["train"]
        steps = round(tokens * split.rows / split.tokens)  # Rows of lone files are less full.
        settings = {"max_steps": steps, "global_batch": 1, "learning_rate": 2e-4}
        result = train(
            TrainSettings(shards=str(folder / f"train-{joined}"), out=folder / f"run-{joined}", **settings)
        )
        print(f"{name}: {result.tokens:,} tokens", flush=True)
        models[name] = str(result.final)
    gaps, first = read_gaps(str(shards), count, 0, ignore_progress), None
    ways = [("Base", BASE, False), *((*own, suffix) for suffix in (False, True) for own in models.items())]
    for name, model, with_suffix in ways:
        completer = Completer(Generator(find_model(model), False), Sampling(max_new_tokens=48), with_suffix)
        marks = marks_of(list(completer.answers(gaps, 4)), [gap.middle for gap in gaps])
        first = first or marks
        figures = {
            key: [statistics.fmean(own), *paired_difference(own, first[key])] for key, own in marks.items()
        }
        print(name, "both sides" if with_suffix else "left side", json.dumps(figures), flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary), *map(int, sys.argv[1:]))
