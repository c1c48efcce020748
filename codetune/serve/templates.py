"""Continue and Tabby may fill in a FIM template of their own choice, which need not be this model's."""

import re

from codetune.encode import repository
from codetune.inference.prompts import Code
from codetune.models import fim_formats


def taken_apart(prompt: str) -> Code:
    """A prompt that does not open with a template's token is the user's own text, whatever it holds."""
    layouts = [*repository.FORMATS, repository.MELLUM]
    layout = next((form for form in layouts if prompt.startswith((form.repo or form.file, form.file))), None)
    if layout is None or layout.file not in prompt:
        return _gap(prompt) or Code(prompt)
    name, *others, last = prompt.split(layout.file)
    if gap := _gap(last):  # The path follows the first token.
        path, _, prefix = gap.prefix.partition("\n")
        code = Code(prefix, gap.suffix)
    else:
        path, _, text = last.partition("\n")
        code = _gap(text) or Code(text)
    files = [(own, text) for own, _, text in (other.partition("\n") for other in others)]
    return Code(code.prefix, code.suffix, files, path, name.removeprefix(layout.repo or "").strip())


def _gap(text: str) -> Code | None:
    for form in [*fim_formats.FORMATS, fim_formats.MELLUM]:
        # SentencePiece's mark before a token is a space in text.
        prefix, suffix, middle = (re.sub("^▁", " ", token or "") for token in form[:3])
        first, second = (suffix, prefix) if form.suffix_first else (prefix, suffix)
        if text.startswith(first.lstrip()) and text.endswith(middle) and second in text:
            one, _, other = text.removeprefix(first.lstrip()).removesuffix(middle).partition(second)
            before, after = (other, one) if form.suffix_first else (one, other)
            return Code(before.removeprefix(" " * (prefix[0] == " ")), after)
    return None
