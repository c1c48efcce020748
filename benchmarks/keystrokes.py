"""Replays the typing of a real file against servers: `python -m benchmarks.keystrokes`. Run `make interop` first.

Each request has about 2,000 tokens of context, and asks for the rest of the line as llama.vim would. The peers are
llama-server on the same weights in fp32 with as many threads, and codetune at 30212c6, which is asked at fewer places.
SmolLM2 has no FIM tokens, so llama-server gets the very ids that codetune makes, and a line break to stop at.
"""

import statistics
import sys
import time
from contextlib import contextmanager

import httpx2
from huggingface_hub import snapshot_download

from benchmarks import corpus
from benchmarks.completion import own_code
from codetune.completion.code import Code
from codetune.completion.prompts import Prompter
from codetune.cores import usable_cores
from codetune.inference.generator import Generator
from codetune.inference.remote import RemoteBackend
from codetune.inference.sampling import Sampling
from codetune.models.files import find_model
from tests.interop import runtimes
from tests.serve.clients import infill_body

TOKENS = 1900
LINES = 6
EVERY = 3  # Characters between requests.
FEWER = 8


def prefixes(generator):
    """Return the text before the cursor at each request, from where the file has 1,900 tokens."""
    text = next(record["content"] for record in corpus.files() if record["path"] == "scrapy/core/engine.py")
    start = (
        text.index("\n", len(generator.text_of(generator.encoder.encode([text])[0][:TOKENS].tolist()))) + 1
    )
    found = []
    lines = 0
    for line in text[start:].splitlines(keepends=True):
        indent = len(line) - len(line.lstrip())
        if line.strip() and lines < LINES:
            found += [text[: start + typed] for typed in range(indent + 1, len(line) - 1, EVERY)]
            lines += 1
        start += len(line)
    return found


@contextmanager
def codetune_server(folder=None):
    port = runtimes.free_port()
    command = [sys.executable, "-m", "codetune", "serve", "--model", corpus.SMOLLM2, "--port", str(port)]
    with runtimes.server(command, folder or corpus.WORK, f"http://127.0.0.1:{port}/v1/models"):
        yield f"http://127.0.0.1:{port}"


@contextmanager
def llama_server():
    gguf = corpus.WORK / "smollm2-f32.gguf"
    if not gguf.exists():
        script = runtimes.TOOLS / "llama.cpp/convert_hf_to_gguf.py"
        weights = snapshot_download(corpus.SMOLLM2, allow_patterns=["*.json", "*.safetensors"])
        runtimes.with_transformers_4(script, weights, "--outtype", "f32", "--outfile", gguf)
    port = runtimes.free_port()
    command = [
        runtimes.TOOLS / "llama/bin/llama-server",
        "-m",
        gguf,
        "--port",
        port,
        "--threads",
        usable_cores(),
    ]
    with runtimes.server(
        list(map(str, [*command, "-c", 4096])), corpus.WORK, f"http://127.0.0.1:{port}/health"
    ):
        yield f"http://127.0.0.1:{port}"


def timed(name, url, bodies):
    """Return the median time, and the first line of each answer."""
    times, lines = [], []
    with httpx2.Client(timeout=300, trust_env=False) as client:
        for body in bodies:
            started = time.perf_counter()
            lines.append(client.post(url, json=body).raise_for_status().json()["content"].partition("\n")[0])
            times.append(time.perf_counter() - started)
    print(
        f"{name}: median {statistics.median(times):.3f} s, slowest {max(times):.2f} s, of {len(times)}",
        flush=True,
    )
    return statistics.median(times), lines


def main():
    generator = Generator(find_model(corpus.SMOLLM2), False)
    typed = prefixes(generator)
    bodies = [infill_body(prefix, "\n") for prefix in typed]
    with codetune_server() as url:
        ours, lines = timed("codetune", f"{url}/infill", bodies)

    prompts = [Prompter(generator).code(Code(prefix), 2048) for prefix in typed]
    print(f"Prompts have {min(len(p.request.ids) for p in prompts):,} tokens or more")
    peer = RemoteBackend("http://127.0.0.1", None, generator)
    greedy = Sampling(max_new_tokens=128)
    with llama_server() as url:
        asked = [peer._body(prompt.request, greedy) for prompt in prompts]
        asked = [body | {"stream": False, "stop": ["\n"], "n_predict": 128} for body in asked]
        llama, _ = timed("llama-server", f"{url}/completion", asked)

    # The old server has no cache, and would write on after the line unless it is told to stop.
    with codetune_server(own_code().parent) as url:
        old, old_lines = timed(
            "30212c6", f"{url}/infill", [body | {"stop": ["\n"]} for body in bodies[::FEWER]]
        )
    same = sum(new == before for new, before in zip(lines[::FEWER], old_lines, strict=True))
    print(f"{ours / old:.3f}x the time of 30212c6, and {ours / llama:.2f}x that of llama-server")
    print(f"{same} of {len(old_lines)} lines are the same as without the cache")


if __name__ == "__main__":
    main()
