"""How the files of a repository are laid out in one sequence."""

import numpy as np

from codetune.arrays import Array
from codetune.encode.text import TextEncoder, inner_encoder
from codetune.models.repo_formats import FORMATS, repo_format
from codetune.models.tokenizer import Tokenizer

_LONGEST_NAME = 200


class Headers:
    """Builds the tokens that name a repository and each of its files. A name gets an eighth of a row at most."""

    def __init__(self, tokenizer: Tokenizer, encoder: TextEncoder, seq_length: int) -> None:
        self.format = repo_format(tokenizer) or FORMATS[0]
        self.encoder = inner_encoder(tokenizer, encoder)
        self._most_name_tokens = seq_length // 8
        self._repo = tokenizer.ids.get(self.format.repo or "")
        self.separator = tokenizer.ids[self.format.file]

    def opening(self, repo: str | None) -> Array:
        """Return the ids that open a piece: the BOS and the repository's name."""
        name = []
        if repo and self._repo is not None:
            name = [self._repo, *self._ids(_one_line(repo) + self.format.after_name)]
        return np.array([*self.encoder.bos, *name], self.encoder.dtype)

    def of_file(self, path: str | None, has_gap: bool = False) -> tuple[Array, str]:
        """Return the ids that come before a file's text, and the text that opens the prefix of its gap."""
        ids = self._ids(f"{_one_line(path)}\n") if path else []
        if has_gap and self.format.path_in_prefix:  # Then the path is given as that text, not in the ids.
            most_characters = 2 * self._most_name_tokens
            lead = f"{_one_line(path)}\n"[-most_characters:] if path else ""
            return np.array([self.separator], self.encoder.dtype), lead
        return np.array([self.separator, *ids], self.encoder.dtype), ""

    def _ids(self, name: str) -> list[int]:
        """Return a name's ids. A long name keeps its end."""
        ids = self.encoder.reference.encode(name, add_special_tokens=False).ids[-self._most_name_tokens :]
        return [number for number in ids if number not in (self._repo, self.separator, self.encoder.eos)]


def _one_line(name: str) -> str:
    return " ".join(name[-_LONGEST_NAME:].splitlines())
