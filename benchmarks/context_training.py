"""Does a model gain from training behind retrieved windows? `python -m benchmarks.context_training [NAME]`.

Each example is some code behind the windows that are retrieved near its end, laid out as `serve` does it, with no loss
on the windows. It takes as many tokens as the run with --repo-context in `completion`, and is scored on half its gaps.
"""

import json
import random
import sys

import pyarrow.compute as pc

from benchmarks.completion import STEPS, checks_of, folder_for, gaps_of, measure, report, shards_of
from benchmarks.corpus import SMOLLM2
from codetune.completion.code import Code, end_of
from codetune.completion.prompts import Prompter
from codetune.encode.documents import StoredDocuments
from codetune.evaluate.completion import PREFIX
from codetune.inference.devices import usual_retrieval_tokens
from codetune.inference.generator import Generator
from codetune.models.files import find_model
from codetune.preprocess import PreprocessSettings, preprocess
from codetune.retrieval.index import Index
from codetune.retrieval.windows import CodeFile
from codetune.shards import inspect_folder
from codetune.train import TrainSettings, train

LINES_AFTER = 4


def examples(shards):
    stored = StoredDocuments(str(shards))
    records = list(stored.records(pc.field("split") == "train"))
    texts = {record["path"]: stored.text(record) for record in records}
    index = Index.of(CodeFile(path, text) for path, text in texts.items())
    generator = Generator(find_model(SMOLLM2), False)
    prompter = Prompter(generator)
    chance = random.Random(0)
    for path in chance.choices(list(texts), list(map(len, texts.values())), k=10 * STEPS):
        lines = texts[path].splitlines(keepends=True)
        cursor = chance.randrange(len(lines))
        prefix = "".join(lines[:cursor])
        others = prompter.within(index.search(prefix, [index.files[path]]), usual_retrieval_tokens())
        opening = prompter.code(Code("", None, others, path, records[0]["repo"])).request.ids
        code = end_of(prefix, PREFIX, PREFIX // 2) + "".join(lines[cursor : cursor + LINES_AFTER])
        yield {"prompt": generator.text_of(opening), "response": code}


def main(name="codetune"):
    measure(SMOLLM2, name)
    folder = folder_for(SMOLLM2, name)
    shards = shards_of(SMOLLM2, name)
    run = folder / "run-behind-windows"
    if not (run / "final").exists():
        source = folder / "behind-windows.jsonl"
        source.write_text("".join(json.dumps(example) + "\n" for example in examples(shards)))
        layout = {"template": "{prompt}{response}", "control_tokens": "keep", "train_on_eos": False}
        rows = folder / "shards-behind-windows"
        settings = {"seq_length": 1024, "validation_fraction": 0, "overwrite": True}
        preprocess(PreprocessSettings(dataset=str(source), out=rows, **layout, **settings))
        split = inspect_folder(rows).splits["train"]
        steps = round(STEPS * 1024 * split.rows / split.tokens)  # Its rows are less full.
        train(TrainSettings(shards=str(rows), out=run, max_steps=steps, global_batch=1, overwrite=True))
        traits = (
            run / "final/codetune.json"
        )  # The examples were stored as conversations only to mask the windows.
        traits.write_text(json.dumps(json.loads(traits.read_text()) | {"chat": False}))
    gaps = gaps_of(shards)
    tokens = usual_retrieval_tokens()
    cells = {"repo-context": checks_of(str(folder / "run"), gaps, tokens, folder / "both.json")[::2]}
    cells["windows"] = checks_of(str(run), gaps[::2], tokens, folder / "behind-windows.json")
    report(f"{name}, with retrieval", gaps[::2], cells)


if __name__ == "__main__":
    main(*sys.argv[1:])
