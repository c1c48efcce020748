"""The counts against a search through every place."""

import random
from collections import Counter

import numpy as np

from codetune.retrieval.counts import Counts, TokenTable

TOKENS = 4


def by_hand(files, context, allowed):
    for length in (24, 16, 12, 8, 6, 4, 3, 2, 1):
        followers = Counter(
            ids[place]
            for ids in files
            for place in range(length, len(ids))
            if ids[place - length : place] == context[-length:] and allowed[ids[place]]
        )
        if followers and length <= len(context):
            return length, followers
    return 0, None


def test_the_followers_are_those_of_the_longest_context_in_the_files_that_count():
    chance = random.Random(0)
    lengths = set()
    for _ in range(150):
        files = [chance.choices(range(TOKENS), k=chance.randrange(2, 60)) for _ in range(6)]
        tables = [
            TokenTable({str(number): np.array(files[number], np.int32) for number in part})
            for part in (range(2), range(2, 6))
        ]
        counts = Counts([(table, table.mask_of(["3"])) for table in tables])
        source = chance.choice(files)
        context = source[: chance.randrange(1, len(source))]
        allowed = np.array([chance.random() < 0.8 for _ in range(TOKENS)])
        length, wanted = by_hand(files[:3] + files[4:], context, allowed)
        found = counts.followers(context, allowed)
        assert found.length == length
        assert not length or dict(zip(found.tokens, found.counts, strict=True)) == wanted
        lengths.add(length)
    assert lengths >= {1, 2, 3, 4, 8, 24}
