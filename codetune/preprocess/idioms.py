"""Learns idioms: frequent runs of tokens, such as `self.` or `<is><not><none>`, each to be added as one token.

Merging pairs, as BPE does, proposes candidates. But an added token matches wherever its text occurs, also in the
middle of a word. So the candidates are tried on the sample, and the worst third goes, until enough are left.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from codetune.arrays import Array
from codetune.encode.text import TextEncoder
from codetune.errors import CodetuneError
from codetune.models.tokenizer import Tokenizer
from codetune.preprocess.curation.exclusions import Exclusions
from codetune.preprocess.curation.steps import curate
from codetune.preprocess.phases.map import records_of
from codetune.preprocess.phases.plan import TRAIN, Planner
from codetune.preprocess.recipe import Recipe
from codetune.sources.document import Document
from codetune.sources.unit import Source
from codetune.spy.grammar import PLACEHOLDERS

_READ = 64_000_000  # The characters that are read from the start of the sources.
_SAMPLE = 8_000_000  # Those of them from which idioms are learned.
_FROM_ONE_DOCUMENT = 12_000
_WIDESPREAD = 3  # An idiom occurs in this many repositories, so that it is nobody's own name or data.
_CANDIDATES_FOR_EACH = 4
_ROUNDS = 24
_LONGEST = 80
_ID_BITS = 20  # Two ids, and then an owner, are packed into one integer, so that numpy can count them.
_PLACEHOLDER = re.compile("|".join(PLACEHOLDERS))
_UNUSUAL = re.compile(r"[^\n\t -~]+")


@dataclass(frozen=True)
class _Tokens:
    ids: Array
    ends: Array  # Of each token, in the characters of the whole sample.
    lengths: list[int]  # Of each document.


def learn_idioms(
    sources: list[Source], tokenizer: Tokenizer, exclusions: Exclusions, recipe: Recipe
) -> dict[str, str]:
    """Return each idiom with the Python text that it stands for. There may be fewer than were asked for."""
    documents = _sample(sources, exclusions, recipe)
    texts = [_UNUSUAL.sub("", document.text[:_FROM_ONE_DOCUMENT]) for document in documents]
    tokenizer = tokenizer.without_stray_spaces(opening="never")
    pieces = _pieces(TextEncoder(tokenizer, fast=False), tokenizer.size)

    def tokenize(idioms: list[str]) -> _Tokens:
        encoded = TextEncoder(tokenizer.with_tokens(idioms, special=False), fast=True).encode(
            texts, sampled=False
        )
        ids = np.concatenate([np.empty(0, np.int64), *encoded], dtype=np.int64)
        return _Tokens(
            ids, np.array(list(map(len, [*pieces, *idioms])))[ids].cumsum(), list(map(len, encoded))
        )

    def is_usable(text: str) -> bool:
        """A stray `<` could take the start of a placeholder or a control token."""
        return len(text) <= _LONGEST and text not in tokenizer.ids and "<" not in _PLACEHOLDER.sub("", text)

    stock = tokenize([])
    wanted = max(recipe.encoding.idioms * _CANDIDATES_FOR_EACH, 2048)
    idioms = _candidates(stock, _owners(documents), pieces, wanted, is_usable)
    while idioms:
        scores = _scores(tokenize(idioms), stock, len(pieces), len(idioms))
        best = np.argsort(-scores, kind="stable")[: max(len(idioms) * 2 // 3, recipe.encoding.idioms)]
        idioms = [idioms[index] for index in best if scores[index] > 0]
        if len(idioms) <= recipe.encoding.idioms:
            break
    if not idioms:
        raise CodetuneError(
            f"The {len(documents):,} documents of the sample share no idiom. Leave out --idioms."
        )
    return {idiom: _PLACEHOLDER.sub(lambda found: PLACEHOLDERS[found[0]], idiom) for idiom in idioms}


def _sample(sources: list[Source], exclusions: Exclusions, recipe: Recipe) -> list[Document]:
    """Plan the start of each source as the run will, and return training documents in a seeded order.

    More documents can only lower the threshold for validation, so none of these will be held out.
    """
    planner = Planner(recipe)
    share = _READ // sum(source.description.split == "train" for source in sources)
    read: list[Document] = []
    for source in sources:
        characters = 0
        for unit in source.units():
            documents = unit.documents()
            characters += sum(len(document.text) for document in documents)
            for document in curate(documents, recipe.curation, recipe.splitting, exclusions, unit.held_out):
                document.lengths = (len(document.text) // 3 + 1,)  # On the high side, for --max-tokens.
            planner.add(records_of(documents), unit.held_out)
            read += [Document("")] * len(documents) if unit.held_out else documents
            has_enough = characters >= share and planner.read >= 2 * (recipe.splitting.validation_size or 0)
            if planner.is_full or (has_enough and not unit.held_out):
                break
        if planner.is_full:
            break
    training = {read[n].key: read[n] for n in np.flatnonzero(planner.finish().fates == TRAIN)}
    ranked = sorted(training.values(), key=lambda document: -document.validation_draw)
    sizes = np.cumsum([min(len(document.plain_text), _FROM_ONE_DOCUMENT) for document in ranked])
    return ranked[: np.searchsorted(sizes, _SAMPLE) + 1]


def _pieces(encoder: TextEncoder, size: int) -> list[str]:
    """Return the text of every token."""
    before = encoder.encode(["a"])[0].tolist()
    return [text[1:] for text in encoder.reference.decode_batch([[*before, n] for n in range(size)], False)]


def _owners(documents: list[Document]) -> Array:
    """Return a number for each document's repository, or for each document if there are too few of those."""
    repos = np.unique([document.repo or "" for document in documents], return_inverse=True)[1]
    return repos if repos.max(initial=0) + 1 >= _WIDESPREAD else np.arange(len(documents))


