"""Random windows of the corpus, with the true SPy as the model's answer: python -m benchmarks.windows [COUNT]

A window has 1 to 8,000 characters and starts and ends anywhere. The answer is the rest of its file.
"""

import ast
import random
import sys
from collections import Counter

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


def main(count="10000"):
    outcomes = Counter()
    for text, start, cursor in windows(int(count)):
        place = "inside" if lift(text[:start]).unclosed else "outside"
        outcomes[f"starts {place} a string", outcome(text, start, cursor)] += 1
    for (place, result), number in sorted(outcomes.items()):
        print(f"{place}, {result}: {number:,}")


if __name__ == "__main__":
    main(*sys.argv[1:])
