"""The tokens with which each family of models marks a gap."""

from typing import NamedTuple

from codetune.models.tokenizer import Tokenizer


class FimFormat(NamedTuple):
    prefix: str
    suffix: str
    middle: str | None  # None where the middle simply continues the prefix.
    end: str | None = None  # After the middle, in the place of EOS.
    suffix_first: bool = False  # The model knows no other order.
    opens_prefix: bool = False  # The prefix gets the space with which SentencePiece opens a text.

    @property
    def tokens(self) -> list[str]:
        return [token for token in (self.prefix, self.suffix, self.middle, self.end) if token]


# A tokenizer that has none of these gets the first.
FORMATS = [
    FimFormat("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder
    FimFormat("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    FimFormat("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma
    FimFormat("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek
    FimFormat("▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>", opens_prefix=True),  # CodeLlama
    FimFormat("▁<PRE>", "▁<SUF>", "▁<MID>"),
    FimFormat("[PREFIX]", "[SUFFIX]", None, suffix_first=True, opens_prefix=True),  # Codestral
    FimFormat("<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>", suffix_first=True),  # Seed-Coder
]
MELLUM = FORMATS[0]._replace(suffix_first=True)


def fim_format(tokenizer: Tokenizer) -> FimFormat | None:
    if tokenizer.is_mellums:
        return MELLUM
    return next((form for form in FORMATS if all(token in tokenizer.ids for token in form.tokens)), None)
