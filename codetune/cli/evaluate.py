"""`codetune evaluate`."""

import dataclasses
from json import dumps

from codetune.cli.flags import Json, with_flags_of
from codetune.evaluate import EvaluateSettings, Scores, evaluate
from codetune.units import counted


@with_flags_of(EvaluateSettings)
def command(settings: EvaluateSettings, json: Json = False) -> None:
    """Compare models by bits per byte or completions of some code, or on HumanEval or MBPP."""
    from codetune.cli.terminal import print_table, progress_bar, say

    with progress_bar() as show:
        scores = evaluate(settings, show)
    if json:
        print(dumps(list(map(dataclasses.asdict, scores)), indent=2, default=str))
        return
    rows = []
    for of_model in scores:
        rows += _completion_rows(of_model) if of_model.gaps else [_cells(of_model)]
    print_table(list(rows[0]), [list(row.values()) for row in rows])
    if scores[0].files:
        files = counted(scores[0].files, "file")
        say(
            f"Changes are points over the first row, with 95% intervals over {files}. Verdicts are on characters saved."
        )
    if scores[0].samples:
        say(f"The answers are in {settings.out}.")


def _completion_rows(scores: Scores) -> list[dict[str, str]]:
    """Return a model's two rows of the table: without retrieval, and with it."""

    def cell(name: str) -> str:
        """Return a score as a percentage, then its gain in points with the interval, if it has one."""
        gain = (scores.gains or {}).get(name)
        change = " {:+.1f} ({:+.1f} to {:+.1f})".format(*(100 * share for share in gain)) if gain else ""
        share = getattr(scores, name)
        return "" if share is None else f"{share:.1%}{change}"

    sees = "both sides" if scores.sees_suffix else "left side"
    return [
        {
            "Model": scores.model,
            "Sees": sees + context,
            "Lines": f"{scores.gaps:,}",
            "Characters saved": cell(f"characters_saved{ending}"),
            "Right": cell(f"right{ending}"),
            "Exact match": cell(f"exact_match{ending}"),
            "Edit similarity": cell(f"edit_similarity{ending}").partition(" ")[0],
            "Verdict": (scores.verdicts or {}).get(f"characters_saved{ending}", "the baseline"),
        }
        # The name of a score without retrieval ends in "_alone".
        for ending, context in (("_alone", ""), ("", ", retrieval"))
    ]


def _cells(scores: Scores) -> dict[str, str]:
    """Return a model's row of the table, by column, for its bits per byte or its answers to a benchmark."""
    cells = {"Model": scores.model}
    if scores.bits_per_byte is not None:
        cells |= {
            "Bits per byte": f"{scores.bits_per_byte:.4f}",
            "Tokens per byte": f"{scores.tokens_per_byte:.4f}",
        }
    cells |= {f"pass@{k}": f"{share:.1%}" for k, share in (scores.pass_at or {}).items()}
    if scores.parses is not None:
        cells |= {"Parse": f"{scores.parses:.1%}", "Cut short": f"{scores.cut_short:.1%}"}
        cells |= {
            "Tokens per answer": f"{scores.tokens_per_answer:.0f}",
            "Asked": "in chat" if scores.chat else "as code",
        }
    return cells
