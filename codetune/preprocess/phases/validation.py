"""Chooses the automatic validation split, so that a small corpus holds out enough real code to score a model."""

import numpy as np

from codetune.arrays import Array
from codetune.preprocess.recipe import Splitting

_LARGEST_SHARE = 0.1  # Of the tokens.
_FEWEST_FILES = 5
_FEWEST_TOKENS = 100  # A shorter file, such as an __init__.py that only imports, says little of a model.


def held_out_files(
    is_kept: Array, draws: Array, tokens: Array, is_code: Array, is_sampled: Array, settings: Splitting
) -> Array:
    """Return a mask of the kept documents to hold out. `draws` are their seeded hashes between 0 and 1.

    The draws below --validation-fraction are taken if they give enough files of code within _LARGEST_SHARE of the
    tokens. Otherwise files are picked by lowest draw, long ones if any fit. Equal draws, as of copies, go together.
    """
    # The share is of the whole corpus, of which --sample has kept only a part.
    most_tokens = _LARGEST_SHARE * tokens[is_sampled].sum(dtype=np.int64) / settings.sample
    if not (is_kept & is_code).any():  # Prose or conversations are then what there is to score.
        is_code = is_kept
    is_drawn = is_kept & (draws < settings.validation_fraction)
    drawn_files = int((is_drawn & is_code).sum())
    if drawn_files >= settings.validation_files and tokens[is_drawn].sum() <= most_tokens:
        return np.asarray(is_drawn)
    wanted = max(settings.validation_files, drawn_files)
    return _picked_files(is_kept, draws, tokens, is_code, wanted, most_tokens)


def _picked_files(
    is_kept: Array, draws: Array, tokens: Array, is_code: Array, wanted: int, most_tokens: float
) -> Array:
    """Return a mask of about `wanted` files of code within `most_tokens`. A group of equal draws is taken whole."""
    kept = np.flatnonzero(is_kept)
    group_draws, group_of = np.unique(draws[kept], return_inverse=True)
    group_tokens = np.bincount(group_of, weights=tokens[kept])
    code_files = np.bincount(group_of, weights=is_code[kept])
    long_files = np.bincount(group_of, weights=is_code[kept] & (tokens[kept] >= _FEWEST_TOKENS))
    chosen = _first_that_fit(long_files, group_tokens, wanted, most_tokens)
    if not chosen:
        chosen = _first_that_fit(code_files, group_tokens, wanted, most_tokens)
    if not chosen and np.count_nonzero(code_files) >= _FEWEST_FILES:
        # Every file exceeds the share. The smallest goes all the same, or nothing could tell if tuning helped.
        chosen = [int(np.where(code_files > 0, group_tokens, np.inf).argmin())]
    return np.asarray(is_kept & np.isin(draws, group_draws[chosen]))


def _first_that_fit(files: Array, tokens: Array, wanted_files: int, most_tokens: float) -> list[int]:
    """Return the first groups that together have the wanted files, passing over any that would exceed the tokens.

    `files` and `tokens` have a count for each group, in the order of the groups' draws.
    """
    chosen = []
    for group in np.flatnonzero(files).tolist():
        if tokens[group] <= most_tokens:
            chosen.append(group)
            most_tokens -= tokens[group]
            wanted_files -= int(files[group])
        if wanted_files <= 0:
            break
    return chosen
