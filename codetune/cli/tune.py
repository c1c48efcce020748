"""`codetune tune`."""

import dataclasses
from json import dumps

from codetune.cli.flags import Json, with_flags_of
from codetune.tune import TuneResult, TuneSettings, tune
from codetune.units import duration_text, size_text


@with_flags_of(TuneSettings)
def command(settings: TuneSettings, json: Json = False) -> None:
    """Tune a model on a checkout, and show whether it helps on that code."""
    from codetune.cli.terminal import CARRY_ON, on_ctrl_c, print_facts, progress_bar

    with progress_bar() as show, on_ctrl_c(lambda: CARRY_ON):
        result = tune(settings, show)
    plan = result.plan
    if json:
        print(dumps(dataclasses.asdict(result), indent=2, default=str))
    elif settings.dry_run:
        print_facts(
            [
                ("Model", plan.model),
                ("Download", "unknown" if plan.download is None else size_text(plan.download)),
                ("Files to train on", f"{len(plan.training):,}"),
                ("Lines to score", f"up to {plan.gaps:,}, in {len(plan.held_out):,} files"),
                ("Time", f"about {duration_text(plan.seconds)}"),
            ]
        )
    else:
        _print_verdict(result)


def _print_verdict(result: TuneResult) -> None:
    from codetune.cli.terminal import harmless, print_table
    from codetune.tune.page import caption_of, table_of

    header, *rows = table_of(result)
    print()
    print_table(header, rows)
    lines = [
        "",
        caption_of(result),
        *result.notes,
        f"{result.page} shows lines as they would have been typed.",
    ]
    lines += ["", str(result.verdict), f"  {result.serve_command}"]
    print(harmless("\n".join(lines)))
