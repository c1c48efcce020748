"""Fits the share of a repository's counts in the next token: python -m benchmarks.mixing FOLDER ...

The files that `typist` would hold out are read line by line, as if they were typed. The weights are fitted on the
bits of their true tokens, and each folder is scored with weights that were fitted on the others.
"""

import math
import sys
from pathlib import Path

import torch

from benchmarks import corpus, typist
from codetune.completion.code import Code
from codetune.completion.completer import Completer
from codetune.completion.memory import WEIGHTS, features
from codetune.completion.policy import policy_of
from codetune.inference.generator import Generator
from codetune.inference.sampling import Sampling
from codetune.models.files import find_model
from codetune.retrieval.checkout import Checkout
from codetune.retrieval.counts import LONGEST_CONTEXT

TOKENS = 700  # The last of those up to a stretch's end.
TOKENS_FOR_ONE_MEMORY = 12  # About a line, which is how often the text at the cursor is counted anew.


def rows_of(completer, folder):
    """Return for each token its features, its chance by the model, and its share of the counts."""
    stretches, repository = typist.prepared(folder)
    index = Checkout(repository, (), completer.indexing).index
    generator = completer.generator
    rows = []
    for stretch in stretches:
        ids = completer.prompter.ids(stretch.above + stretch.text)[-2048:]
        first = max(len(ids) - TOKENS, LONGEST_CONTEXT)
        with torch.no_grad():
            logits = generator.model(torch.tensor([ids]), logits_to_keep=len(ids) - first + 1).logits[0]
        allowed = torch.ones(logits.shape[1], dtype=torch.bool).numpy()
        for place in range(first, len(ids)):
            if (place - first) % TOKENS_FOR_ONE_MEMORY == 0:
                code = Code(generator.text_of(ids[:place]), stretch.below)
                counts = completer.prompt(code, index, Sampling()).request.memory.counts
            chances = logits[place - first].float().softmax(0)
            followers = counts.followers(ids[:place], allowed)
            share = followers.counts[followers.tokens == ids[place]].sum() / followers.counts.sum()
            rows.append([*features(followers, chances), float(chances[ids[place]]), share])
    return torch.tensor(rows, dtype=torch.float64)


def bits(weights, rows):
    share = torch.sigmoid(rows[:, :-2] @ weights)
    return -((1 - share) * rows[:, -2] + share * rows[:, -1]).log().mean() / math.log(2)


def fitted(rows):
    weights = torch.zeros(len(WEIGHTS), dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.LBFGS([weights], max_iter=200, line_search_fn="strong_wolfe")

    def loss():
        optimizer.zero_grad()
        value = bits(weights, rows) + 1e-4 * weights.square().sum()
        value.backward()
        return value

    optimizer.step(loss)
    return weights.detach()


def main(*folders):
    generator = Generator(find_model(corpus.SMOLLM2), False)
    completer = Completer(generator, generator, policy_of())
    rows = {folder: rows_of(completer, Path(folder)) for folder in folders}
    print("| Folder | Tokens | Bits a token | With counts, fitted on the others | With today's weights |")
    for folder, own in rows.items():
        weights = fitted(torch.cat([others for others in rows.values() if others is not own]))
        cells = [-own[:, -2].log2().mean(), bits(weights, own), bits(torch.tensor(WEIGHTS).double(), own)]
        print(f"| {Path(folder).name} | {len(own):,} | " + " | ".join(f"{cell:.3f}" for cell in cells) + " |")
    print("WEIGHTS =", tuple(round(weight, 2) for weight in fitted(torch.cat(list(rows.values()))).tolist()))


if __name__ == "__main__":
    main(*sys.argv[1:])
