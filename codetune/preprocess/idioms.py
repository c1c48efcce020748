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
_FEWEST_CANDIDATES = 2048
_ROUNDS = 24  # Of merging, if each round finds its full share of the candidates.
_MOST_ROUNDS = 4 * _ROUNDS
_LONGEST = 80  # Characters of an idiom.
_NO_PAIR = 0  # Stands where two neighbouring tokens belong to different documents.
_ID_BITS = 20  # Two ids, and then an owner, are packed into one integer, so that numpy can count them.
_PLACEHOLDER = re.compile("|".join(PLACEHOLDERS))
_UNUSUAL = re.compile(r"[^\n\t -~]+")


@dataclass(frozen=True)
class _Tokens:
    ids: Array  # Of all the sample's documents, end to end.
    ends: Array  # Of each token, in the characters of the whole sample.
    lengths: list[int]  # Of each document.


def learn_idioms(
    sources: list[Source], tokenizer: Tokenizer, exclusions: Exclusions, recipe: Recipe
) -> dict[str, str]:
    """Return each idiom with the Python text that it stands for. There may be fewer than were asked for."""
    documents = _sample(sources, exclusions, recipe)
    texts = [_UNUSUAL.sub("", document.text[:_FROM_ONE_DOCUMENT]) for document in documents]
    tokenizer = tokenizer.without_stray_spaces(opening="never")
    token_texts = _token_texts(TextEncoder(tokenizer, fast=False), tokenizer.size)

    def tokenize(idioms: list[str]) -> _Tokens:
        encoder = TextEncoder(tokenizer.with_tokens(idioms, special=False), fast=True)
        encoded = encoder.encode(texts, sampled=False)
        ids = np.concatenate([np.empty(0, np.int64), *encoded], dtype=np.int64)
        characters_by_id = np.array(list(map(len, [*token_texts, *idioms])))
        return _Tokens(ids, ends=characters_by_id[ids].cumsum(), lengths=list(map(len, encoded)))

    def is_usable(text: str) -> bool:
        """Accept a short, new text with no stray `<`, which could take the start of a placeholder or control token."""
        return len(text) <= _LONGEST and text not in tokenizer.ids and "<" not in _PLACEHOLDER.sub("", text)

    stock = tokenize([])  # With the model's own tokens only.
    wanted = max(recipe.encoding.idioms * _CANDIDATES_FOR_EACH, _FEWEST_CANDIDATES)
    idioms = _candidates(stock, _owners(documents), token_texts, wanted, is_usable)
    while idioms:
        scores = _scores(tokenize(idioms), stock, len(token_texts), len(idioms))
        survivors = max(len(idioms) * 2 // 3, recipe.encoding.idioms)
        best = np.argsort(-scores, kind="stable")[:survivors]
        idioms = [idioms[index] for index in best if scores[index] > 0]
        if len(idioms) <= recipe.encoding.idioms:
            break
    if not idioms:
        raise CodetuneError(
            f"The {len(documents):,} documents of the sample share no idiom. Leave out --idioms."
        )
    return {idiom: _PLACEHOLDER.sub(lambda found: PLACEHOLDERS[found[0]], idiom) for idiom in idioms}


def _sample(sources: list[Source], exclusions: Exclusions, recipe: Recipe) -> list[Document]:
    """Return about _SAMPLE characters of training documents, in a seeded order."""
    training = {document.key: document for document in _first_training(sources, exclusions, recipe)}
    ranked = sorted(training.values(), key=lambda document: -document.validation_draw)
    sizes = np.cumsum([min(len(document.plain_text), _FROM_ONE_DOCUMENT) for document in ranked])
    return ranked[: np.searchsorted(sizes, _SAMPLE) + 1]


def _first_training(sources: list[Source], exclusions: Exclusions, recipe: Recipe) -> list[Document]:
    """Curate and split the start of each source as the real run will, and return the training documents.

    The run holds none of them out, since reading more can only make the cut-off for validation stricter.
    """
    planner = Planner(recipe)
    characters_each = _READ // sum(source.description.split == "train" for source in sources)
    read: list[Document] = []
    for source in sources:
        characters = 0
        for unit in source.units():
            documents = unit.documents()
            characters += sum(len(document.text) for document in documents)
            for document in curate(documents, recipe.curation, recipe.splitting, exclusions, unit.held_out):
                document.lengths = (len(document.text) // 3 + 1,)  # Tokens, guessed high for --max-tokens.
            planner.add(records_of(documents), unit.held_out)
            # Blanks stand for held-out documents, so that an index in `read` is an id in the plan.
            read += [Document("")] * len(documents) if unit.held_out else documents
            fewest_documents = 2 * (recipe.splitting.validation_size or 0)
            has_enough = characters >= characters_each and planner.read >= fewest_documents
            if planner.is_full or (has_enough and not unit.held_out):
                break
        if planner.is_full:
            break
    return [read[n] for n in np.flatnonzero(planner.finish().fates == TRAIN)]


def _token_texts(encoder: TextEncoder, size: int) -> list[str]:
    """Return the text of every token. Each is decoded after an "a", since a decoder may strip a leading space."""
    before = encoder.encode(["a"])[0].tolist()
    sequences = [[*before, token] for token in range(size)]
    return [text[1:] for text in encoder.reference.decode_batch(sequences, skip_special_tokens=False)]


def _owners(documents: list[Document]) -> Array:
    """Number each document by its repository, or give each its own number if there are too few repositories."""
    repos = np.unique([document.repo or "" for document in documents], return_inverse=True)[1]
    return repos if repos.max(initial=0) + 1 >= _WIDESPREAD else np.arange(len(documents))


def _candidates(
    stock: _Tokens, owners: Array, token_texts: list[str], count: int, is_usable: Callable[[str], bool]
) -> list[str]:
    """Propose about `count` idioms as BPE would, by merging neighbouring tokens again and again.

    `stock` is the sample under the model's own tokenizer, `token_texts` the text of each id, and `owners` the
    repository of each document. For speed, a round merges many of the commonest pairs, no two of which overlap.
    """
    ids = stock.ids
    texts = list(token_texts)
    document_at = np.repeat(np.arange(len(owners)), stock.lengths)  # For each token.
    for _ in range(_MOST_ROUNDS):
        in_one_document = document_at[:-1] == document_at[1:]
        pairs = np.where(in_one_document, ids[:-1] << _ID_BITS | ids[1:], _NO_PAIR)
        merged: dict[int, int] = {}  # The new id of each pair.
        lefts: set[int] = set()
        rights: set[int] = set()
        commonest = _by_use(pairs, owners[document_at[:-1]])[: count // 4]
        for pair in commonest.tolist():
            left, right = divmod(pair, 1 << _ID_BITS)
            may_overlap = left in rights or right in lefts
            if not may_overlap and is_usable(texts[left] + texts[right]):
                merged[pair] = len(texts)
                texts.append(texts[left] + texts[right])
                lefts.add(left)
                rights.add(right)
                if len(merged) >= count / _ROUNDS:
                    break
        if not merged or len(texts) - len(token_texts) >= count:
            break
        positions = np.flatnonzero(np.isin(pairs, list(merged)))
        # In a run of one token the pairs overlap, so only the first is merged. The -2 lets position 0 pass.
        positions = positions[np.diff(positions, prepend=-2) > 1]
        ids = ids.copy()
        ids[positions] = list(map(merged.__getitem__, pairs[positions].tolist()))
        ids = np.delete(ids, positions + 1)
        document_at = np.delete(document_at, positions + 1)
    return list(dict.fromkeys(texts[len(token_texts) :]))


def _by_use(pairs: Array, owners: Array) -> Array:
    """Return the distinct pairs that occur in at least _WIDESPREAD repositories, most used first.

    `owners` has the repository of each of `pairs`. A repository adds only the square root of its count to a pair's use.
    """
    keys, counts = np.unique(pairs << _ID_BITS | owners, return_counts=True)
    distinct, firsts, owner_counts = np.unique(keys >> _ID_BITS, return_index=True, return_counts=True)
    use = np.add.reduceat(np.sqrt(counts), firsts) if len(firsts) else counts
    wanted = (owner_counts >= _WIDESPREAD) & (distinct > _NO_PAIR)
    return np.asarray(distinct[wanted][np.argsort(-use[wanted], kind="stable")])


def _scores(tokens: _Tokens, stock: _Tokens, first_id: int, count: int) -> Array:
    """Score each idiom: +1 for each match that covers whole tokens of `stock`, and -1 for each that cuts one.

    The `count` idioms have the ids from `first_id` on. `tokens` is the sample with them, and `stock` without them.
    """
    is_boundary = np.zeros(max(stock.ends[-1], tokens.ends[-1]) + 1, bool)
    is_boundary[0] = is_boundary[stock.ends] = True
    positions = np.flatnonzero(tokens.ids >= first_id)
    starts = np.append(0, tokens.ends)
    fits = is_boundary[tokens.ends[positions]] & is_boundary[starts[positions]]
    return np.bincount(tokens.ids[positions] - first_id, weights=np.where(fits, 1, -1), minlength=count)
