"""--dry-run: curates and tokenizes a few units in memory, and scales what it sees to the whole source."""

import time
from collections import Counter
from dataclasses import dataclass, replace

import pyarrow as pa

from codetune.errors import CodetuneError
from codetune.preprocess import advice
from codetune.preprocess.ambiguity import count_doubts, refuse_ambiguous
from codetune.preprocess.execution.disk import disk_for
from codetune.preprocess.execution.workers import Workers
from codetune.preprocess.job import open_inputs, prepare_job, worker_count
from codetune.preprocess.phases.map import Mapper
from codetune.preprocess.phases.plan import FATES, TRAIN, VALIDATION, Planner
from codetune.preprocess.results import Forecast
from codetune.preprocess.settings import PreprocessSettings
from codetune.progress import OnProgress, Progress
from codetune.shards.manifest import UNKNOWN_LANGUAGE


@dataclass(frozen=True)
class _Sample:
    records: pa.Table
    scale: float  # How many such samples the source holds.
    seconds: float


def run(settings: PreprocessSettings, on_progress: OnProgress) -> Forecast:
    sources, previous = open_inputs(settings, on_progress, checksums=False)
    job = prepare_job(settings, sources, previous, Workers(None, lambda: 1), on_progress)
    workers = worker_count(settings, sources)
    recipe = job.recipe
    amounts = recipe.splitting
    tokenizer = job.vocabulary.tokenizer
    mapper = Mapper(
        recipe,
        job.sources[0].kind,
        tokenizer,
        job.exclusions,
        job.vocabulary.template_name,
        job.vocabulary.first_idiom,
        fast=True,
    )
    unlimited = replace(amounts, limit=None, max_tokens=None, validation_size=None, validation_files=0)
    planner = Planner(replace(recipe, splitting=unlimited))
    samples = []
    for number, source in enumerate(job.sources):
        on_progress(Progress("Sampling", number, len(job.sources), "sources"))
        if units := source.spread_units(amounts.limit):
            started = time.monotonic()
            records = pa.concat_tables(mapper.map(unit).records for unit in units)
            scale = max(source.size / max(sum(unit.size for unit in units), 1), 1)
            records = records.slice(0, amounts.limit)
            samples.append(_Sample(records, scale, time.monotonic() - started))
            planner.add(records, units[0].held_out)
    if not any(len(sample.records) for sample in samples):
        raise CodetuneError("The source is empty, so there is nothing to train on. Check --dataset.")

    plan = planner.finish()
    documents = Counter[str]()
    tokens = Counter[str]()
    languages = Counter[str]()
    stats = advice.CorpusStats()
    fates = iter(plan.fates.tolist())
    stats.count(pa.concat_tables(sample.records for sample in samples), plan.fates <= VALIDATION)
    advice.warn(stats, recipe)
    refuse_ambiguous(count_doubts(pa.concat_tables(sample.records for sample in samples)), job.consents)
    for sample in samples:
        columns = sample.records.select(["dropped", "tokens", "language"]).to_pydict().values()
        for reason, count, language in zip(*columns, strict=True):
            number = next(fates)
            fate = FATES[number] or reason
            documents[fate] += sample.scale  # type: ignore[assignment]
            tokens[fate] += count * sample.scale
            if number <= VALIDATION:
                languages[language or UNKNOWN_LANGUAGE] += count * sample.scale
    read = documents.total()
    train = max(tokens[str(FATES[TRAIN])], 1)
    held_out = (amounts.validation_size or 0) * train / max(documents[str(FATES[TRAIN])], 1)
    share = min(1, (amounts.limit or read) / read, ((amounts.max_tokens or train) + held_out) / train)
    splits = [str(FATES[split]) for split in (TRAIN, VALIDATION)]
    stored = sum(tokens[split] for split in splits) * share
    return Forecast(
        sampled=sum(len(sample.records) for sample in samples),
        documents=round(read * share),
        dropped={name: round(count * share) for name, count in documents.most_common() if name not in splits},
        tokens=round(stored),
        disk=disk_for(read * share, stored, recipe.packing, tokenizer.size, workers),
        seconds=sum(sample.seconds * sample.scale for sample in samples) * share / workers,
        workers=workers,
        choices=job.choices,
        share_read=share,
        languages={name: round(count * share) for name, count in (+languages).most_common()},
    )
