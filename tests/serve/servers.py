"""codetune's server in a thread, and a stand-in for llama-server and vLLM."""

import json
import socket
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import openai
import uvicorn

from codetune.completion.completer import Completer
from codetune.completion.policy import policy_of
from codetune.inference.generator import Generator
from codetune.inference.remote import RemoteBackend
from codetune.models.files import find_model
from codetune.retrieval.checkout import Checkout
from codetune.serve.answering import Answerer
from codetune.serve.app import make_app
from codetune.serve.engine import Engine


@contextmanager
def serving(model, backend=None, api_key=None, generator=None, repo=None, **policy):
    """Yields OpenAI's own client."""
    generator = generator or Generator(find_model(str(model)), False)
    backend = RemoteBackend(backend, None, generator) if backend else generator
    completer = Completer(generator, backend, policy_of(**policy))
    checkout = Checkout(Path(repo), (), completer.indexing) if repo else None
    engine = Engine(Answerer(completer, checkout))
    server = uvicorn.Server(
        uvicorn.Config(
            make_app(engine, api_key), log_config=None, lifespan="off", timeout_graceful_shutdown=1
        )
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        with openai.OpenAI(base_url=url, api_key=api_key or "none", max_retries=0, timeout=60) as client:
            yield client
        server.should_exit = True
        thread.join()


def post(client, path, **body):
    """To a path outside /v1."""
    return client.post(str(client.base_url).removesuffix("/v1/") + path, body=body, cast_to=object)


def eventually(condition):
    for _ in range(3000):
        if condition():
            return True
        time.sleep(0.01)
    return False


class Backend(ThreadingHTTPServer):
    """It answers with `pieces`, and then ends as `reason` says. None breaks off.

    A piece is a text, or a text with its `logprobs`.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.pieces, self.reason, self.status, self.detokenized = [], "stop", 200, None
        self.requests, self.closed = [], threading.Event()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_POST(self):
        server = self.server
        server.requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response(server.status)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        if server.status != 200 or self.path == "/detokenize":
            self.wfile.write(
                json.dumps({"error": {"message": "Out of memory"}, "content": server.detokenized}).encode()
            )
            return
        with suppress(OSError):
            for piece in server.pieces:
                self.send(piece if isinstance(piece, tuple) else (piece, None), None)
            if server.reason:
                self.send(("", None), server.reason)
        server.closed.set()

    def send(self, piece, reason):
        choice = {"text": piece[0], "logprobs": piece[1], "finish_reason": reason}
        self.wfile.write(f"data: {json.dumps({'choices': [choice]})}\n\n".encode())


@contextmanager
def running_backend():
    with Backend() as backend:
        threading.Thread(target=backend.serve_forever, args=(0.01,), daemon=True).start()
        yield backend
        backend.shutdown()
