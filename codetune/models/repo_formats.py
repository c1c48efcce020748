"""The tokens with which each family of models names a repository and its files."""

from typing import NamedTuple

from codetune.models.tokenizer import Tokenizer


class RepoFormat(NamedTuple):
    repo: str | None  # None where the repository is not named.
    file: str
    after_name: str  # What follows the repository's name.
    path_in_prefix: bool  # With a gap, the path follows the prefix's sentinel.


# A tokenizer that has none of these gets the first, which is also what llama.cpp's /infill sends.
FORMATS = [
    # Qwen2.5-Coder, arXiv:2409.12186
    RepoFormat("<|repo_name|>", "<|file_sep|>", after_name="\n", path_in_prefix=False),
    # StarCoder2, arXiv:2402.19173
    RepoFormat("<repo_name>", "<file_sep>", after_name="", path_in_prefix=True),
]
MELLUM = RepoFormat(None, "<filename>", after_name="", path_in_prefix=False)  # By its model card.


def repo_format(tokenizer: Tokenizer) -> RepoFormat | None:
    known = (form for form in FORMATS if form.repo in tokenizer.ids and form.file in tokenizer.ids)
    return next(known, MELLUM if tokenizer.is_mellums else None)
