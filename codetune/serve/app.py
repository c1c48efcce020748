"""The routes: who may ask, how much, and what a failure looks like."""

import hmac
import json
import logging
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from pathlib import Path

import orjson
import pydantic
from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from codetune.errors import CodetuneError, first_line
from codetune.inference.remote import BackendError
from codetune.serve.answering import Done
from codetune.serve.engine import MOST_WAITING, BusyError, Engine
from codetune.serve.protocols import Body, Chat, Completion, Infill, Json
from codetune.serve.settings import is_loopback

log = logging.getLogger(__name__)

LARGEST_BODY = 1_000_000
_CLIENT_HAS_GONE = 499  # nginx's status for that.


def make_app(engine: Engine, api_key: str | None) -> FastAPI:
    """Return the web application, with a route for each protocol."""
    folder = Path(engine.answerer.completer.generator.files.id)
    name = folder.parent.name if folder.name == "final" else folder.name

    async def admit(request: Request) -> None:
        """Refuse a request that lacks the API key, or if there is no key, one that may come from a web page."""
        if request.url.path == "/health":
            return
        if api_key:
            given = request.headers.get("authorization", "").partition(" ")[2]
            if not hmac.compare_digest(given.encode(), api_key.encode()):
                raise HTTPException(401, "The API key is missing or wrong. Send it as a bearer token.")
            return
        # A web page can reach loopback too: by pointing its own domain there, or with a no-cors request.
        asks_for_localhost = is_loopback(request.url.hostname or "")
        if not asks_for_localhost or request.headers.get("sec-fetch-mode") == "no-cors":
            raise HTTPException(403, "Without --api-key, only programs that ask for localhost are answered.")

    async def respond(request: Request, kind: type[Body]) -> Response:
        """Read a request in the protocol `kind`, and answer it whole, as a stream, or with an error."""
        try:
            body = kind.model_validate_json(_without_half_characters(await _content(request)))
            question = body.question()
            if question.only_warms and not question.is_completion:  # There is nothing to read ahead.
                events = _only(engine.answerer.nothing())
            else:
                events = engine.run(question, _editor_of(request), _until_closed(request))
            events = _logged(events, request.url.path)
            if body.stream:
                first = await anext(events)  # So that a failure before the first text still gets its status.
                return StreamingResponse(_sent(first, events, body, name), media_type="text/event-stream")
            done = [event async for event in events if isinstance(event, Done)]
            if not done:
                return Response(status_code=_CLIENT_HAS_GONE)
            return JSONResponse(body.reply(done[0].answer.text, done[0], name))
        except (ClientDisconnect, StopAsyncIteration):
            return Response(status_code=_CLIENT_HAS_GONE)
        except Exception as error:
            return await fail(request, error)

    async def fail(request: Request, error: Exception) -> Response:
        status, content = _explained(error)
        log.info("%.100r failed with %d: %s", request.url.path, status, content["error"]["message"])
        return JSONResponse(content, status)

    app = FastAPI(openapi_url=None, dependencies=[Depends(admit)], exception_handlers={HTTPException: fail})

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await respond(request, Completion)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await respond(request, Chat)

    @app.post("/infill")
    async def infill(request: Request) -> Response:
        return await respond(request, Infill)

    @app.get("/health")
    async def health() -> Response:
        return JSONResponse({"status": "ok"})

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [entry(name)]})

    @app.get("/v1/models/{asked:path}")
    async def model(asked: str) -> Response:
        return JSONResponse(entry(asked))

    def entry(model: str) -> Json:
        return {"id": model, "object": "model", "created": 0, "owned_by": "codetune"}

    return app


async def _content(request: Request) -> bytearray:
    """Return a request's body, and refuse one that is too large without reading all of it."""
    content = bytearray()
    stated = int(request.headers.get("content-length", 0))
    if stated <= LARGEST_BODY:
        async for part in request.stream():
            content += part
            if len(content) > LARGEST_BODY:
                break
    if max(stated, len(content)) > LARGEST_BODY:
        raise HTTPException(413, f"The body has over {LARGEST_BODY:,} bytes. Send less of the file.")
    return content


