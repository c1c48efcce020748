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
    for model_scores in scores:
        completed_lines = model_scores.gaps
        rows += _completion_rows(model_scores) if completed_lines else [_cells(model_scores)]
    print_table(list(rows[0]), [list(row.values()) for row in rows])
    if scores[0].files:
        files = counted(scores[0].files, "file")
        say(
            f"Changes are points over the first row, with 95% intervals over {files}. Verdicts are on characters saved."
        )
    if scores[0].samples:
        say(f"The answers are in {settings.out}.")


def _completion_rows(scores: Scores) -> list[dict[str, str]]:
    """Return a model's two rows of line-completion scores: without code retrieved from other files, and with it."""

    def cell(name: str) -> str:
        """Return a score with its gain over the first row, if it has one: "31.0% +2.1 (+0.5 to +3.7)"."""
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
            "Edit similarity": cell(f"edit_similarity{ending}").partition(" ")[0],  # Without the gain.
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
