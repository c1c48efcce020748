"""Where tuning pays beside the repository's counts: python -m benchmarks.tuning_pays FOLDER [RECIPE ...]

SmolLM2-135M is tuned on the checkout's older code, and types the lines that `tune` would hold out, with the counts.
Each run is scored at its end and after a third of its steps. What is finished is not repeated.
"""

import json
import sys
from pathlib import Path

import pydantic

from benchmarks import corpus
from codetune.completion.policy import MIN_CONFIDENCE, policy_of
from codetune.evaluate.figures import Typing
from codetune.evaluate.gaps import by_file
from codetune.evaluate.typist import TypedGap, Typist, Way
from codetune.inference.generator import Generator
from codetune.models.files import find_model
from codetune.models.runs import checkpoints_in, read_state
from codetune.preprocess import PreprocessSettings, preprocess
from codetune.retrieval.checkout import list_code, read_code
from codetune.train import TrainSettings, train
from codetune.tune.scoring import GREEDY
from codetune.tune.splitting import split
from codetune.tune.verdict import points

WORK = corpus.WORK / "tuning-pays"
RECIPES = {
    "usual": {},
    "1e-4": {"learning_rate": 1e-4},
    "1e-4-three-epochs": {"learning_rate": 1e-4, "epochs": 3},
    "lora-1e-3": {"lora_rank": 16, "learning_rate": 1e-3},
}
LINES = 480
TYPED = pydantic.TypeAdapter(list[TypedGap])


def typing_of(model, gaps, file):
    if not file.exists():
        typist = Typist(Generator(find_model(str(model)), False), policy_of(), GREEDY)
        way = Way(retrieves=True, confidences=[MIN_CONFIDENCE])
        typed = [line for of_file in by_file(gaps) for line in typist.type_gaps(of_file, [way])[0]]
        file.write_bytes(TYPED.dump_json(typed))
    return Typing(gaps, TYPED.validate_json(file.read_bytes()), MIN_CONFIDENCE)


def shards_of(documents, work):
    source = work / "older.jsonl"
    if not source.exists():
        source.write_text("".join(json.dumps({"content": document.text}) + "\n" for document in documents))
        preprocess(
            PreprocessSettings(
                dataset=str(source), out=work / "shards", validation_fraction=0, filters="none"
            )
        )
    return str(work / "shards")


def checkpoints_of(recipe, shards, work):
    settings = {"shards": shards, "out": work / recipe, **RECIPES[recipe]}
    if not (work / recipe / "final").exists():
        steps = train(TrainSettings(**settings, dry_run=True, resume=True)).steps
        train(TrainSettings(**settings, save_every=steps // 3 + 1, keep_checkpoints=3, resume=True))
    first, *_, last = checkpoints_in(work / recipe).values()
    return [last, first]


def main(folder, *recipes):
    folder = Path(folder)
    work = WORK / folder.name
    work.mkdir(parents=True, exist_ok=True)
    test = split(folder, read_code(list_code(folder, ())), [], LINES, None)
    shards = shards_of(test.older, work)
    rows = []
    for recipe in recipes:
        for checkpoint in checkpoints_of(recipe, shards, work):
            typing = typing_of(checkpoint, test.gaps, work / f"{recipe}-{checkpoint.name}.json")
            rows.append((recipe, read_state(checkpoint).tokens, typing))
    base = typing_of(corpus.SMOLLM2, test.gaps, work / "base.json")
    print(f"{folder.name}: {len(test.gaps)} lines in {len(test.paths)} files")
    print("| Recipe | Tokens | Characters saved | Points gained | Right | Bits per byte |")
    for recipe, tokens, typing in [("Untuned", 0, base), *rows]:
        cells = [
            recipe,
            f"{tokens:,}",
            f"{typing.characters_saved().value:.1%}",
            points(typing.gain_over(base)),
        ]
        cells += [f"{typing.right():.0%}", f"{typing.bits_per_byte().value:.3f}"]
        print("| " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
