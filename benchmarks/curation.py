"""How right the curation is on the corpus: python -m benchmarks.curation [HUMANEVAL_FILE]"""

import random
import re
import sys

import pyarrow as pa
import pyarrow.parquet as pq
from tokenizers import Tokenizer

from benchmarks import corpus
from benchmarks.preprocessing import codetune
from benchmarks.timing import OUT
from codetune.sources.open import read_records
from tests import tiny


def ledger_of(texts, *flags):
    pq.write_table(pa.table({"content": texts}), path := corpus.WORK / "planted.parquet", row_group_size=200)
    codetune(path, "--no-spy", "--filters", "none", *flags)
    return pq.read_table(OUT / "documents").to_pylist()


def stored_ids():
    codetune(corpus.parquet(), "--no-spy", "--secrets", "keep")
    folder, reference, texts = tiny.Folder(OUT), Tokenizer.from_pretrained(corpus.SMOLLM2), corpus.texts()
    reference.encode_special_tokens = True
    equal = sum(folder.ids(row) == [*reference.encode(texts[row["id"]]).ids, 0] for row in folder.kept)
    print(f"{len(folder.ledger):,} read, and dropped: {folder.dropped}.")
    print(f"{equal:,} of {len(folder.kept):,} have the ids that tokenizers gives.")


def jaccard(one, other):
    words = [re.findall(r"[A-Za-z0-9_]+", text) for text in (one, other)]
    first, second = ({tuple(own[n : n + 5]) for n in range(max(len(own) - 4, 1))} for own in words)
    return len(first & second) / len(first | second)


def edited(text, chance):
    share = chance.choice([0.002, 0.005, 0.01, 0.015, 0.03, 0.06, 0.1])
    return re.sub(
        r"\w+", lambda found: f"v{chance.randrange(10**6)}" if chance.random() < share else found[0], text
    )


def near_duplicates():
    chance, texts = random.Random(0), corpus.texts()
    count = len(texts)
    texts += [edited(text, chance) for text in texts]
    ledger = ledger_of(texts, "--dedup", "near")
    pairs = [
        n for n in range(count) if texts[n] != texts[count + n] and jaccard(texts[n], texts[count + n]) > 0.85
    ]
    found = sum(bool(ledger[n]["dropped"] or ledger[count + n]["dropped"]) for n in pairs)
    drops = [
        jaccard(texts[r["id"]], texts[r["duplicate_of"]]) for r in ledger if r["dropped"] == "near_duplicate"
    ]
    print(f"Near dedup: of {len(pairs):,} planted pairs above 0.85, {found / len(pairs):.1%} lose a copy.")
    print(f"Of {len(drops):,} drops, {sum(alike < 0.5 for alike in drops)} are below 0.5.")


def contamination(benchmark):
    tasks, texts = read_records(benchmark), corpus.texts()
    planted = [(task["prompt"] + task["canonical_solution"]).replace("    ", "\t") for task in tasks]
    hits = [
        row["dropped"] == "contaminated" for row in ledger_of(texts + planted, "--decontaminate", benchmark)
    ]
    print(
        f"Contaminated: {sum(hits[len(texts) :])} of {len(tasks)} planted, {sum(hits[: len(texts)])} real files."
    )


if __name__ == "__main__":
    stored_ids()
    near_duplicates()
    for name in sys.argv[1:]:
        contamination(name)
