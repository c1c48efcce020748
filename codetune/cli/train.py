"""`codetune train`."""

import dataclasses
import shlex
from json import dumps
from pathlib import Path

from codetune.cli.flags import Json, with_flags_of
from codetune.train import TrainResult, TrainSettings, train
from codetune.units import size_text


@with_flags_of(TrainSettings)
def command(settings: TrainSettings, json: Json = False) -> None:
    """Fine-tune a model on folders of shards."""
    from codetune.cli.terminal import on_ctrl_c, print_facts, progress_bar
    from codetune.models.traits import ModelTraits, read_traits
    from codetune.train.distributed.launch import is_first_rank

    with progress_bar() as show, on_ctrl_c(lambda: _what_is_kept(settings.out)):
        result = train(settings, show)
    if not is_first_rank():
        return
    if json:
        print(dumps(dataclasses.asdict(result), indent=2, default=str))
        return
    print_facts(_facts(result))
    if result.ways_to_fit:
        print("\nEach of these would fit:", *result.ways_to_fit, sep="\n  ")
    if result.final:
        converses = (read_traits(result.final) or ModelTraits()).chat
        prompt = "Write a function that adds two numbers." if converses else "def main():"
        print(f"\nNext: codetune generate --model {shlex.quote(str(result.final))} --prompt '{prompt}'")


def _what_is_kept(out: Path) -> str:
    from codetune.models.runs import checkpoints_in, read_state

    if whole := list(filter(read_state, checkpoints_in(out).values())):
        return f"--resume carries on from {whole[-1]}."
    return "No checkpoint was saved yet."


def _facts(result: TrainResult) -> list[tuple[str, object]]:
    facts: list[tuple[str, object]] = [
        ("Steps", f"{result.steps:,}"),
        ("Rows in a step", f"{result.global_batch:,}"),
        ("Tokens", f"{result.tokens:,}"),
    ]
    if result.memory_per_device:
        facts.append(("Memory per device", f"about {size_text(result.memory_per_device)}"))
        facts.append(("Learning rate", f"{result.learning_rate:g}"))
    if result.fits is not None:
        facts.append(("Verdict", "It fits." if result.fits else "It does not fit."))
    if result.eval_loss is not None:
        before = f"{result.eval_loss_before:.4f} -> " if result.eval_loss_before is not None else ""
        facts.append(("Validation loss", f"{before}{result.eval_loss:.4f}"))
        facts.append(("Bits per byte", f"{result.eval_bits_per_byte:.4f}"))
    if result.best_step:
        facts.append(("Best step", f"{result.best_step:,}"))
    if result.final:
        facts.append(("Model", result.final))
    return facts
