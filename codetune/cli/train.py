"""`codetune train`."""

import dataclasses
import shlex
from json import dumps
from pathlib import Path

from codetune.cli.flags import Json, with_flags_of
from codetune.errors import CodetuneError
from codetune.models.runs import DEFAULT_RUN
from codetune.train import TrainResult, TrainSettings, train
from codetune.units import duration_text, size_text


@with_flags_of(TrainSettings)
def command(settings: TrainSettings, json: Json = False) -> None:
    """Fine-tune a model on folders of shards."""
    from codetune.cli.terminal import on_ctrl_c, print_facts, progress_bar
    from codetune.train.distributed.launch import is_first_rank

    with progress_bar() as show, on_ctrl_c(lambda: _what_is_kept(settings.out)):
        result = train(settings, show)
    if not is_first_rank():
        return
    if json:
        print(dumps(dataclasses.asdict(result), indent=2, default=str))
    else:
        print_facts(_facts(result))
        if result.ways_to_fit:
            print("\nTo make it fit:", *result.ways_to_fit, sep="\n  ")
        if result.final:
            _print_next_steps(result, settings.out)
    if result.fits is False:
        raise CodetuneError("The run would not fit. Change it as advised above.")


def _print_next_steps(result: TrainResult, out: Path) -> None:
    from codetune.models.traits import ModelTraits, read_traits

    run = shlex.quote(str(out))
    traits = read_traits(Path(str(result.final))) or ModelTraits()
    print()
    if result.eval_loss is not None:
        print("Next: codetune evaluate" if out == DEFAULT_RUN else f"Next: codetune evaluate --model {run}")
    print(f"Try it: codetune generate --model {run} --prompt {shlex.quote(traits.example_prompt)}")


def _what_is_kept(out: Path) -> str:
    from codetune.models.runs import checkpoints_in, read_state

    whole = [checkpoint for checkpoint in checkpoints_in(out).values() if read_state(checkpoint)]
    if whole:
        return f"--resume carries on from {whole[-1]}."
    return "No checkpoint was saved yet."


def _facts(result: TrainResult) -> list[tuple[str, object]]:
    """Return the labelled lines for whatever the result has: a dry run's estimates, or a real run's scores."""
    facts: list[tuple[str, object]] = [
        ("Steps", f"{result.steps:,}"),
        ("Rows in a step", f"{result.global_batch:,}"),
        ("Tokens", f"{result.tokens:,}"),
    ]
    if result.memory_per_device and result.seconds and result.disk:
        facts.append(("Learning rate", f"{result.learning_rate:g}"))
        facts.append(("Time", f"about {duration_text(result.seconds)}"))
        facts.append(("Memory per device", f"about {size_text(result.memory_per_device)}"))
        facts.append(("Disk", f"about {size_text(result.disk)} at the peak"))
    if result.offload_ram:
        facts.append(("RAM for offload", f"about {size_text(result.offload_ram)}"))
    if result.fits is not None:
        facts.append(("Verdict", "It fits." if result.fits else "It does not fit."))
    if result.eval_loss is not None:
        before = f"{result.eval_loss_before:.4f} -> " if result.eval_loss_before is not None else ""
        facts.append(("Validation loss", f"{before}{result.eval_loss:.4f}"))
        facts.append(("Bits per byte", f"{result.eval_bits_per_byte:.4f}"))
    if result.helped is False:
        advice = "Prefer the base model, or try a lower --learning-rate, fewer --epochs or more data."
        facts.append(("Verdict", f"Tuning did not help. {advice}"))
    if result.best_step:
        facts.append(("Best step", f"{result.best_step:,}"))
    if result.final:
        facts.append(("Model", result.final))
    return facts
