"""Starts the runtimes that `make interop` installed, on loopback, as a model's card says to."""

import json
import os
import re
import shlex
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

TOOLS = Path(__file__).parents[2] / "build" / "interop"
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def ask(url, **body):
    data = json.dumps(body).encode() if body else None
    with _OPENER.open(
        urllib.request.Request(url, data, {"Content-Type": "application/json"}), timeout=120
    ) as reply:
        return json.load(reply)


def run(command, folder=None, input=None, **env):
    done = subprocess.run(
        list(map(str, command)), cwd=folder, env=os.environ | env, input=input, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def with_transformers_4(*arguments, **more):
    return run([sys.executable, *arguments], PYTHONPATH=str(TOOLS / "transformers4"), **more)


def from_card(final, start):
    """The arguments of the command that starts so."""
    return shlex.split(re.search(rf"^{start} (.*)", (final / "README.md").read_text(), re.MULTILINE)[1])


def convert(final):
    if not (final / "model.gguf").exists():
        script = "llama.cpp/convert_hf_to_gguf.py"
        with_transformers_4(TOOLS / script, *from_card(final, f"python {script}"), folder=final)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def server(command, folder, health, **env):
    with (
        (folder / "server.log").open("w") as log,
        subprocess.Popen(command, cwd=folder, env=os.environ | env, stdout=log, stderr=log) as process,
    ):
        try:
            for _ in range(600):
                assert process.poll() is None, (folder / "server.log").read_text()[-3000:]
                with suppress(OSError):
                    ask(health)
                    break
                time.sleep(0.1)
            yield
        finally:
            process.terminate()


@contextmanager
def llama_server(final):
    convert(final)
    port = free_port()
    command = [TOOLS / "llama/bin/llama-server", *from_card(final, "llama-server"), "--port", str(port)]
    with server([*command, "--threads", "1"], final, f"http://127.0.0.1:{port}/health"):
        yield f"http://127.0.0.1:{port}"


@contextmanager
def ollama(final, home):
    if "FROM ./model.gguf" in (final / "Modelfile").read_text():
        convert(final)
    program, host = TOOLS / "ollama/bin/ollama", f"127.0.0.1:{free_port()}"
    env = {"HOME": str(home), "OLLAMA_HOST": host, "OLLAMA_NO_CLOUD": "1"}
    with server([program, "serve"], home, f"http://{host}/api/version", **env):
        run([program, *from_card(final, "ollama")], final, **env)
        yield f"http://{host}"


PREDICT = Path(__file__).with_name("predict.py")


def in_transformers_4(*questions):
    return json.loads(with_transformers_4(PREDICT, input=json.dumps(questions, default=str)))
