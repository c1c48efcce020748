"""SPy's speed, savings and round trip: python -m benchmarks.spy

Given folders, such as a CPython's Lib/, it checks only that each file in them that parses comes back.
"""

import ast
import gc
import importlib.util
import subprocess
import sys
import time
import warnings
from pathlib import Path

from benchmarks import corpus
from codetune.spy import decode, encode
from codetune.spy.equivalence import same_program


def seconds(function, texts):
    gc.collect()
    gc.freeze()
    started = time.process_time()
    for text in texts:
        function(text)
    return time.process_time() - started


def parseable(folder):
    for path in sorted(Path(folder).rglob("*.py")):
        if "site-packages" not in path.parts:
            try:
                text = importlib.util.decode_source(path.read_bytes())
                ast.parse(text)
            except (SyntaxError, ValueError, LookupError):
                continue
            yield str(path), text


def round_trip(name, files):
    failed = count = 0
    for path, text in files:
        count += 1
        try:
            verdict = same_program(text, decode(encode(text)))
        except ValueError as error:
            verdict = error
        if verdict is not True:
            failed += 1
            print(f"  {path}: {verdict}")
    print(f"{name}: {count - failed:,} of {count:,} files come back.")


def main(folders):
    warnings.simplefilter("ignore")
    for folder in folders:
        round_trip(folder, parseable(folder))
    if folders:
        return
    texts = corpus.texts()
    round_trip("corpus", ((record["path"], record["content"]) for record in corpus.files()))
    parse = seconds(ast.parse, texts)
    print(f"ast.parse {parse:.1f} s")
    for function, inputs in ((encode, texts), (decode, list(map(encode, texts)))):
        taken = seconds(function, inputs)
        print(f"{function.__name__} {taken:.1f} s, {taken / parse:.2f}x ast.parse", flush=True)
    tokenizers = [word for model in corpus.MODELS.values() for word in ("--tokenizer", model)]
    subprocess.run(
        [sys.executable, "-m", "codetune", "spy", "stats", corpus.parquet(), *tokenizers], check=True
    )


if __name__ == "__main__":
    main(sys.argv[1:])
