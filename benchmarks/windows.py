"""Random windows of the corpus, with the true SPy as the model's answer: python -m benchmarks.windows [COUNT]

A window has 1 to 8,000 characters and starts and ends anywhere. The answer is the rest of its file.
"""

import ast
import random
import statistics
import sys
import time
from collections import Counter
from contextlib import suppress

from tokenizers import Tokenizer

from benchmarks import corpus
from codetune.spy import encode
from codetune.spy.continuation import Continuation
from codetune.spy.literals import lift
from codetune.spy.window import NotPythonError, encode_window
from tests.spy.oracle import true_answer


def outcome(text, start, cursor):
    try:
        window = encode_window(text[start:cursor])
    except NotPythonError:
        return "taken for another language"
    if window.is_doubtful:
        return "no suggestion"
    answer = Continuation(window).feed(true_answer(text, cursor, window), has_ended=True)
    try:
        return (
            "the same tree"
            if ast.dump(ast.parse(text[:cursor] + answer)) == ast.dump(ast.parse(text))
            else "another tree"
        )
    except SyntaxError:
        return "another tree"


def windows(count):
    chance, texts = random.Random(0), [text for text in corpus.texts() if encode(text)]
    for text in chance.choices(texts, k=count):
        cursor = chance.randrange(len(text) + 1)
        yield text, max(cursor - chance.randint(1, 8000), 0), cursor


def speed(count=1000):
    """8,000 characters to SPy, and 200 of an answer back, four at a time. The peer only tokenizes the prompt."""
    chance, tokenizer, times = random.Random(0), Tokenizer.from_pretrained(corpus.SMOLLM2), []
    for text in chance.choices([text for text in corpus.texts() if len(text) > 8000], k=count):
        cursor = chance.randint(8000, len(text))
        prompt, first = text[cursor - 8000 : cursor], time.perf_counter()
        with suppress(NotPythonError):
            window, second = encode_window(prompt), time.perf_counter()
            spy, third = true_answer(text, cursor, window)[:200], time.perf_counter()
            continuation = Continuation(window)
            for start in range(0, len(spy), 4):
                continuation.feed(spy[start : start + 4])
            fourth = time.perf_counter()
            tokenizer.encode(prompt)
            times.append((second - first, fourth - third, time.perf_counter() - fourth))
    for name, own in zip(("The prompt", "The answer", "Tokenizing"), zip(*times, strict=True), strict=True):
        cuts = statistics.quantiles(own, n=100)
        print(f"{name}: median {cuts[49] * 1000:.1f} ms, 99th percentile {cuts[98] * 1000:.1f} ms")


def main(count="10000"):
    speed()
    outcomes = Counter()
    for text, start, cursor in windows(int(count)):
        place = "inside" if lift(text[:start]).unclosed else "outside"
        outcomes[f"starts {place} a string", outcome(text, start, cursor)] += 1
    for (place, result), number in sorted(outcomes.items()):
        print(f"{place}, {result}: {number:,}")


if __name__ == "__main__":
    main(*sys.argv[1:])
