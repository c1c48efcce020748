"""A typist writes held-out code with a server's suggestions: python -m benchmarks.typist SERVER FOLDER ...

The typist is offered a suggestion before each word and each run of signs, and takes it with one key if it is wholly
right. Indentation is free, as in an editor. From each folder some files are held out with their near copies, and a
stretch of each is typed where it stands. The server gets the other files as its repository.

SERVER is `llama-server`, which needs `make interop`, or a folder that holds a version of the package `codetune`. Flags
after `--` go to the server. Each result is kept in benchmarks/work/typist/, and compared with those that are there.
"""

import json
import re
import statistics
import sys
import time
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

import httpx2
from huggingface_hub import snapshot_download

from benchmarks import corpus
from codetune.cores import usable_cores
from codetune.draws import draw
from codetune.evaluate import intervals
from codetune.evaluate.typist import offers_in
from codetune.retrieval.checkout import list_code, read_code
from codetune.tune.splitting import apart_from
from tests.interop import runtimes

WORK = corpus.WORK / "typist"
FILES = 12
LINES = 6  # Of each file's stretch, without blank ones.
FIRST_LINES = range(25, 130)  # Where a stretch may start.
LINES_BELOW = 64  # As llama.vim sends them.
INDENTATION = re.compile(r"(?<=\n)[ \t]+")
PROSE = re.compile(r"""\s*(?:#|//|/\*|\*|\"\"\"|[A-Za-z:]+ [a-z]+ [a-z]+ [a-z]+)""")
# What llama.vim sends beside the text.
LLAMA_VIM = {"n_predict": 128, "top_k": 40, "top_p": 0.9, "samplers": ["top_k", "top_p", "infill"]}
LLAMA_VIM |= {"cache_prompt": True, "t_max_prompt_ms": 500, "t_max_predict_ms": 250}


@dataclass
class Stretch:
    path: str
    above: str
    text: str
    below: str


@dataclass
class Typing:
    characters: int = 0
    saved: int = 0
    shown: int = 0
    right: int = 0
    characters_shown: int = 0
    waits: list[float] = field(default_factory=list)


def stretch_of(document):
    """Return some lines of code at a drawn place, or None if the file has no such run."""
    lines = document.text.splitlines(keepends=True)
    for first in sorted(
        FIRST_LINES, key=lambda line: draw(0, "stretch", f"{document.location} {line}".encode())
    ):
        filled = [number for number in range(first, len(lines)) if lines[number].strip()][:LINES]
        if (
            len(filled) == LINES
            and filled[0] == first
            and not any(PROSE.match(lines[number]) for number in filled)
        ):
            end = filled[-1] + 1
            below = "".join(lines[end : end + LINES_BELOW])
            return Stretch(
                document.location, "".join(lines[:first]), "".join(lines[first:end]).rstrip(), f"\n{below}"
            )
    return None


def prepared(folder, files=FILES):
    """Return the stretches to type, and a copy of the folder's code that lacks their files."""
    work = WORK / folder.name
    if not (work / "stretches.json").exists():
        documents = read_code(list_code(folder, ()))
        drawn = sorted(documents, key=lambda document: draw(0, "validation", document.location.encode()))
        held_out = [document for document in drawn if stretch_of(document)][:files]
        for document in apart_from(held_out, documents):
            (work / folder.name / document.location).parent.mkdir(parents=True, exist_ok=True)
            (work / folder.name / document.location).write_text(document.text)
        (work / "stretches.json").write_text(
            json.dumps([asdict(stretch_of(document)) for document in held_out])
        )
    return [
        Stretch(**values) for values in json.loads((work / "stretches.json").read_text())
    ], work / folder.name


def keys_for(text):
    return len(INDENTATION.sub("", text))


def type_stretch(stretch, ask):
    """`ask` takes the text on both sides of the cursor, and returns the suggestion."""
    text = stretch.text
    typing = Typing(characters=keys_for(text.lstrip()))

    def suggest(cursor):
        started = time.perf_counter()
        suggestion = ask(stretch.above + text[:cursor], stretch.below)
        typing.waits.append(time.perf_counter() - started)
        return suggestion

    for offer in offers_in(text, suggest):
        typing.shown += 1
        typing.characters_shown += keys_for(offer.text)
        if offer.is_right:
            typing.right += 1
            typing.saved += keys_for(offer.text) - 1
    return typing


