"""Fuzzes SPy for some minutes: python -m benchmarks.spy_fuzz encode|decode|compiled [MINUTES]

`compiled` builds the extension with sanitizers for addresses and undefined behaviour,
and compares it with the reference. Every other text is then a statement with slips, for its quick syntax check.
"""

import contextlib
import importlib
import itertools
import os
import random
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

from benchmarks import corpus
from codetune.spy import decode, decode_leniently, encode
from codetune.spy.encoder import encode_in_python
from codetune.spy.grammar import PLACEHOLDERS
from codetune.spy.syntax import is_python
from codetune.spy.window import encode_window
from tests.spy import programs, slips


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


def try_compiled(text):
    spy, is_surely_valid = importlib.import_module("compiled").encode(text)
    is_valid = is_python(text)
    assert is_valid or not is_surely_valid
    assert not is_valid or spy is None or spy == encode_in_python(text)
    return is_valid


def run_sanitized():
    """Build the extension, and start this program again with the sanitizer's runtime loaded."""
    folder = corpus.WORK / "sanitized"
    folder.mkdir(parents=True, exist_ok=True)
    flags = ["-g", "-O1", "-shared", "-fPIC", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    sources = Path("codetune/spy/c").glob("*.c")
    subprocess.run(
        ["gcc", *flags, "-I", sysconfig.get_path("include"), *sources, "-o", folder / "compiled.so"],
        check=True,
    )
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    variables = {
        "LD_PRELOAD": runtime,
        "ASAN_OPTIONS": "detect_leaks=0",
        "PYTHONMALLOC": "malloc",
        "PYTHONPATH": str(folder),
    }
    os.execve(sys.executable, sys.orig_argv, os.environ | variables)


def main(direction, minutes="10"):
    if direction == "compiled" and "ASAN_OPTIONS" not in os.environ:
        run_sanitized()
    texts = [text for text in corpus.texts() if len(text) < 1500]
    texts += filter(programs.meaning, map(programs.program, range(10_000, 13_000)))
    splinters, attempt = programs.SPLINTERS, try_encoder
    if direction == "compiled":
        attempt = try_compiled
    if direction == "decode":
        texts, splinters, attempt = list(map(encode, texts)), [*splinters, *PLACEHOLDERS], try_decoder
    end, valid, failures, slowest = time.process_time() + 60 * float(minutes), 0, 0, 0.0
    for seed in itertools.count():
        if (started := time.process_time()) > end:
            break
        chance = random.Random(f"text {seed}")
        if direction == "compiled" and seed % 2:
            text = slips.with_slips(chance.choice(slips.EVERYDAY), seed)
        else:
            text = programs.damaged(chance.choice(texts), seed, splinters)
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
