"""The requests and replies of OpenAI's two completion routes and of llama.cpp's /infill. Other fields are ignored."""

import random
import time
import uuid
from dataclasses import replace
from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field

from codetune.completion.code import Code, end_of
from codetune.completion.completer import Limits
from codetune.inference.sampling import Sampling
from codetune.inference.turns import Turn, messages_of
from codetune.serve.answering import Done, Question
from codetune.serve.templates import taken_apart

Json = dict[str, Any]

_CODE_TOKENS = 256
_CHAT_TOKENS = 2048
_LINES_THAT_EDITORS_SEND = 256
_ANY_SEED = -1  # In llama.cpp's protocol.
# A request's values are brought into these ranges, and not refused. A lower temperature counts as 0.
_LOWEST_TEMPERATURE = 1e-4
_LOWEST_TOP_P = 1e-9
_HIGHEST_TOP_K = 2**30
_SEEDS = 2**32
_Stop = Annotated[str, Field(max_length=256)]


class Body(pydantic.BaseModel, allow_inf_nan=False):
    model: str | None = None
    stream: bool | None = None
    stream_options: Json | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=64)] | None = None
    max_tokens: Annotated[int, Field(ge=1)] | Literal[-1] | None = None  # -1 leaves it to the server.
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: int | None = None
    seed: int | None = None
    # llama.cpp's. An `n_predict` of 0 only warms the server.
    n_predict: int | None = None
    n_indent: int | None = None
    t_max_predict_ms: float | None = None
    n: Literal[1] | None = None
    echo: Literal[False] | None = None
    logprobs: Literal[False] | None = None

    _id: str = pydantic.PrivateAttr(default_factory=lambda: uuid.uuid4().hex)
    _created: int = pydantic.PrivateAttr(default_factory=lambda: int(time.time()))

    def question(self) -> Question:
        raise NotImplementedError

    def reply(self, text: str, done: Done | None, name: str) -> Json:
        """Return the whole reply, or with `stream` one piece of it. Only the last piece has `done`."""
        raise NotImplementedError

    def _question(self, content: Any, usual_limit: int, wants_line_end: bool = True) -> Question:
        """Join the code or messages with the request's limits. `usual_limit` is the default for `max_tokens`."""
        stop = [self.stop] if isinstance(self.stop, str) else self.stop or []
        asked = [count for count in (self.n_predict, self.max_tokens) if count and count > 0]
        limit = asked[0] if asked else usual_limit
        milliseconds = self.t_max_predict_ms or 0
        limits = Limits(
            self._sampling(limit),
            stop,
            least_indent=self.n_indent or 0,
            seconds=milliseconds / 1000 if milliseconds > 0 else None,
            wants_line_end=wants_line_end,
        )
        return Question(content, limits, only_warms=self.n_predict == 0)

    def _sampling(self, max_new_tokens: int) -> Sampling:
        if self.temperature is None or self.temperature < _LOWEST_TEMPERATURE:
            return Sampling(max_new_tokens=max_new_tokens)
        seed = random.getrandbits(32) if self.seed is None or self.seed == _ANY_SEED else self.seed
        return Sampling(
            max_new_tokens=max_new_tokens,
            temperature=self.temperature,
            seed=seed % _SEEDS,
            top_k=min(max(self.top_k or 0, 0), _HIGHEST_TOP_K),
            top_p=1.0 if self.top_p is None else max(self.top_p, _LOWEST_TOP_P),
        )

    def _openai_reply(self, kind: str, choice: Json, done: Done | None, name: str) -> Json:
        reason = None
        if done:
            reason = "length" if done.answer.is_cut_short else "stop"
        reply = {
            "id": f"cmpl-{self._id}",
            "object": kind,
            "created": self._created,
            "model": self.model or name,
        }
        reply["choices"] = [{"index": 0, **choice, "logprobs": None, "finish_reason": reason}]
        if done:
            read = done.answer.prompt_tokens
            written = done.answer.tokens
            reply["usage"] = {
                "prompt_tokens": read,
                "completion_tokens": written,
                "total_tokens": read + written,
            }
        return reply


