"""A typist that knows only the server's /infill."""

import re

from tests.serve.servers import post


def type_through_infill(client, gaps):
    """Return the share of the characters that it saves, and that of the suggestions that are right."""
    saved = 0
    marks = []
    for gap in gaps:
        rest = gap.middle
        while rest := rest.lstrip():
            prefix = gap.prefix + gap.middle.removesuffix(rest)
            asking = {"input_prefix": prefix, "input_suffix": gap.suffix, "n_predict": 64, "stop": ["\n"]}
            suggestion = post(client, "/infill", **asking)["content"].rstrip()
            if suggestion:
                marks.append(rest.startswith(suggestion))
            if suggestion and marks[-1]:
                saved += len(suggestion) - 1
                rest = rest.removeprefix(suggestion)
            else:
                rest = re.sub(r"^(\w+|[^\w\s]+)", "", rest)
    return saved / sum(len(gap.middle) for gap in gaps), sum(marks) / len(marks) if marks else None
