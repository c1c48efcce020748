"""Continue and Tabby may fill in a FIM template of their own choice, which need not be this model's."""

import re

from codetune.encode import repository
from codetune.inference.prompts import Code
from codetune.models import fim_formats


def taken_apart(prompt: str) -> Code:
    """Return the code in a filled template. A prompt that does not open with a template's token is plain code."""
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
    files = [(other_path, text) for other_path, _, text in (other.partition("\n") for other in others)]
    return Code(code.prefix, code.suffix, files, path, name.removeprefix(layout.repo or "").strip())


def _gap(text: str) -> Code | None:
    """Return the prefix and suffix in a filled FIM template of any family, or None if the text is none."""
    for form in [*fim_formats.FORMATS, fim_formats.MELLUM]:
        # SentencePiece's mark before a token is a space in text.
        prefix, suffix, middle = (re.sub("^▁", " ", token or "") for token in form[:3])
        first, second = (suffix, prefix) if form.suffix_first else (prefix, suffix)
        if text.startswith(first.lstrip()) and text.endswith(middle) and second in text:
            first_part, _, second_part = (
                text.removeprefix(first.lstrip()).removesuffix(middle).partition(second)
            )
            if form.suffix_first:
                code = Code(second_part, first_part)
            else:
                code = Code(first_part, second_part)
            return Code(code.prefix.removeprefix(" "), code.suffix) if prefix.startswith(" ") else code
    return None