class Completion(Body):
    prompt: str | Annotated[list[str], Field(min_length=1, max_length=1)]
    suffix: str | None = None

    def question(self) -> Question:
        prompt = "".join(self.prompt)
        code = taken_apart(prompt)
        is_template = code != Code(prompt)
        if self.suffix or not is_template:  # A request with a suffix of its own is taken literally.
            code = Code(prompt, self.suffix)
        # Editors insert the whole answer. If the suffix has a newline, a final one in the answer would double it.
        has_line_end = "\n" in (code.suffix or "")
        return self._question(code, _CODE_TOKENS, wants_line_end=not has_line_end)

    def reply(self, text: str, done: Done | None, name: str) -> Json:
        return self._openai_reply("text_completion", {"text": text}, done, name)


class Chat(Body):
    messages: Annotated[list[Turn], Field(min_length=1)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    tools: Annotated[list[Any], Field(max_length=0)] | None = None

    def question(self) -> Question:
        return self._question(messages_of(self.messages), self.max_completion_tokens or _CHAT_TOKENS)

    def reply(self, text: str, done: Done | None, name: str) -> Json:
        kind, key = ("chat.completion.chunk", "delta") if self.stream else ("chat.completion", "message")
        role = {} if self._has_named_role else {"role": "assistant"}
        self._has_named_role = True
        return self._openai_reply(kind, {key: role | {"content": text}}, done, name)

    _has_named_role: bool = False


class Extra(pydantic.BaseModel):
    filename: str = ""
    text: str


class Infill(Body):
    input_prefix: str
    input_suffix: str
    input_extra: Annotated[list[Extra], Field(max_length=256)] = []
    prompt: str = ""  # The end of the prefix.
    response_fields: Annotated[list[str], Field(max_length=64)] = []

    def question(self) -> Question:
        above = self.input_prefix
        if above.count("\n") >= _LINES_THAT_EDITORS_SEND:
            # The editor sends only the last lines, so the first of them changes as the cursor moves down, which
            # spoils the model's cache. Drop up to an eighth more, to start at a line that stays first for longer.
            above = end_of(above, most=len(above) - 1, fewest=len(above) * 7 // 8)
        others = [(extra.filename, extra.text) for extra in self.input_extra]
        code = Code(above + self.prompt, self.input_suffix, others)
        question = self._question(code, _CODE_TOKENS)
        # llama.vscode warms the server with its other files and no text.
        return question if code.prefix or code.suffix else replace(question, only_warms=True)

    def reply(self, text: str, done: Done | None, name: str) -> Json:
        reply: Json = {"index": 0, "content": text, "stop": done is not None}
        if done is None:
            return reply
        answer = done.answer
        timings = _timings("prompt", answer.prompt_tokens - answer.cached, answer.reading_seconds)
        timings |= _timings("predicted", answer.tokens, answer.writing_seconds)
        reply |= {
            "model": name,
            "stop_type": "limit" if answer.is_cut_short else "eos",
            "tokens_predicted": answer.tokens,
            "tokens_evaluated": answer.prompt_tokens,
            "tokens_cached": answer.prompt_tokens + answer.tokens,
            "truncated": False,  # Editors take it for an error, and a shortened prompt is none.
            "timings": timings | {"cache_n": answer.cached},
            "generation_settings": {"n_ctx": done.context},
        }
        return _chosen_fields(reply, self.response_fields) if self.response_fields else reply


def _timings(phase: str, tokens: int, seconds: float) -> Json:
    """Return llama.cpp's timing fields for one phase of an answer."""
    seconds = max(seconds, 1e-6)  # So that the rate never divides by zero.
    return {
        f"{phase}_n": tokens,
        f"{phase}_ms": 1000 * seconds,
        f"{phase}_per_token_ms": 1000 * seconds / max(tokens, 1),
        f"{phase}_per_second": tokens / seconds,
    }


def _chosen_fields(reply: Json, names: list[str]) -> Json:
    """Return the fields that `response_fields` asks for. A nested one is named as in timings/prompt_n."""
    flat = dict(reply)
    for name, value in reply.items():
        if isinstance(value, dict):
            flat |= {f"{name}/{inner}": part for inner, part in value.items()}
    return {name: flat[name] for name in names if name in flat}
