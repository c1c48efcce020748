"""Plain Python, SPy and SPy with idioms at equal training tokens: python -m benchmarks.learning [RUN ...]

A run is START-FORM, such as tuned-spy or scratch-idioms; by default all six. They take hours on a CPU, so each is
kept: the same command carries on where it stopped, and then prints the table and draws the plot.
"""

import argparse
import json
import random
import subprocess
import sys

from matplotlib.figure import Figure
from transformers import AutoConfig

from benchmarks import corpus
from codetune.report import read_run
from codetune.shards import inspect_folder
from codetune.units import parse_count

WORK = corpus.WORK / "learning"
FORMS = {"plain": ["--no-spy"], "spy": ["--spy"], "idioms": ["--spy", "--idioms", 2048]}
NAMES = {"plain": "Plain Python", "spy": "SPy", "idioms": "SPy with idioms"}
TITLES = {"tuned": "SmolLM2-135M, fine-tuned", "scratch": "A small model, from scratch"}
ROW, ROWS_A_STEP, UNSEEN_FILES = 512, 2, 24


def codetune(*arguments):
    subprocess.run([sys.executable, "-m", "codetune", *map(str, arguments)], check=True, stdout=sys.stderr)


def shards(form):
    """The corpus, with files of ten other packages as its validation split."""
    unseen, out = WORK / "unseen.jsonl", WORK / f"shards-{form}"
    if not (out / "manifest.json").exists():
        WORK.mkdir(parents=True, exist_ok=True)
        files = [file for file in corpus.files("unseen") if 1000 < len(file["content"]) < 10_000]
        unseen.write_text("".join(json.dumps(f) + "\n" for f in random.Random(1).sample(files, UNSEEN_FILES)))
        sources = ("--dataset", corpus.parquet(), "--validation-dataset", unseen)
        codetune("preprocess", *sources, "--out", out, "--seq-length", ROW, *FORMS[form])
    return out


def small_model():
    shape = {"hidden_size": 96, "intermediate_size": 384, "num_hidden_layers": 4, "head_dim": 32}
    shape |= {"num_attention_heads": 3, "num_key_value_heads": 3, "initializer_range": 0.02}
    AutoConfig.from_pretrained(corpus.SMOLLM2, **shape).save_pretrained(folder := WORK / "small-model")
    return folder


def train(start, form, tokens):
    out, steps = WORK / f"{start}-{form}-{tokens}", round(tokens / ROW / ROWS_A_STEP)
    if not (out / "final").exists():
        flags = ["--learning-rate", 1e-4, "--eval-every", -(-steps // 3)]
        if start == "scratch":
            flags = ["--learning-rate", 3e-3, "--eval-every", -(-steps // 6)]
            flags += ["--from-scratch", "--model", small_model()]
        flags += ["--max-steps", steps, "--global-batch", ROWS_A_STEP, "--save-every", 50]
        codetune("train", "--shards", shards(form), "--out", out, "--keep-checkpoints", 1, "--resume", *flags)
    run = read_run(out)
    seen = {0: 0} | dict(run.series("tokens"))
    return [(seen[step], bits) for step, bits in run.series("eval_bits_per_byte")]


def show(curves):
    tokens = {form: inspect_folder(shards(form)).splits["validation"].tokens for form in FORMS}
    print(f"{'Run':<16}{'Tokens':>10}{'Saved':>8}{'Before':>8}{'After':>8}{'Beside plain':>14}")
    for (start, form), ((_, before), *_, (trained, after)) in curves.items():
        plain = curves.get((start, "plain"))
        gap = f"{after / plain[-1][1] - 1:+.1%}" if plain else ""
        saved = 1 - tokens[form] / tokens["plain"]
        print(f"{start + '-' + form:<16}{trained:>10,}{saved:>8.1%}{before:>8.3f}{after:>8.3f}{gap:>14}")


def draw(curves):
    figure = Figure((9, 3.4), layout="constrained")
    panels = dict(zip(TITLES, figure.subplots(1, 2), strict=True))
    for (start, form), points in curves.items():
        tokens, bits = zip(*points[start == "scratch" :], strict=True)  # Random weights would dwarf the rest.
        axes = panels[start]
        axes.plot([count / 1000 for count in tokens], bits, "o-", label=NAMES[form])
        axes.set(
            title=TITLES[start], xlabel="thousands of training tokens", ylabel="bits per byte, unseen code"
        )
        axes.grid(alpha=0.2)
        axes.legend(frameon=False)
    figure.savefig(file := WORK / "when-spy-pays.png", dpi=110)
    print(f"The plot is {file}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", default=[f"{start}-{form}" for start in TITLES for form in FORMS])
    parser.add_argument("--tuned", type=parse_count, default="200k", help="tokens of each fine-tune")
    parser.add_argument("--scratch", type=parse_count, default="400k", help="tokens of each run from scratch")
    options = parser.parse_args()
    runs = [name.split("-") for name in options.runs]
    curves = {(start, form): train(start, form, getattr(options, start)) for start, form in runs}
    show(curves)
    draw(curves)


if __name__ == "__main__":
    main()
