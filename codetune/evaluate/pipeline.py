"""The whole of `codetune evaluate`, top to bottom."""

import json
import logging
import re
import statistics
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from codetune.cores import usable_cores
from codetune.errors import CodetuneError
from codetune.evaluate import bits_per_byte
from codetune.evaluate.completion_scores import complete, figures_of, records_of
from codetune.evaluate.execution import passes
from codetune.evaluate.gaps import read_gaps
from codetune.evaluate.resolve import resolve
from codetune.evaluate.settings import COMPLETION, EvaluateSettings, Scores
from codetune.evaluate.solve import TaskAnswer, pass_at, solve
from codetune.evaluate.tasks import read_tasks
from codetune.files import ignore_in_git, write_text
from codetune.inference.generator import Generator, load_alike
from codetune.models.files import find_model
from codetune.models.trained_on import Names, count_trained_on
from codetune.progress import OnProgress, Progress
from codetune.spy.syntax import is_python

log = logging.getLogger(__name__)

_SAMPLES_FILE = re.compile(r".*-\d+-.*\.jsonl")
_USUAL_KS = (1, 10, 100)  # Of pass@k.


def run(settings: EvaluateSettings, on_progress: OnProgress) -> list[Scores]:
    settings = resolve(settings)
    generators = [Generator(find_model(name), settings.trust_remote_code) for name in settings.model]
    if len(generators) > 1:
        load_alike(generators, settings.trust_remote_code)
    if settings.benchmark == COMPLETION:
        return _completions(generators, settings, on_progress)
    return _dataset_and_tasks(generators, settings, on_progress)


def _dataset_and_tasks(
    generators: list[Generator], settings: EvaluateSettings, on_progress: OnProgress
) -> list[Scores]:
    """Score bits per byte on --dataset, answers to the tasks of --benchmark, or both. `generators` is emptied."""
    data = None
    if settings.dataset:
        data = bits_per_byte.read_eval_data(settings.dataset, settings.limit, on_progress)
    tasks = read_tasks(settings.benchmark, settings.limit) if settings.benchmark else []
    files = [_samples_file(settings, number) for number in range(len(generators))] if tasks else []
    if data:
        data = bits_per_byte.fitted(data, generators)  # So that the last model is not refused after hours.
    if tasks:
        _choose_form(generators, settings.chat)
        if not settings.allow_code_execution:
            log.info("No answer is run, so there is no pass@k. Pass --allow-code-execution for that.")

    scores = []
    for number, name in enumerate(settings.model):
        generator = generators.pop(0)  # One model in memory at a time.
        figures: dict[str, Any] = {}
        if data:
            _warn_if_trained_on(generator, data.names)
            figures["bits_per_byte"], figures["tokens_per_byte"] = bits_per_byte.measure(
                generator, data, on_progress
            )
        if tasks:
            figures["chat"] = generator.traits.chat
            answers = solve(generator, tasks, settings, on_progress)
            figures |= _judge(answers, files[number], settings, on_progress)
        scores.append(Scores(model=name, **figures))
    return scores


def _completions(
    generators: list[Generator], settings: EvaluateSettings, on_progress: OnProgress
) -> list[Scores]:
    """Run the completion benchmark. `generators` is emptied on the way, so that one model is in memory at a time."""
    gaps = read_gaps(str(settings.dataset), settings.limit, settings.seed, on_progress)
    files = [_samples_file(settings, number) for number in range(len(generators))]
    for generator in generators:
        _warn_if_trained_on(generator, list({gap.names for gap in gaps}))
    scores = []
    first = None
    for name, file in zip(settings.model, files, strict=True):
        ways, sees_suffix = complete(generators.pop(0), gaps, settings, on_progress)
        _write(file, records_of(ways))
        if first is None:  # Every model is compared with the first.
            first = ways
        scores.append(Scores(model=name, sees_suffix=sees_suffix, samples=file, **figures_of(ways, first)))
    return scores


def _warn_if_trained_on(generator: Generator, documents: list[Names]) -> None:
    if count := count_trained_on(generator.files.folder, documents):
        log.warning(
            f"{generator.files.id} was trained on {count:,} of these {len(documents):,} files, which flatters it. "
            "Pass its shard folder as --dataset, for the files that were held out."
        )


def _choose_form(generators: list[Generator], chat: bool | None) -> None:
    """Settle whether each model is asked in a conversation, and warn if they differ."""
    if chat is not None:
        for generator in generators:
            generator.traits = replace(generator.traits, chat=chat)
    conversing = [generator for generator in generators if generator.traits.chat]
    for generator in conversing:
        generator.chat  # noqa: B018 - this raises if there is no chat template, now and not after hours.
    if 0 < len(conversing) < len(generators):
        log.warning(
            "%s is asked in a conversation, and others to continue code. --no-chat asks all alike.",
            conversing[0].files.id,
        )


def _samples_file(settings: EvaluateSettings, number: int) -> Path:
    """Return the file for one model's answers. Make its folder, and refuse to replace earlier answers unasked."""
    name = Path(settings.model[number]).absolute().name
    benchmark = Path(str(settings.benchmark)).name.partition(".")[0]
    file = settings.out / f"{benchmark}-{number + 1}-{name}.jsonl"
    if file.exists() and not settings.overwrite:
        raise CodetuneError(f"{file} holds earlier answers. Pass --overwrite, or choose another --out.")
    settings.out.mkdir(parents=True, exist_ok=True)
    ignore_in_git(settings.out, _SAMPLES_FILE)
    return file


def _judge(
    answers: list[TaskAnswer], file: Path, settings: EvaluateSettings, on_progress: OnProgress
) -> dict[str, Any]:
    """Write the answers, run them if that is allowed, and return their figures."""
    records = [answer.record() for answer in answers]
    figures = {
        "parses": statistics.fmean(is_python(answer.solution) for answer in answers),
        "cut_short": statistics.fmean(answer.is_cut_short for answer in answers),
        "tokens_per_answer": statistics.fmean(answer.tokens for answer in answers),
        "samples": file,
    }
    _write(file, records)
    if settings.allow_code_execution:
        passed = _run_all(answers, settings.timeout, on_progress)
        figures["pass_at"] = _pass_rates(passed, settings.samples)
        _write(file, [record | {"passed": result} for record, result in zip(records, passed, strict=True)])
    return figures


def _pass_rates(passed: list[bool], samples: int) -> dict[int, float]:
    """Return the mean pass@k for each k. `passed` has the `samples` results of one task after those of another."""
    passes_by_task = [sum(passed[start : start + samples]) for start in range(0, len(passed), samples)]
    ks = sorted(k for k in {*_USUAL_KS, samples} if k <= samples)
    return {k: statistics.fmean(pass_at(k, samples, count) for count in passes_by_task) for k in ks}


def _run_all(answers: list[TaskAnswer], seconds: float, on_progress: OnProgress) -> list[bool]:
    """Run each answer with its task's tests, and return whether it passed."""
    threads = ThreadPoolExecutor(usable_cores())
    passed = []
    try:
        for result in threads.map(
            lambda answer: passes(f"{answer.solution}\n{answer.task.tests}", seconds), answers
        ):
            passed.append(result)
            on_progress(Progress("Running the tests", len(passed), len(answers), "answers"))
    finally:
        threads.shutdown(cancel_futures=True)
    return passed


def _write(file: Path, records: list[dict[str, object]]) -> None:
    write_text(file, "".join(json.dumps(record) + "\n" for record in records))
