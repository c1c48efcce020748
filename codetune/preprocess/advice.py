"""Warnings about a corpus that was read without fault, but is probably not what was meant."""

import logging
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from codetune.arrays import Array
from codetune.preprocess.curation.opt_outs import OPTED_OUT
from codetune.preprocess.languages import DATA_AND_TRANSLATIONS
from codetune.preprocess.settings import CorpusSettings
from codetune.shards.manifest import UNKNOWN_LANGUAGE

log = logging.getLogger(__name__)

FILTER_REASONS = ("long_line", "long_mean_line", "low_alphanumeric")


@dataclass
class Signs:
    """Counts over some records of the map phase. They add up."""

    documents: Counter[str] = field(default_factory=Counter)
    languages: Counter[str] = field(default_factory=Counter)  # Kept tokens.
    lengths: Counter[int] = field(default_factory=Counter)  # Conversations, by their whole length.

    def count(self, records: pa.Table, is_kept: Array) -> None:
        kept, reasons = records.filter(is_kept), records["dropped"].drop_null().to_pylist()
        self.documents.update(
            kept=len(kept),
            filtered=sum(reason in FILTER_REASONS for reason in reasons),
            unnamed=kept["repo"].null_count,
            pathless=kept["path"].null_count,
            opted_out=reasons.count(OPTED_OUT),
            spelled=int(np.count_nonzero(kept["spells_control"].to_numpy())),
        )
        for row in kept.group_by("language").aggregate([("tokens", "sum")]).to_pylist():
            self.languages[row["language"] or UNKNOWN_LANGUAGE] += row["tokens_sum"]
        self.lengths.update(filter(None, records["whole_tokens"].to_pylist()))

    def add(self, other: "Signs") -> None:
        for name, counter in vars(self).items():
            counter.update(getattr(other, name))

    def length_for_most(self) -> int:
        """The shortest row, in steps of 64, that holds 95% of the conversations."""
        lengths, counts = np.array(sorted(self.lengths.items())).T
        return -(-int(lengths[np.searchsorted(counts.cumsum(), 0.95 * counts.sum())]) // 64) * 64


def warn(signs: Signs, settings: CorpusSettings, is_update: bool) -> None:
    kept, filtered, spelled = (signs.documents[name] for name in ("kept", "filtered", "spelled"))
    if filtered > (kept + filtered) / 3:
        log.warning(
            f"The filters for code drop {filtered / (kept + filtered):.0%} of the documents. "
            "If these are prose or data that you want, pass --filters none."
        )
    if spelled > kept / 20:
        log.warning(
            f"{spelled / kept:.0%} of the documents spell one of the tokenizer's control tokens, which is stored as "
            "plain text. If they were formatted for this model, pass --control-tokens keep."
        )
    if settings.without and (unnamed := signs.documents["unnamed"]):
        log.warning(
            f"{unnamed:,} kept documents name no repository, so --without could not check that of them."
        )
    if settings.without and not signs.documents["opted_out"]:
        log.warning(
            f"No document matches {settings.without}. It takes repositories, owners, paths and hashes, but no patterns."
        )
    if is_update and settings.dedup != "near" and (pathless := signs.documents["pathless"]):
        log.warning(
            f"{pathless:,} new documents have no path, so an edited one may land on the other side of the split. "
            "--dedup near drops those."
        )
    too_long = sum(count for length, count in signs.lengths.items() if length > settings.seq_length)
    if too_long > signs.lengths.total() / 20:
        log.warning(
            f"{too_long / signs.lengths.total():.0%} of the conversations are longer than a row of "
            f"{settings.seq_length:,} tokens. --seq-length {signs.length_for_most()} would keep 95% of them whole."
        )
    data = Counter({name: count for name, count in signs.languages.items() if name in DATA_AND_TRANSLATIONS})
    if not settings.language and not signs.lengths and data.total() > signs.languages.total() / 3:
        names = [name for name, _ in data.most_common(3)]
        log.warning(
            f"{data.total() / signs.languages.total():.0%} of the tokens are data or translations "
            f"({', '.join(names)}). Choose your code with --language, or skip such files with --exclude."
        )