def indent_of(prefix):
    line = prefix.rpartition("\n")[2]
    return len(line) - len(line.lstrip())


@contextmanager
def client_of(command, **variables):
    port = runtimes.free_port()
    url = f"http://127.0.0.1:{port}"
    with (
        runtimes.server([*map(str, command), "--port", str(port)], WORK, f"{url}/health", **variables),
        httpx2.Client(base_url=url, timeout=300, trust_env=False) as client,
    ):
        yield lambda path, body: client.post(path, json=LLAMA_VIM | body).raise_for_status().json()["content"]


@contextmanager
def codetune_server(package, repository, flags):
    command = [
        sys.executable,
        "-m",
        "codetune",
        "serve",
        "--model",
        corpus.SMOLLM2,
        "--repo",
        repository,
        *flags,
    ]
    with client_of(command, PYTHONPATH=str(Path(package).resolve())) as post:

        def ask(prefix, suffix):
            above, line_break, line = prefix.rpartition("\n")
            text = {"input_prefix": above + line_break, "prompt": line, "input_suffix": suffix}
            return post("/infill", text | {"n_indent": indent_of(prefix)})

        yield ask


@contextmanager
def llama_server():
    """SmolLM2 has no FIM tokens, so llama-server continues the prefix.

    To be fair to it, it stops at the line's end, and is left to write the space before a word, as in its training.
    """
    gguf = corpus.WORK / "smollm2-q8_0.gguf"
    if not gguf.exists():
        weights = snapshot_download(corpus.SMOLLM2, allow_patterns=["*.json", "*.safetensors"])
        script = runtimes.TOOLS / "llama.cpp/convert_hf_to_gguf.py"
        runtimes.with_transformers_4(script, weights, "--outtype", "q8_0", "--outfile", gguf)
    command = [runtimes.TOOLS / "llama/bin/llama-server", "-m", gguf, "--threads", usable_cores(), "-c", 4096]
    command += ["--flash-attn", "off", "--parallel", 1]  # On a CPU, it is twice as fast so.
    with client_of(command) as post:

        def ask(prefix, suffix):
            space = " " if prefix.endswith(" ") else ""
            text = post("/completion", {"prompt": prefix.removesuffix(space), "stop": ["\n"], "seed": 0})
            return text.removeprefix(space) if text.startswith(space) else ""

        yield ask


def summary(typings):
    def total(name):
        return sum(getattr(typing, name) for typing in typings)

    sizes = [typing.characters for typing in typings]
    saved = intervals.ratio([typing.saved for typing in typings], sizes, range(len(typings)))
    waits = [wait for typing in typings for wait in typing.waits]
    tenths = statistics.quantiles(waits, n=10)
    shown = max(total("shown"), 1)
    cells = ["{:.1%} ({:.1%} to {:.1%})".format(*saved), f"{total('right') / shown:.0%} of {shown:,}"]
    cells += [
        f"{total('characters_shown') / shown:.1f}",
        f"{tenths[4] * 1000:.0f} ms",
        f"{tenths[8] * 1000:.0f} ms",
    ]
    return " | ".join(cells)


def show(folders):
    print("| Folder | Server | Characters saved | Right | Mean length | Median wait | Slowest tenth |")
    servers = sorted({file.stem for folder in folders for file in (WORK / folder.name).glob("*.typed")})
    for server in servers:
        of_all = []
        for folder in folders:
            if (file := WORK / folder.name / f"{server}.typed").exists():
                typings = [Typing(**values) for values in json.loads(file.read_text())]
                of_all += typings
                print(f"| {folder.name} | {server} | {summary(typings)} |")
        print(f"| All | {server} | {summary(of_all)} |", flush=True)


def main(server, *arguments):
    split = arguments.index("--") if "--" in arguments else len(arguments)
    folders = list(map(Path, arguments[:split]))
    flags = arguments[split + 1 :]
    name = " ".join([Path(server).resolve().name, *flags]).replace("/", "")
    for folder in folders:
        stretches, repository = prepared(folder)
        with (
            llama_server() if server == "llama-server" else codetune_server(server, repository, flags) as ask
        ):
            typings = [type_stretch(stretch, ask) for stretch in stretches]
        (WORK / folder.name / f"{name}.typed").write_text(json.dumps(list(map(asdict, typings))))
    show(folders)


if __name__ == "__main__":
    main(*sys.argv[1:])
