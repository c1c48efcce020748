"""Where tuning pays beside counts of the repository, on a GPU: python -m benchmarks.tuning_pays FOLDER FOLDER ...

SmolLM2-135M is tuned on the whole of each folder, by several recipes, and scored on files that were held out. The
counts say what followed the longest matching context in the other files. Their weights are fitted on the other folders.
"""

import json
import math
import subprocess
import sys
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import corpus
from codetune.draws import draw
from codetune.evaluate import intervals
from codetune.preprocess import PreprocessSettings, preprocess
from codetune.retrieval.checkout import list_code, read_code
from codetune.tune.splitting import apart_from

WORK = corpus.WORK / "tuning-pays"
RECIPES = {
    "1 epoch": ["--epochs", 1],
    "3 epochs": ["--epochs", 3],
    "1 epoch at 2e-4": ["--epochs", 1, "--learning-rate", 2e-4],
    "3 epochs at 2e-4": ["--epochs", 3, "--learning-rate", 2e-4],
}
RUNS_AT_ONCE = 7
MOST_FILES = 30  # In the test, and at most a fifth of all.
SCORED_TOKENS = 1024  # Of each file, which is also the length of a row.
CONTEXTS = (16, 12, 8, 6, 4, 3, 2, 1)
CANDIDATES = 3  # The most frequent followers, which compete with the model's own first guess.
THRESHOLD = 0.5
SHORTEST_SUGGESTION = 3  # Characters.
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOKENIZER = AutoTokenizer.from_pretrained(corpus.SMOLLM2)


@dataclass
class Scored:
    """A file's tokens after its first. Column 0 is of the true token, and the others are of the candidates."""

    texts: list[str]
    tokens: np.ndarray
    by_model: np.ndarray
    by_counts: np.ndarray
    kinds: list[tuple]  # What decides the weight of the counts.


class Repository:
    def __init__(self, folder):
        self.name = folder.name
        self.work = WORK / folder.name
        documents = read_code(list_code(folder, ()))
        drawn = sorted(documents, key=lambda document: draw(0, "validation", document.location.encode()))
        test = [document for document in drawn if document.characters >= 1000][
            : min(MOST_FILES, len(drawn) // 5)
        ]
        self.texts = [document.text for document in apart_from(test, documents)]
        self.test = [TOKENIZER.encode(document.text)[:SCORED_TOKENS] for document in test]
        encoded = TOKENIZER(self.texts).input_ids
        self.tokens = sum(map(len, encoded))
        self.followers = followers_in(encoded, self.test)

    def write_shards(self):
        self.work.mkdir(parents=True, exist_ok=True)
        source = self.work / "train.jsonl"
        source.write_text("".join(json.dumps({"content": text}) + "\n" for text in self.texts))
        settings = {"seq_length": SCORED_TOKENS, "validation_fraction": 0, "filters": "none", "workers": 1}
        preprocess(PreprocessSettings(dataset=str(source), out=self.work / "shards", **settings))

    def train(self, recipe):
        if not (self.work / recipe / "final").exists():
            flags = ["--shards", self.work / "shards", "--out", self.work / recipe, "--global-batch", 4]
            flags += [
                "--batch-size",
                4,
                "--save-every",
                10**6,
                "--no-compile",
                "--overwrite",
                *RECIPES[recipe],
            ]
            subprocess.run(
                [sys.executable, "-m", "codetune", "train", *map(str, flags)], check=True, stdout=sys.stderr
            )

    def score(self, recipe):
        name = self.work / recipe / "final" if recipe in RECIPES else corpus.SMOLLM2
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE)
        return [score_file(model, ids, self.followers) for ids in self.test]


def contexts_before(ids, place):
    return [tuple(ids[place - length : place]) for length in CONTEXTS if length <= place]


def followers_in(files, test):
    """Count what follows each context that the test has."""
    wanted = {context for ids in test for place in range(len(ids)) for context in contexts_before(ids, place)}
    followers = defaultdict(Counter)
    for ids in files:
        for place in range(1, len(ids)):
            for context in reversed(contexts_before(ids, place)):
                if context not in wanted:
                    break
                followers[context][ids[place]] += 1
    return dict(followers)


