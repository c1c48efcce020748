"""What idioms from the corpus save on other packages: python -m benchmarks.idioms [COUNT]"""

import shutil
import sys

from tokenizers import Tokenizer

from benchmarks import corpus
from benchmarks.preprocessing import codetune
from benchmarks.timing import OUT
from codetune.spy import encode


def main(count="2048"):
    texts = corpus.texts("unseen")
    plain = sum(map(len, Tokenizer.from_pretrained(corpus.SMOLLM2).encode_batch(texts)))
    for flag, forms in (("--spy", list(map(encode, texts))), ("--no-spy", texts)):
        without = codetune(corpus.parquet(), flag).seconds
        seconds = codetune(corpus.parquet(), flag, "--idioms", count).seconds - without
        tokenizer = Tokenizer.from_file(str(OUT / "tokenizer/tokenizer.json"))
        ids = [encoding.ids for encoding in tokenizer.encode_batch(forms)]
        exact = sum(map(str.__eq__, tokenizer.decode_batch(ids, skip_special_tokens=False), forms))
        saved = 1 - sum(map(len, ids)) / plain
        print(
            f"{flag}: {saved:.1%} saved, {exact} of {len(texts)} decode exactly, learned in {seconds:.0f} s"
        )
    shutil.rmtree(OUT)


if __name__ == "__main__":
    main(*sys.argv[1:])
