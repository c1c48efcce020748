"""The other ways to preprocess, each a whole process with two workers: python -m benchmarks.peers WAY SOURCE MODEL"""

import os
import re
import sys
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

    if Path(model).is_dir():
        model = f"{model}/tokenizer.json"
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


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