@torch.no_grad()
def score_file(model, ids, followers):
    chances = model(torch.tensor([ids[:-1]], device=DEVICE)).logits[0].softmax(-1)
    best_chances, guesses = (values.tolist() for values in chances.max(-1))
    tokens = []
    by_counts = []
    kinds = []
    for place in range(1, len(ids)):
        context = next((context for context in contexts_before(ids, place) if context in followers), ())
        counts = followers.get(context, Counter())
        guess = guesses[place - 1]
        frequent = [token for token, _ in counts.most_common(CANDIDATES)]
        row = [ids[place], guess, *frequent] + [guess] * (CANDIDATES - len(frequent))
        tokens.append(row)
        by_counts.append([counts[token] / max(counts.total(), 1) for token in row])
        sureness = int(min(best_chances[place - 1], 0.99) * 3)
        kinds.append((len(context), min(counts.total(), 3), len(counts) == 1, sureness))
    by_model = chances.gather(1, torch.tensor(tokens, device=DEVICE)).cpu().numpy()
    texts = TOKENIZER.batch_decode([[token] for token in ids[1:]])
    return Scored(texts, np.array(tokens), by_model, np.array(by_counts), kinds)


def fit_weights(files):
    """Return the weight of the counts for each kind of place, by expectation maximisation."""
    pairs = defaultdict(list)
    for file in files:
        for kind, by_model, by_counts in zip(
            file.kinds, file.by_model[:, 0], file.by_counts[:, 0], strict=True
        ):
            pairs[kind].append((by_model, by_counts))
    weights = {}
    for kind, chances in pairs.items():
        by_model, by_counts = np.array(chances).T
        weight = 0.3
        for _ in range(50):
            shares = weight * by_counts / (weight * by_counts + (1 - weight) * by_model + 1e-30)
            weight = shares.sum() / (len(shares) + 1)  # The extra place keeps a rare kind from a weight of 1.
        weights[kind] = weight
    return weights


def type_file(file, weights):
    """Return a file's bits and characters, and the characters of its lines with those that a typist saves."""
    weight = np.array([weights.get(kind, 0.0) for kind in file.kinds])[:, None]
    mixed = (1 - weight) * file.by_model + weight * file.by_counts
    places = np.arange(len(mixed))
    best = 1 + mixed[:, 1:].argmax(axis=1)
    chances = mixed[places, best]
    is_right = file.tokens[places, best] == file.tokens[:, 0]
    in_line = [not ("\n" in text and text.isspace()) for text in file.texts]
    saved = 0
    place = 0
    while place < len(mixed):
        end = place
        chance = 1.0
        is_wrong = False
        while end < len(mixed) and chance * chances[end] > THRESHOLD:
            is_wrong = not is_right[end]
            if is_wrong or not in_line[end]:
                break
            chance *= chances[end]
            end += 1
        length = len("".join(file.texts[place:end]))
        if length >= SHORTEST_SUGGESTION and not is_wrong:
            saved += length - 1
            place = end
        else:
            place += 1
    typed = sum(len(text) for text, counts in zip(file.texts, in_line, strict=True) if counts)
    bits = -np.log(mixed[:, 0]).sum() / math.log(2)
    return {"bits": bits, "characters": len("".join(file.texts)), "saved": saved, "typed": typed}


def cell(typings, baseline):
    def total(name):
        return sum(typing[name] for typing in typings)

    gains = [ours["saved"] - theirs["saved"] for ours, theirs in zip(typings, baseline, strict=True)]
    gain = intervals.ratio(gains, [typing["typed"] for typing in typings], range(len(typings)))
    points = "{:+.1f} ({:+.1f} to {:+.1f})".format(*(100 * value for value in gain))
    return f"{total('bits') / total('characters'):.3f} | {total('saved') / total('typed'):.1%} | {points}"


def main(folders):
    repositories = [Repository(Path(folder)) for folder in folders]
    for repository in repositories:
        repository.write_shards()
    with ThreadPoolExecutor(RUNS_AT_ONCE) as pool:
        runs = [
            pool.submit(repository.train, recipe)
            for recipe in reversed(RECIPES)
            for repository in repositories
        ]
    for run in runs:
        run.result()
    scores = {
        recipe: {repository: repository.score(recipe) for repository in repositories}
        for recipe in ["Base", *RECIPES]
    }
    for repository in repositories:
        print(
            f"\n{repository.name}: {repository.tokens:,} tokens to train on, {len(repository.test)} files to score"
        )
        print(
            "| Recipe | Bits a character | Saved | Points over the base with counts | The same three, with counts |"
        )
        baseline = None
        for recipe, files in scores.items():
            weights = fit_weights(
                [file for other in files if other is not repository for file in files[other]]
            )
            alone = [type_file(file, {}) for file in files[repository]]
            with_counts = [type_file(file, weights) for file in files[repository]]
            baseline = baseline or with_counts
            print(f"| {recipe} | {cell(alone, baseline)} | {cell(with_counts, baseline)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
