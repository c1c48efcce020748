"""Adds what retrieval finds in a checkout to the code that an editor sent."""

from dataclasses import dataclass, replace

from codetune.inference.code import Code
from codetune.inference.prompts import Prompter
from codetune.retrieval.checkout import Checkout


@dataclass(frozen=True)
class Retrieval:
    checkout: Checkout
    tokens: int

    def added_to(self, code: Code, prompter: Prompter) -> Code:
        """Return the code with its snippets, and with the names of its file and repository where it had none."""
        index = self.checkout.index
        edited = index.edited_files(code.prefix, code.suffix or "", code.path)
        found = prompter.within(index.search(code.prefix, edited), self.tokens)
        return replace(
            code,
            others=[*code.others, *found],
            path=code.path or (edited[0].path if edited else None),
            repo=code.repo or self.checkout.name,
        )
