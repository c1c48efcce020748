"""The whole of `codetune serve`, top to bottom."""

import logging
import socket
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import uvicorn

from codetune.errors import CodetuneError
from codetune.inference.answers import Backend
from codetune.inference.devices import usual_prompt_tokens, usual_retrieval_tokens
from codetune.inference.generator import Generator
from codetune.inference.remote import BackendError, RemoteBackend
from codetune.models.files import find_model
from codetune.models.winner import read_winner
from codetune.retrieval.checkout import Checkout
from codetune.serve.answering import Answerer
from codetune.serve.app import make_app
from codetune.serve.context import Retrieval
from codetune.serve.engine import Engine
from codetune.serve.settings import ServeSettings
from codetune.units import counted

log = logging.getLogger(__name__)


def run(settings: ServeSettings) -> None:
    settings = _as_it_won(settings)
    generator = Generator(find_model(settings.model), settings.trust_remote_code)
    with ExitStack() as stack:
        listener = stack.enter_context(_listen(settings.host, settings.port))  # Before the slow steps.
        retrieval = _retrieval(settings)
        if retrieval:
            stack.enter_context(retrieval.checkout.followed())
        room = settings.prompt_tokens or usual_prompt_tokens()
        engine = Engine(Answerer(generator, _backend(generator, settings), settings.suffix, retrieval, room))
        config = uvicorn.Config(
            make_app(engine, settings.api_key),
            log_level="warning",
            lifespan="off",
            timeout_graceful_shutdown=1,
        )
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        log.info(
            "Serving %s at http://%s:%d/v1. Ctrl-C stops it.", settings.model, host, listener.getsockname()[1]
        )
        uvicorn.Server(config).run([listener])


def _as_it_won(settings: ServeSettings) -> ServeSettings:
    """For the folder of `codetune tune`, fill in the settings that scored best where the user has set none."""
    winner = read_winner(Path(settings.model).expanduser())
    if winner is None:
        return settings
    repo = settings.repo or (Path(winner.repo) if winner.repo else None)
    if repo and not repo.is_dir():
        raise CodetuneError(f"{repo} is not a folder. Name the checkout with --repo.")
    log.info(
        "Taking up what scored best: %s, %s retrieval.", winner.model, "with" if winner.repo else "without"
    )
    return replace(
        settings,
        repo=repo,
        exclude=(*winner.exclude, *settings.exclude),
        retrieval_tokens=settings.retrieval_tokens or winner.retrieval_tokens,
        suffix=winner.suffix if settings.suffix is None else settings.suffix,
    )


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise CodetuneError(
            f"Nothing can listen at {host}:{port} ({error.strerror}). Check --host and --port."
        ) from error


def _retrieval(settings: ServeSettings) -> Retrieval | None:
    if settings.repo is None:
        return None
    checkout = Checkout(settings.repo, settings.exclude)
    if not checkout.index.files:
        raise CodetuneError(
            f"{settings.repo} has no code to retrieve. Check --repo, --exclude and any .gitignore."
        )
    tokens = settings.retrieval_tokens or usual_retrieval_tokens()
    files = counted(len(checkout.index.files), "file")
    log.info("Each prompt gets up to %d tokens from the %s of %s.", tokens, files, settings.repo)
    return Retrieval(checkout, tokens)


def _backend(generator: Generator, settings: ServeSettings) -> Backend:
    if not settings.backend:
        generator.warm_up()
        return generator
    backend = RemoteBackend(settings.backend, settings.backend_api_key, generator)
    try:
        backend.check()
    except BackendError as error:  # It may still be starting.
        log.warning("%s It was not checked that it has this model.", error)
    return backend