def _without_half_characters(content: bytearray) -> bytes:
    """Drop half an emoji, which an editor leaves where it cuts a text by UTF-16 units or by bytes."""
    text = content.decode("utf-8-sig", errors="ignore")
    # Writing the JSON again turns an escape such as \ud83d into a lone surrogate, which encoding then drops.
    with suppress(ValueError, RecursionError):  # pydantic says where JSON is wrong.
        text = json.dumps(json.loads(text), ensure_ascii=False)
    return text.encode(errors="ignore")


def _editor_of(request: Request) -> str:
    """Return what tells one editor from another, as far as a request shows it."""
    return f"{request.client and request.client.host} {request.headers.get('user-agent')}"


async def _only(done: Done) -> AsyncGenerator[str | Done]:
    yield done


async def _logged(events: AsyncGenerator[str | Done], route: str) -> AsyncGenerator[str | Done]:
    """Pass the events on, and log a line for the answer. It has none of the user's text."""
    started = time.monotonic()
    async with aclosing(events):
        async for event in events:
            if isinstance(event, Done):
                answer = event.answer
                read = f"{answer.prompt_tokens:,} tokens read ({answer.cached:,} from the cache)"
                seconds = time.monotonic() - started
                log.info("%s: %s, %d written, in %.2f s.", route, read, answer.tokens, seconds)
            yield event


async def _until_closed(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


async def _sent(
    first: str | Done, events: AsyncGenerator[str | Done], body: Body, name: str
) -> AsyncGenerator[bytes]:
    """Yield `first`, which was taken from `events`, and the rest as server-sent events. `name` is the model's."""

    def encoded(event: str | Done) -> bytes:
        if isinstance(event, str):
            return _data(body.reply(event, done=None, name=name))
        last = body.reply("", event, name)
        usage = last.pop("usage", None)  # OpenAI streams it only on request, in an event of its own.
        if usage and (body.stream_options or {}).get("include_usage"):
            return _data(last) + _data(last | {"choices": [], "usage": usage})
        return _data(last)

    async with aclosing(events):
        try:
            yield encoded(first)
            async for event in events:
                yield encoded(event)
        except Exception as error:
            _, content = _explained(error)
            log.warning("An answer broke off: %s", content["error"]["message"])
            yield _data(content)
    if not isinstance(body, Infill):  # Only OpenAI's streams end with this mark.
        yield b"data: [DONE]\n\n"


def _data(content: Json) -> bytes:
    return b"data: " + orjson.dumps(content) + b"\n\n"


def _explained(error: Exception) -> tuple[int, Json]:
    """Return an error's status, and its body in OpenAI's shape."""
    status = 400
    message = str(error)
    field = None
    if isinstance(error, HTTPException):
        status = error.status_code
        message = error.detail
    elif isinstance(error, pydantic.ValidationError):
        # A field with several allowed types has a problem for each. "Too long" is the most useful of them.
        problems = error.errors()
        problem = next((found for found in problems if found["type"].endswith("too_long")), problems[0])
        field = str(problem["loc"][0]) if problem["loc"] else None
        message = (
            "Tool calls are not served. Leave out tools."
            if field == "tools"
            else f"{field or 'The body'}: {problem['msg']}."
        )
    elif isinstance(error, BusyError):
        status = 429
        message = f"{MOST_WAITING} requests are waiting already. Try again in a moment."
    elif isinstance(error, BackendError):
        status = 400 if error.status == 400 else 502
    elif not isinstance(error, CodetuneError):
        status = 500
        message = f"{type(error).__name__}: {first_line(error)}."
    usual_kind = "server_error" if status >= 500 else "invalid_request_error"
    kind = {401: "authentication_error", 429: "rate_limit_error"}.get(status, usual_kind)
    return status, {"error": {"message": message, "type": kind, "param": field, "code": None}}
