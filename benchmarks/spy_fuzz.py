"""Fuzzes SPy for some minutes: python -m benchmarks.spy_fuzz encode|decode [MINUTES]"""

import contextlib
import itertools
import random
import sys
import time

from benchmarks import corpus
from codetune.spy import decode, decode_leniently, encode
from codetune.spy.grammar import PLACEHOLDERS
from codetune.spy.window import encode_window
from tests.spy import programs


def try_encoder(text):
    """Whether it was a program. Raises anything but a ValueError, and if a program does not come back."""
    with contextlib.suppress(ValueError):
        encode_window(text)
    if meant := programs.meaning(text):
        assert programs.meaning(decode(encode(text))) == meant
    else:
        with contextlib.suppress(ValueError):
            encode(text)
    return bool(meant)


def try_decoder(text):
    return decode_leniently(text).is_complete


def main(direction, minutes="10"):
    texts = [text for text in corpus.texts() if len(text) < 1500]
    texts += filter(programs.meaning, map(programs.program, range(10_000, 13_000)))
    splinters, attempt = programs.SPLINTERS, try_encoder
    if direction == "decode":
        texts, splinters, attempt = list(map(encode, texts)), [*splinters, *PLACEHOLDERS], try_decoder
    end, valid, failures, slowest = time.process_time() + 60 * float(minutes), 0, 0, 0.0
    for seed in itertools.count():
        if (started := time.process_time()) > end:
            break
        text = programs.damaged(random.Random(f"text {seed}").choice(texts), seed, splinters)
        try:
            valid += attempt(text)
        except Exception as error:
            failures += 1
            print(f"{error!r} on {text!r}", flush=True)
        slowest = max(slowest, time.process_time() - started)
    print(f"{seed:,} texts, {valid:,} valid, {failures} failures; the slowest took {slowest:.2f} s.")
    sys.exit(failures > 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
