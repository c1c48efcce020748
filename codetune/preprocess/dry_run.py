"""--dry-run: curates and tokenizes a few units in memory, and scales what it sees to the whole source."""

import time
from collections import Counter
from dataclasses import dataclass, replace

import pyarrow as pa

from codetune.arrays import Array
from codetune.errors import CodetuneError
from codetune.preprocess import advice
from codetune.preprocess.ambiguity import count_doubts, refuse_ambiguous
from codetune.preprocess.execution.disk import disk_for
from codetune.preprocess.execution.workers import Workers
from codetune.preprocess.job import Job, open_inputs, prepare_job, worker_count
from codetune.preprocess.phases.map import Mapper
from codetune.preprocess.phases.plan import FATES, MAPPED_OUT, TRAIN, VALIDATION, Planner
from codetune.preprocess.recipe import Splitting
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
    job = prepare_job(settings, sources, previous, Workers(executor=None, count=lambda: 1), on_progress)
    workers = worker_count(settings, sources)
    samples, fates = _take_samples(job, on_progress)
    records = pa.concat_tables(sample.records for sample in samples)
    stats = advice.CorpusStats()
    stats.count(records, is_kept=fates <= VALIDATION)  # The two lowest fates are the splits.
    advice.warn(stats, job.recipe)
    refuse_ambiguous(count_doubts(records), job.consents)
    return _scaled_up(job, samples, fates, workers)


def _take_samples(job: Job, on_progress: OnProgress) -> tuple[list[_Sample], Array]:
    """Tokenize a few units of each source. Also return each record's fate (split or drop) in a plan without limits."""
    recipe = job.recipe
    amounts = recipe.splitting
    mapper = Mapper(
        recipe,
        job.sources[0].kind,
        job.vocabulary.tokenizer,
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
            sampled_size = max(sum(unit.size for unit in units), 1)
            scale = max(source.size / sampled_size, 1)
            records = records.slice(0, amounts.limit)
            samples.append(_Sample(records, scale, time.monotonic() - started))
            planner.add(records, units[0].held_out)
    if not any(len(sample.records) for sample in samples):
        raise CodetuneError("The source is empty, so there is nothing to train on. Check --dataset.")
    return samples, planner.finish().fates


def _scaled_up(job: Job, samples: list[_Sample], fates: Array, workers: int) -> Forecast:
    """Scale the samples' counts to the whole sources, and then to the share that --limit and --max-tokens leave."""
    documents = Counter[str]()  # This and the next are by outcome: a split, or the reason for dropping.
    tokens = Counter[str]()
    languages = Counter[str]()
    remaining_fates = iter(fates.tolist())
    for sample in samples:
        columns = sample.records.select(["dropped", "tokens", "language"]).to_pydict().values()
        for reason, count, language in zip(*columns, strict=True):
            fate = next(remaining_fates)
            # MAPPED_OUT means that the record was dropped before planning, and holds the reason itself.
            outcome = reason if fate == MAPPED_OUT else str(FATES[fate])
            documents[outcome] += sample.scale  # type: ignore[assignment]
            tokens[outcome] += count * sample.scale
            if fate in (TRAIN, VALIDATION):
                languages[language or UNKNOWN_LANGUAGE] += count * sample.scale
    read = documents.total()
    share = _share_read(read, documents[str(FATES[TRAIN])], tokens[str(FATES[TRAIN])], job.recipe.splitting)
    splits = [str(FATES[split]) for split in (TRAIN, VALIDATION)]
    stored = sum(tokens[split] for split in splits) * share
    return Forecast(
        sampled=sum(len(sample.records) for sample in samples),
        documents=round(read * share),
        dropped={name: round(count * share) for name, count in documents.most_common() if name not in splits},
        tokens=round(stored),
        disk=disk_for(read * share, stored, job.recipe.packing, job.vocabulary.tokenizer.size, workers),
        seconds=sum(sample.seconds * sample.scale for sample in samples) * share / workers,
        workers=workers,
        choices=job.choices,
        share_read=share,
        languages={name: round(count * share) for name, count in languages.most_common() if count > 0},
    )


def _share_read(documents: float, train_documents: float, train_tokens: float, amounts: Splitting) -> float:
    """Return the share of sources of this size that is read before --limit or --max-tokens is reached."""
    train_tokens = max(train_tokens, 1)
    held_out_tokens = (amounts.validation_size or 0) * train_tokens / max(train_documents, 1)
    share_by_limit = (amounts.limit or documents) / documents
    share_by_budget = ((amounts.max_tokens or train_tokens) + held_out_tokens) / train_tokens
    return min(1, share_by_limit, share_by_budget)
