"""Generates with llama-server or vLLM. Both take token ids at /v1/completions, and ignore each other's fields."""

import json
import logging
import re
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from typing import Any

import httpx2

from codetune.errors import CodetuneError, UsageError, first_line
from codetune.inference.generator import Generator
from codetune.inference.logprobs import TOP_TOKENS, Chances
from codetune.inference.requests import Ending, Request
from codetune.inference.sampling import Sampling
from codetune.network import redact_url

log = logging.getLogger(__name__)

_SECONDS_OF_SILENCE = 300
_LONGEST_REASON = 300  # Characters of a backend's own message.
_PROBE = "def f(x):\n    return 12 + x"


class BackendError(CodetuneError):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status  # The backend's own, if it answered.


class RemoteBackend:
    def __init__(self, url: str, api_key: str | None, generator: Generator) -> None:
        self._url = url.rstrip("/").removesuffix("/v1")
        self._generator = generator
        self._has_warned = False
        # The key and the user's code go to the named server alone, through no proxy and no redirect.
        self._client = httpx2.Client(
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            timeout=_SECONDS_OF_SILENCE,
            verify=ssl.create_default_context(),
            trust_env=False,
            follow_redirects=False,
            limits=httpx2.Limits(max_keepalive_connections=0),
        )
        control = generator.encoder.control
        self._code_ends = [number for text, number in control.items() if re.search("fim|file|repo", text)]

    def check(self) -> None:
        """Refuse a backend with another tokenizer. It must decode a sample, and our highest added id, as we do."""
        generator = self._generator
        # Tuning adds tokens at the end, so the highest id tells a tuned model from its base.
        added = [*self._code_ends, *generator.idioms.values(), *generator.stops]
        if generator.knows_spy:
            added.append(generator.tokenizer.size - 1)
        ids = [*generator.encoder.encode([_PROBE])[0].tolist(), max(added)]
        text = self._detokenized(ids)
        if isinstance(text, str) and _without_spaces(text) != _without_spaces(generator.text_of(ids)):
            raise UsageError(
                f"{redact_url(self._url)} has another tokenizer than --model. Start it with that model."
            )

    def _detokenized(self, ids: list[int]) -> object:
        """Return the backend's text for the ids. It is empty if one is unknown, and None if the backend cannot tell."""
        try:
            with self._request("/detokenize", {"tokens": ids}) as response:
                found = json.loads(response.read())
                return found.get("content", found.get("prompt"))  # llama-server's field, or else vLLM's.
        except BackendError as error:
            if error.status in (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED):
                return None
            if error.status == HTTPStatus.INTERNAL_SERVER_ERROR:
                return ""
            raise

    def stream(self, request: Request, sampling: Sampling, on_text: Callable[[str, float], bool]) -> Ending:
        """Call `on_text` with each piece of the answer and its chance, until it returns True.

        Closing the connection stops the backend.
        """
        tokens = 0
        reason = None
        chances = Chances(request.constraint.starts)
        with self._request("/v1/completions", self._body(request, sampling)) as response:
            for message in httpx2.EventSource(response):
                if message.data == "[DONE]":
                    continue
                event = json.loads(message.data)
                if "error" in event:
                    raise BackendError(f"The backend failed: {str(event['error'])[:_LONGEST_REASON]}")
                for choice in event["choices"]:
                    if choice["text"]:
                        tokens += 1
                    reason = choice.get("finish_reason")
                    if request.wants_chances and choice["text"] and not choice.get("logprobs"):
                        self._warn_of_no_chances()
                    if on_text(choice["text"], chances.of(choice)) and not reason:
                        return Ending(tokens, has_ended=False)
                # The backend's own count, once it comes, replaces the count of pieces.
                tokens = (event.get("usage") or {}).get("completion_tokens", tokens)
        if reason is None:
            raise BackendError(f"{redact_url(self._url)} broke off its answer. See its log.")
        return Ending(tokens, has_ended=reason == "stop")

    def read(self, request: Request) -> None:
        """Have the backend read a prompt into its cache."""
        self.stream(request, Sampling(max_new_tokens=1), lambda text, chance: True)

    def _warn_of_no_chances(self) -> None:
        if not self._has_warned:
            log.warning("%s sent a token without its logprobs, so it counts as sure.", redact_url(self._url))
        self._has_warned = True

    def _body(self, request: Request, sampling: Sampling) -> dict[str, Any]:
        generator = self._generator
        starts = request.constraint.starts
        stops = [generator.text_of([number]) for number in generator.stops]
        body = {
            "prompt": request.ids,
            "max_tokens": sampling.max_new_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k,
            "min_p": 0,
            "seed": sampling.seed,
            "stream": True,
            "stream_options": {"include_usage": True},
            "stop": stops[:4],  # vLLM takes no more.
            # vLLM's:
            "repetition_penalty": sampling.repetition_penalty,
            "stop_token_ids": [*generator.stops, *(() if request.is_chat else self._code_ends)],
            "spaces_between_special_tokens": False,
            # llama-server's:
            "repeat_penalty": sampling.repetition_penalty,
            "preserved_tokens": stops,
            "cache_prompt": True,  # vLLM caches without being asked.
        }
        if request.wants_chances:
            body["logprobs"] = TOP_TOKENS
        if starts:  # The same constraint, for llama-server and then for vLLM.
            body["grammar"] = f"root ::= ({' | '.join(map(_literal, starts))}) .*"
            body["structured_outputs"] = {"regex": "(" + "|".join(map(_escaped, starts)) + r")[\s\S]*"}
        return body

    @contextmanager
    def _request(self, path: str, body: dict[str, Any]) -> Iterator[httpx2.Response]:
        """Yield a successful response, and turn every failure while it is read into a BackendError."""
        name = redact_url(self._url)
        try:
            with self._client.stream("POST", self._url + path, json=body) as response:
                if not response.is_success:
                    reason = response.reason_phrase
                    with suppress(ValueError, LookupError, TypeError):
                        reason = json.loads(response.read())["error"]["message"]
                    status = response.status_code
                    message = f"{name} answered with status {status}: {str(reason)[:_LONGEST_REASON]}"
                    raise BackendError(message, status)
                yield response
        except (httpx2.SSEError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise BackendError(
                f"{name} does not answer as llama-server and vLLM do. Check --backend."
            ) from error
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            raise BackendError(
                f"{name} could not be reached ({first_line(error)}). Check --backend."
            ) from error


def _without_spaces(text: str) -> str:
    return "".join(text.split())


def _literal(text: str) -> str:
    """Return a text as a string of llama.cpp's grammars."""
    return '"' + "".join(f"\\U{ord(character):08X}" for character in text) + '"'


def _escaped(text: str) -> str:
    """Return a text as a regular expression that each of vLLM's engines reads alike."""
    return re.sub(r"[^\w\x80-\U0010ffff]", lambda found: f"\\x{ord(found[0]):02x}", text)
