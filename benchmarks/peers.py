"""The other ways to preprocess, each a whole process with two workers: python -m benchmarks.peers WAY SOURCE MODEL"""

import multiprocessing
import os
import re
import sys
import time
from collections import Counter
from pathlib import Path

OUT = Path(__file__).parent / "work" / "out"
EOS = "<|endoftext|>"

os.environ.update(RAYON_NUM_THREADS="1", FASTOKENS_BPE_THREADS="1", TOKENIZERS_PARALLELISM="false")


def _datatrove(pipeline, name, tasks=2):
    from datatrove.executor import LocalPipelineExecutor

    LocalPipelineExecutor(
        pipeline, tasks=tasks, workers=min(tasks, 2), logging_dir=str(OUT / "logs" / name)
    ).run()


def datatrove(source, model):
    from datatrove.pipeline.readers import ParquetReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    tokenize = DocumentTokenizer(str(OUT), model, eos_token=EOS, shuffle_documents=False, batch_size=1000)
    _datatrove([ParquetReader(source, text_key="content"), tokenize], "tokenize")


def datatrove_minhash(source, model):
    """Its four stages with our bands. Words are split by a pattern, which is faster than its default, spaCy."""
    from datatrove.pipeline.dedup import minhash
    from datatrove.pipeline.readers import ParquetReader
    from datatrove.utils.word_tokenizers import WordTokenizer

    class Words(WordTokenizer):
        sent_tokenize = span_tokenize = None

        def word_tokenize(self, text):
            return re.findall(r"[A-Za-z0-9_]+", text)

    config = minhash.MinhashConfig(num_buckets=25, hashes_per_bucket=10)
    signatures, buckets, removed = (str(OUT / name) for name in ("signatures", "buckets", "removed"))
    read = ParquetReader(source, text_key="content")
    _datatrove([read, minhash.MinhashDedupSignature(signatures, config, Words())], "sign")
    _datatrove([minhash.MinhashDedupBuckets(signatures, buckets, config=config)], "bucket", 25)
    _datatrove([minhash.MinhashDedupCluster(buckets, removed, config)], "cluster", 1)
    _datatrove([read, minhash.MinhashDedupFilter(removed)], "filter")


def datasets_map(source, model):
    """As a fine-tuning script does it: tokenize, join with EOS, cut into rows."""
    import datasets
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)

    def rows(batch):
        ids = [
            token
            for text in tokenizer(batch["content"]).input_ids
            for token in (*text, tokenizer.eos_token_id)
        ]
        return {"input_ids": [ids[start : start + 1024] for start in range(0, len(ids), 1024)]}

    data = datasets.load_dataset("parquet", data_dir=source, split="train", cache_dir=OUT)
    data.map(rows, batched=True, num_proc=2, remove_columns=data.column_names)


def _bare_steps(paths, model, steps):
    """Our own steps called one after another, with no records, scratch files or plan. Returns their seconds."""
    import hashlib

    import numpy as np
    import pyarrow.parquet as pq

    from codetune.encode.text import TextEncoder
    from codetune.models.files import find_model
    from codetune.preprocess.curation import filters, secrets
    from codetune.preprocess.phases import bin_packing
    from codetune.preprocess.recipe import Curation, Encoding
    from codetune.preprocess.vocabulary import read_vocabulary, vocabulary_from
    from codetune.sources.document import Document
    from codetune.spy import encode

    vocabulary = read_vocabulary(find_model(model), model)
    vocabulary = vocabulary_from(vocabulary, Encoding(spy="SPy" in steps), model, "code")
    encoder = TextEncoder(vocabulary.tokenizer, fast=True)
    settings = Curation()
    seconds = Counter()

    def timed(step, work, otherwise=None):
        started = time.monotonic()
        result = work() if step in steps else otherwise
        seconds[step] += time.monotonic() - started
        return result

    def write(ids, file):
        bin_packing.pack(np.array(list(map(len, ids))), 1024, "best-fit")
        file.write(tokens := np.concatenate(ids))
        hashlib.sha256(tokens).digest()

    def process(batches, file):
        if texts := timed(
            "read",
            lambda: [text for batch in [next(batches, None)] if batch for text in batch[0].to_pylist()],
        ):
            timed("hash", lambda: [hashlib.sha256(text.encode()).digest() for text in texts])
            timed("filters", lambda: [filters.low_quality(text, settings, is_code=True) for text in texts])
            timed("secrets", lambda: secrets.handle([Document("", text) for text in texts], "redact"))
            texts = timed("SPy", lambda: list(map(encode, texts)), texts)
            ids = timed("tokenize", lambda: encoder.encode(texts, sampled=False))
            timed("pack, write", lambda: write(ids, file))
        return bool(texts)

    for path in paths:
        batches = pq.ParquetFile(path).iter_batches(400, columns=["content"], use_threads=False)
        with (OUT / path.stem).open("wb") as file:
            while process(batches, file):
                pass
    return seconds


def bare(source, model, steps):
    OUT.mkdir()
    paths = sorted(Path(source).iterdir())
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        seconds = sum(
            pool.starmap(_bare_steps, [(paths[n::2], model, steps.split("+")) for n in (0, 1)]), Counter()
        )
    print(", ".join(f"{step} {seconds[step] / 2:.1f}" for step in steps.split("+")))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
