"""The whole of `codetune serve`, top to bottom."""

import logging
import socket

import uvicorn

from codetune.errors import CodetuneError
from codetune.inference.answers import Backend
from codetune.inference.generator import Generator
from codetune.inference.remote import BackendError, RemoteBackend
from codetune.models.files import find_model
from codetune.serve.app import make_app
from codetune.serve.engine import Engine
from codetune.serve.settings import ServeSettings

log = logging.getLogger(__name__)


def run(settings: ServeSettings) -> None:
    generator = Generator(find_model(settings.model), settings.trust_remote_code)
    with _listen(settings.host, settings.port) as listener:  # Before the weights, which may take minutes.
        engine = Engine(generator, _backend(generator, settings), settings.suffix)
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


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise CodetuneError(
            f"Nothing can listen at {host}:{port} ({error.strerror}). Check --host and --port."
        ) from error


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