def _candidates(
    stock: _Tokens, owners: Array, pieces: list[str], count: int, is_usable: Callable[[str], bool]
) -> list[str]:
    """Propose about `count` idioms as BPE would, by merging neighbouring tokens again and again.

    `stock` is the sample under the model's own tokenizer, `pieces` the text of each of its tokens, and `owners` the
    repository of each document. For speed, a round merges many of the commonest pairs, none of which overlaps another.
    """
    ids = stock.ids
    texts = list(pieces)
    documents = np.repeat(np.arange(len(owners)), stock.lengths)
    for _ in range(4 * _ROUNDS):
        in_one_document = documents[:-1] == documents[1:]
        pairs = np.where(in_one_document, ids[:-1] << _ID_BITS | ids[1:], 0)
        merged: dict[int, int] = {}  # The new id of each pair.
        lefts: set[int] = set()
        rights: set[int] = set()
        for pair in _by_use(pairs, owners[documents[:-1]])[: count // 4].tolist():
            left, right = divmod(pair, 1 << _ID_BITS)
            if left not in rights and right not in lefts and is_usable(texts[left] + texts[right]):
                merged[pair] = len(texts)
                texts.append(texts[left] + texts[right])
                lefts.add(left)
                rights.add(right)
                if len(merged) >= count / _ROUNDS:
                    break
        if not merged or len(texts) - len(pieces) >= count:
            break
        positions = np.flatnonzero(np.isin(pairs, list(merged)))
        # In a run of one token, only the first pair.
        positions = positions[np.diff(positions, prepend=-2) > 1]
        ids = ids.copy()
        ids[positions] = list(map(merged.__getitem__, pairs[positions].tolist()))
        ids = np.delete(ids, positions + 1)
        documents = np.delete(documents, positions + 1)
    return list(dict.fromkeys(texts[len(pieces) :]))


def _by_use(pairs: Array, owners: Array) -> Array:
    """Return the widespread pairs, most used first. Use within one owner counts for less and less."""
    keys, counts = np.unique(pairs << _ID_BITS | owners, return_counts=True)
    distinct, firsts, spread = np.unique(keys >> _ID_BITS, return_index=True, return_counts=True)
    use = np.add.reduceat(np.sqrt(counts), firsts) if len(firsts) else counts
    wanted = (spread >= _WIDESPREAD) & (distinct > 0)
    return np.asarray(distinct[wanted][np.argsort(-use[wanted], kind="stable")])


def _scores(tokens: _Tokens, stock: _Tokens, first: int, count: int) -> Array:
    """Score each idiom by its matches that respect the stock tokens' bounds, less those that cut a token."""
    is_boundary = np.zeros(max(stock.ends[-1], tokens.ends[-1]) + 1, bool)
    is_boundary[0] = is_boundary[stock.ends] = True
    positions = np.flatnonzero(tokens.ids >= first)
    fits = is_boundary[tokens.ends[positions]] & is_boundary[np.append(0, tokens.ends)[positions]]
    return np.bincount(tokens.ids[positions] - first, np.where(fits, 1, -1), count)
