"""The whole of `codetune serve`, top to bottom."""

import logging
import socket
from contextlib import ExitStack
from dataclasses import fields, replace
from pathlib import Path

import uvicorn

from codetune.completion.completer import Completer
from codetune.completion.policy import Policy, policy_of
from codetune.errors import CodetuneError, UsageError
from codetune.inference.generator import Generator
from codetune.inference.remote import BackendError, RemoteBackend
from codetune.models.files import find_model
from codetune.models.winner import read_winner
from codetune.retrieval.checkout import Checkout
from codetune.serve.answering import Answerer
from codetune.serve.app import make_app
from codetune.serve.engine import Engine
from codetune.serve.settings import ServeSettings
from codetune.units import counted

log = logging.getLogger(__name__)

_SNIPPET_TOKENS_WITH_A_BACKEND = 256  # Snippets in the prompt are a backend's only way to use a repository.
_POLICY = [field.name for field in fields(Policy)]


def run(settings: ServeSettings) -> None:
    settings = _with_tuned_settings(settings)
    generator = Generator(find_model(settings.model), settings.trust_remote_code)
    with ExitStack() as stack:
        listener = stack.enter_context(_listen(settings.host, settings.port))  # Before the slow steps.
        backend = None
        if settings.backend:
            backend = RemoteBackend(settings.backend, settings.backend_api_key, generator)
        completer = Completer(generator, backend or generator, _policy(settings))
        checkout = _checkout(settings, completer)
        if checkout:
            stack.enter_context(checkout.followed())
        if backend:
            _check_model_of(backend)
        else:
            generator.warm_up()
        if not completer.takes_suffix:
            log.info("This model does not fill in the middle, so it sees only the text before the cursor.")
        engine = Engine(Answerer(completer, checkout))
        config = uvicorn.Config(
            make_app(engine, settings.api_key),
            log_level="warning",
            lifespan="off",
            timeout_graceful_shutdown=1,
        )
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        port = listener.getsockname()[1]  # The system has chosen it if --port is 0.
        log.info("Serving %s at http://%s:%d/v1. Ctrl-C stops it.", settings.model, host, port)
        uvicorn.Server(config).run([listener])


def _with_tuned_settings(settings: ServeSettings) -> ServeSettings:
    """For the folder of `codetune tune`, fill in the settings that scored best where the user has set none."""
    winner = read_winner(Path(settings.model).expanduser())
    if winner is None:
        return settings
    repo = settings.repo
    if repo is None and winner.repo:
        repo = Path(winner.repo)
    if repo and not repo.is_dir():
        raise CodetuneError(f"{repo} is not a folder. Name the checkout with --repo.")
    log.info(
        "Taking up what scored best: %s, %s retrieval.", winner.model, "with" if winner.repo else "without"
    )
    policy = {name: getattr(winner, name) for name in _POLICY if getattr(settings, name) is None}
    if settings.backend and policy.get("retrieval_tokens") == 0:
        # Tuning used no snippets, but a backend has no other way to use a repository. So take the default.
        del policy["retrieval_tokens"]
    return replace(settings, repo=repo, exclude=(*winner.exclude, *settings.exclude), **policy)


def _policy(settings: ServeSettings) -> Policy:
    """Return the policy of the settings, with room for snippets if a backend is to draw on a repository."""
    policy = policy_of(**{name: getattr(settings, name) for name in _POLICY})
    needs_snippets = settings.backend and settings.repo
    if not needs_snippets or policy.retrieval_tokens:
        return policy
    if settings.retrieval_tokens == 0:
        raise UsageError("With --backend, --repo gives only snippets. Set --retrieval-tokens above 0.")
    return replace(policy, retrieval_tokens=_SNIPPET_TOKENS_WITH_A_BACKEND)


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise CodetuneError(
            f"Nothing can listen at {host}:{port} ({error.strerror}). Check --host and --port."
        ) from error


def _checkout(settings: ServeSettings, completer: Completer) -> Checkout | None:
    """Index the folder of --repo, if there is one, and log how suggestions will draw on it."""
    if settings.repo is None:
        return None
    checkout = Checkout(settings.repo, settings.exclude, completer.indexing)
    if not checkout.index.files:
        raise CodetuneError(
            f"{settings.repo} has no code to retrieve. Check --repo, --exclude and any .gitignore."
        )
    files = f"the {counted(len(checkout.index.files), 'file')} of {settings.repo}"
    if completer.is_in_process:
        log.info("Suggestions draw on counts of what follows what in %s.", files)
    if tokens := completer.policy.retrieval_tokens:
        log.info("Each prompt gets up to %d tokens from %s.", tokens, files)
    return checkout


def _check_model_of(backend: RemoteBackend) -> None:
    try:
        backend.check()
    except BackendError as error:  # It may still be starting.
        log.warning("%s It was not checked that it has this model.", error)
