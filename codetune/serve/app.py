"""The routes: who may ask, how much, and what a failure looks like."""

import hmac
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing
from pathlib import Path

import orjson
import pydantic
from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from codetune.errors import CodetuneError, first_line
from codetune.inference.answers import Answer
from codetune.inference.remote import BackendError
from codetune.serve.engine import MOST_WAITING, BusyError, Done, Engine
from codetune.serve.protocols import Body, Chat, Completion, Infill, Json
from codetune.serve.settings import is_loopback

log = logging.getLogger(__name__)

LARGEST_BODY = 1_000_000


def make_app(engine: Engine, api_key: str | None) -> FastAPI:
    """Return the web application, with a route for each protocol."""
    folder = Path(engine.generator.files.id)
    name = folder.parent.name if folder.name == "final" else folder.name

    async def admit(request: Request) -> None:
        if api_key:
            given = request.headers.get("authorization", "").partition(" ")[2]
            if not hmac.compare_digest(given.encode(), api_key.encode()):
                raise HTTPException(401, "The API key is missing or wrong. Send it as a bearer token.")
        elif (
            not is_loopback(request.url.hostname or "") or request.headers.get("sec-fetch-mode") == "no-cors"
        ):
            # A web page can reach loopback too, under its own name or without reading the reply.
            raise HTTPException(403, "Without --api-key, only programs that ask for localhost are answered.")

    async def respond(request: Request, kind: type[Body]) -> Response:
        try:
            body = kind.model_validate_json(await _content(request))
            if isinstance(body, Infill) and body.n_predict == 0:
                return JSONResponse(body.reply("", Done(Answer("", "", 0, True, None), 0), name))
            events = engine.run(body.question(), _until_closed(request))
            if body.stream:  # A failure before the first text still gets its status.
                return StreamingResponse(
                    _sent(await anext(events), events, body, name), media_type="text/event-stream"
                )
            done = [event async for event in events if isinstance(event, Done)]
            return (
                JSONResponse(body.reply(done[0].answer.text, done[0], name))
                if done
                else Response(status_code=499)
            )
        except (ClientDisconnect, StopAsyncIteration):
            return Response(status_code=499)
        except Exception as error:
            return await fail(request, error)

    async def fail(request: Request, error: Exception) -> Response:
        status, content = _explained(error)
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


async def _until_closed(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


async def _sent(
    first: str | Done, events: AsyncGenerator[str | Done], body: Body, name: str
) -> AsyncGenerator[bytes]:
    """Yield an answer as server-sent events."""

    def encoded(event: str | Done) -> bytes:
        if isinstance(event, str):
            return _data(body.reply(event, None, name))
        last = body.reply("", event, name)
        usage = last.pop("usage", None)
        if usage and (body.stream_options or {}).get("include_usage"):
            return _data(last) + _data(last | {"choices": [], "usage": usage})
        return _data(last)

    async with aclosing(events):
        try:
            yield encoded(first)
            async for event in events:
                yield encoded(event)
        except Exception as error:
            yield _data(_explained(error)[1])
    if not isinstance(body, Infill):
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
        problem = error.errors()[0]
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
        log.warning("%s", error)
    elif not isinstance(error, CodetuneError):
        status = 500
        message = f"{type(error).__name__}: {first_line(error)}."
        log.error("A request failed. %s", message)
    kind = {401: "authentication_error", 429: "rate_limit_error"}.get(status, "invalid_request_error")
    return status, {
        "error": {
            "message": message,
            "type": "server_error" if status >= 500 else kind,
            "param": field,
            "code": None,
        }
    }
