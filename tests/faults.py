"""Runs the commands under seeded kills, failed writes and damage: `python -m tests.faults TRIALS [FIRST_SEED]`.

Each run is a forked process. A fault strikes at a random one of its file operations. A limit on the size of files makes
writes fail for real, also in native code, or with SIGXFSZ kills the process in the middle of one.
"""

import json
import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

os.environ.update(
    HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false", DS_ACCELERATOR="cpu"
)

# Imported before any fork, so that a run takes a fraction of a second.
import codetune.preprocess.pipeline
import codetune.preprocess.removal.pipeline
import codetune.train.model.lora
import codetune.train.pipeline  # noqa: F401
from codetune import cli
from codetune.sources.formats import json_records
from tests import tiny

PREPARE = "preprocess --model model --workers 1 --seq-length 256 --shard-size 2000 --validation-size 3"
TRAIN = "train --shards shards --out out --resume --max-steps 5 --save-every 2 --global-batch 2 --learning-rate 1e-2"
JOBS = [
    f"{PREPARE} --dataset code.jsonl --out out",
    "copy shards out",
    "remove shards --repo a/1 --out out",
    TRAIN,
    f"{PREPARE} --dataset pairs.jsonl --out out",
    "copy shards out --overwrite",
    f"{PREPARE} --dataset code.jsonl --out out --dedup near --packing concat --overwrite",
    "remove shards --repo a/2 --out out --overwrite",
    f"{PREPARE} --dataset code.jsonl --out out --fim-rate 0.5",
    f"{PREPARE} --dataset pairs.jsonl --out out --packing none",
]
JOBS += [f"{job} --lora-rank 2 --keep-best --eval-every 2" if job == TRAIN else job for job in JOBS]
FAULTS = ("kill", "kill in a write", "failed write")
OPERATIONS = ("os.rename", "os.remove", "os.mkdir", "os.rmdir")


def forked(action):
    """Its exit status, and what it printed."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        os.dup2(writing, 1), os.dup2(writing, 2)
        code = 0
        try:
            action()
        except SystemExit as exit_:
            code = exit_.code or 0
        except BaseException:
            code = traceback.print_exc() or 70
        sys.stdout.flush(), sys.stderr.flush()
        os._exit(code)
    os.close(writing)
    with os.fdopen(reading) as pipe:
        printed = pipe.read()
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), printed


def run(command, fault=None, moment=0, size=0):
    def action():
        count = 0

        def strike(event, arguments):
            nonlocal count
            is_write = (
                event == "open" and isinstance(arguments[2], int) and arguments[2] & (os.O_WRONLY | os.O_RDWR)
            )
            count += (counts := bool(is_write) or event in OPERATIONS)
            if counts and count == moment:
                if fault == "kill":
                    os.kill(os.getpid(), signal.SIGKILL)
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

        signal.signal(signal.SIGXFSZ, signal.SIG_IGN if fault == "failed write" else signal.SIG_DFL)
        sys.addaudithook(strike)
        sys.argv, json_records.UNIT_BYTES = ["codetune", *command.split()], 3000
        try:
            cli.main()
        finally:
            print(f"\noperations {count}")

    return forked(action)


def damage(chance):
    if not (
        files := sorted(path for path in Path("out").rglob("*") if path.is_file() and path.stat().st_size)
    ):
        return
    path, kind = chance.choice(files), chance.choice(["zero", "flip", "cut", "delete"])
    data = bytearray(path.read_bytes())
    at = chance.randrange(len(data))
    if kind == "delete":
        path.unlink()
        return
    if kind == "zero":
        data[at : at + 4096] = bytes(len(data[at : at + 4096]))
    elif kind == "flip":
        data[at] ^= 1 << chance.randrange(8)
    path.write_bytes(data[:at] if kind == "cut" else data)


def advised(command, message):
    """Does as the message says, and returns the next command."""
    if "--overwrite in place of --resume" in message and "no whole checkpoint" in message:
        return command.replace("--resume", "--overwrite")
    assert "metrics.jsonl is damaged" in message, f"This should have finished: {message}"
    assert "Mend or remove it" in message
    Path("out/metrics.jsonl").unlink()
    return command


def result(command):
    """A model's card quotes metrics.jsonl, which is only a log and has no checksum."""
    folder = Path("out/final" if command.startswith("train") else "out")
    files = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    files.pop(Path("out/final/README.md"), None)
    files.pop(Path("out/.gitignore"), None)
    return files


def is_finished():
    return Path("out/manifest.json").exists()


def start_afresh(command):
    shutil.rmtree("out", ignore_errors=True)
    if "--overwrite" in command:
        shutil.copytree("other", "out")


def trial(seed, command, expected, operations):
    """One to three faults that strike. Returns how it ended."""
    chance, is_damaged, ending = random.Random(seed), False, "finished"
    struck, wanted = 0, chance.randint(1, 3)
    while struck < wanted:
        if not struck:
            start_afresh(command)
        fault = chance.choice(FAULTS)
        code, printed = run(command, fault, chance.randint(1, operations), int(2 ** chance.uniform(0, 16)))
        assert "Traceback" not in printed, printed
        assert "--debug" not in printed, printed
        if code == 0:
            assert result(command) == expected, "A fault that did not stop the run changed its result."
            if struck:
                break
            continue
        struck += 1
        if chance.random() < 0.6 and not is_finished():  # A finished folder is `verify`'s business.
            is_damaged = True
            for _ in range(chance.randint(1, 3)):
                damage(chance)
    advice = 0
    while code:
        code, printed = run(command)
        if code:
            assert is_damaged, printed
            assert (advice := advice + 1) <= 2, printed
            command, ending = advised(command, printed), "finished after advice"
    files = result(command)
    assert files == expected, [
        str(path) for path in files | expected if files.get(path) != expected.get(path)
    ]
    return ending


def make_inputs():
    tiny.save_model(Path("model"), tiny.save_tokenizer(Path("tokenizer"), tiny.byte_level()))
    tiny.write_jsonl(
        "code.jsonl", [{"content": tiny.program(n % 37), "repo": f"a/{n % 5}"} for n in range(40)]
    )
    tiny.write_jsonl(
        "pairs.jsonl", [{"prompt": f"Do {n}.", "response": tiny.program(n, 1)} for n in range(50)]
    )


def main(trials, first=0):
    assert forked(make_inputs)[0] == 0
    assert run(f"{PREPARE} --dataset code.jsonl --out shards")[0] == 0
    assert run(f"{PREPARE} --dataset pairs.jsonl --out other --seed 1")[0] == 0
    unbroken, counts = {}, Counter()
    for seed in range(first, first + trials):
        command = JOBS[seed % len(JOBS)]
        if command not in unbroken:
            start_afresh(command)
            code, printed = run(command)
            assert code == 0, printed
            unbroken[command] = result(command), int(printed.split()[-1])
        try:
            ending = trial(seed, command, *unbroken[command])
        except AssertionError as error:
            ending = "wrong"
            print(f"Seed {seed}, {command}: {str(error)[-600:]}", file=sys.stderr, flush=True)
        counts[f"{command.split()[0]}: {ending}"] += 1
    print(json.dumps(dict(sorted(counts.items())), indent=2))
    return any(name.endswith("wrong") for name in counts)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        sys.exit(main(*map(int, sys.argv[1:])))
