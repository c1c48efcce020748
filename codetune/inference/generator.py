"""A loaded model and tokenizer, and whether it expects chat prompts or SPy, a shorter spelling of Python.

An *idiom* is a frequent run of code that was added to the tokenizer as one token.
"""

import functools
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from codetune.encode.chat.masking import ChatEncoder
from codetune.encode.text import TextEncoder
from codetune.errors import CodetuneError
from codetune.inference.cache import CachedModel, can_reuse_cache
from codetune.inference.constraints import ConstrainedLogits, Constraint, TokenFilter
from codetune.inference.decoding import NextToken, decode
from codetune.inference.devices import load_for_inference, needs_four_bits, running
from codetune.inference.requests import Ending, Request
from codetune.inference.sampling import Sampling
from codetune.models.files import ModelFiles, stops_in
from codetune.models.tokenizer import load_tokenizer
from codetune.models.traits import ModelTraits, read_traits
from codetune.spy.grammar import PLACEHOLDERS
from codetune.spy.prefix_state import State

log = logging.getLogger(__name__)

USUAL_CONTEXT = 4096  # Positions, for a model that states none.


@dataclass(frozen=True)
class Reply:
    ids: list[int]  # Without the token that stopped it.
    has_ended: bool  # By itself, and not at the limit.


class Prediction(NamedTuple):
    greedy_start: list[int]  # What greedy decoding writes, up to and with its first wrong token.
    nats: float


class Generator:
    def __init__(self, files: ModelFiles, trust_remote_code: bool) -> None:
        self.files = files
        self._trust_remote_code = trust_remote_code
        # Set before the weights are loaded, this asks for 4 bits even if the cards would hold more.
        self.in_four_bits = False
        self.tokenizer = load_tokenizer(files.folder, files.id)
        if self.tokenizer.config.get("eos_token") not in self.tokenizer.ids:
            raise CodetuneError(
                f"The tokenizer of {files.id} has no token that ends a text. Pass another --model."
            )
        # Other tools that save a model drop the traits that training recorded, so those may have to be guessed.
        self.knows_spy = PLACEHOLDERS.keys() <= self.tokenizer.ids.keys()
        guessed = ModelTraits(self.knows_spy, chat=self._seems_tuned_for_chat() and not self.knows_spy)
        self.traits = read_traits(files.folder) or guessed
        self.encoder = TextEncoder(self.tokenizer, fast=False)
        self._letter: list[int] = self.encoder.encode(["a"])[0].tolist()

    def _seems_tuned_for_chat(self) -> bool:
        """Guess whether the model converses.

        A base model may ship a template, as Qwen's do, but only a tuned one stops where the template ends a turn.
        """
        template = self.tokenizer.chat_template
        if template is None:
            return False
        words = set(re.split(r"[\W_]", self.files.id.rpartition("/")[2].lower()))
        if words & {"instruct", "chat", "it"}:
            return True
        if "base" in words:
            return False
        ends = [text for text, number in self.tokenizer.ids.items() if number in self.stops]
        return any(end in template for end in ("eos_token", *ends))

    @functools.cached_property
    def model(self) -> Any:
        """Load the weights on first use, so that a wrong prompt is told at once."""
        sample = self._letter * 8
        return load_for_inference(self.files, self._trust_remote_code, sample, self.in_four_bits)

    @functools.cached_property
    def _cached_model(self) -> CachedModel | None:
        """Return the model with a cache that lasts between requests, or None if its state may not be reusable."""
        is_reusable = not self._trust_remote_code and can_reuse_cache(self.model)
        return CachedModel(self.model) if is_reusable else None

    @functools.cached_property
    def idioms(self) -> dict[str, int]:
        """Return the ordinary tokens that were added to the tokenizer, apart from SPy's."""
        added = {token["content"]: token["id"] for token in self.tokenizer.definition["added_tokens"]}
        ordinary = added.keys() - self.encoder.control.keys() - PLACEHOLDERS.keys()
        return {text: added[text] for text in ordinary}

    def before_open_idiom(self, ids: list[int]) -> int:
        """Return how many of `ids` come before any unfinished idiom, which more text could turn into one token."""
        kept = len(ids)
        for start in reversed(range(1, len(ids))):
            first = self.text_after(ids[start : start + 1])
            rest = self.text_after(ids[start:])
            if not first or not rest.isascii() or len(rest) - len(first) > self._longest_start:
                break
            # An idiom may begin at any character of this token.
            if any(rest[cut:] in self._idiom_starts for cut in range(len(first))):
                kept = start
        return kept

    @functools.cached_property
    def _idiom_starts(self) -> set[str]:
        return {idiom[:end] for idiom in self.idioms for end in range(1, len(idiom))}

    @functools.cached_property
    def _longest_start(self) -> int:
        return max(map(len, self.idioms), default=0)

    def text_of(self, ids: list[int]) -> str:
        return str(self.encoder.reference.decode(ids, skip_special_tokens=False))

    def text_after(self, ids: list[int]) -> str:
        """Decode without control tokens, after a letter, because SentencePiece drops the space that opens a text."""
        return str(self.encoder.reference.decode(self._letter + ids, skip_special_tokens=True))[1:]

    @functools.cached_property
    def chat(self) -> ChatEncoder:
        if self.tokenizer.chat_template is None:
            raise CodetuneError(f"{self.files.id} has no chat template. Leave out --chat.")
        return ChatEncoder(self.tokenizer, f"chat template of {self.files.id}")

    def generate(
        self,
        requests: list[Request],
        sampling: Sampling,
        is_done: Callable[[int, list[int]], bool] = lambda row, ids: False,
        next_token: NextToken | None = None,
    ) -> list[Reply]:
        """Generate one batch. The model's own sampling defaults are set aside, so that only `sampling` counts.

        `is_done` gets a row's number and its new ids, and ends that row by returning True. A lone request may bring
        its own `next_token`, from which the caller can read each token's chance.
        """
        longest = max(len(request.ids) for request in requests)
        room = self.files.context - longest if self.files.context else sampling.max_new_tokens
        if room < 1:
            raise CodetuneError(
                f"The prompt has {longest:,} tokens, and the model has {self.files.context:,} positions. Shorten it."
            )
        limit = min(sampling.max_new_tokens, room)
        if len(requests) == 1:
            next_token = next_token or NextToken(requests[0], self._token_filter)
        if next_token and self._cached_model:
            new_ids = []
            with running(self.files.id):
                for token in decode(self._cached_model, requests[0], next_token, sampling, limit):
                    new_ids.append(token)
                    if token in self.stops or is_done(0, new_ids):
                        break
            return [self._reply(new_ids)]

        constraints = [request.constraint for request in requests]
        constrained = next_token or ConstrainedLogits(self._token_filter, constraints)
        return self._generate_with_transformers(requests, sampling, limit, constrained, is_done)

    def _generate_with_transformers(
        self,
        requests: list[Request],
        sampling: Sampling,
        limit: int,
        constrained: NextToken | ConstrainedLogits,
        is_done: Callable[[int, list[int]], bool],
    ) -> list[Reply]:
        """Generate up to `limit` tokens in transformers' own loop, which takes batches and any kind of cache."""
        longest = max(len(request.ids) for request in requests)
        pad = self.stops[0]
        drawing = {"temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": sampling.top_k}
        config = self.model.generation_config = GenerationConfig(
            max_new_tokens=limit,
            repetition_penalty=sampling.repetition_penalty,
            eos_token_id=self.stops,
            pad_token_id=pad,
            use_cache=True,
            **({"do_sample": True, **drawing} if sampling.temperature else {"do_sample": False}),
        )
        ids = [[pad] * (longest - len(request.ids)) + request.ids for request in requests]
        attention_mask = [[0] * (longest - len(request.ids)) + [1] * len(request.ids) for request in requests]

        def finished(so_far: torch.Tensor, scores: Any) -> torch.Tensor:
            rows = enumerate(so_far[:, longest:].tolist())
            are_over = [new_ids[-1] in self.stops or is_done(row, new_ids) for row, new_ids in rows]
            return torch.tensor(are_over, device=so_far.device)

        with running(self.files.id):
            written = self.model.generate(
                torch.tensor(ids, device=self.model.device),
                attention_mask=torch.tensor(attention_mask, device=self.model.device),
                generation_config=config,
                stopping_criteria=StoppingCriteriaList([finished]),
                logits_processor=LogitsProcessorList([constrained]),
            )
        return [self._reply(row) for row in written[:, longest:].tolist()]

    @contextmanager
    def rehearsing(self, first: Request, text: list[int], branches: bool) -> Iterator[Callable[[], None]]:
        """Compute the logits along `text` in one pass, so that answers which follow it need no pass of their own.

        `first` is the shortest prompt, with which `text` starts. With `branches`, an answer that strays raises
        NotRehearsedError. Call the yielded function to compute what such answers wait for, and then ask again.
        """
        model = self._cached_model
        if not model:
            yield lambda: None
            return
        with running(self.files.id):
            try:
                count = len(text) - len(first.ids) + 1  # Logits are kept from the prompt's last token on.
                yield model.rehearse(text, count, first.lasting, branches).catch_up
            finally:
                model.rehearsal = None

    def predict(self, request: Request, truth: list[int], text: str) -> Prediction:
        """Return the loss of `text` as the answer, and how greedy decoding would start. `truth` has the text's ids.

        The chances of all tokens that finish the text are added up, whatever else they hold. If the text ends in `)`,
        then `)\\n` counts too, since the choice between the two says nothing about the text.
        """
        constraint = request.constraint
        greedy: list[int] = []
        log_chance_so_far = 0.0
        log_chances_to_finish = []  # For each place, that of coming so far and then finishing the text in one token.
        for place, logits in enumerate(self._logits_along(request, truth)):
            token = truth[place]
            scores = logits.masked_fill(~self._token_filter.allowed(constraint), -torch.inf)
            scores[token] = logits[token]  # The true token is never ruled out.
            if request.memory:
                scores = request.memory.mixed(truth[:place], scores)
            scores = scores.log_softmax(0)
            if greedy == truth[:place]:  # Greedy decoding has been right so far.
                greedy.append(int(scores.argmax()))
            written = self.text_after(truth[:place])
            rest = text[len(written) :]
            finishing = self._token_filter.starting_with(rest) if rest and text.startswith(written) else []
            # `truth` may go on beyond the text.
            is_last = place == len(truth) - 1 or self.text_after(truth[: place + 1]).startswith(text)
            if is_last:
                finishing = list({*finishing, token})
            log_chances_to_finish.append(log_chance_so_far + float(scores[finishing].logsumexp(0)))
            if is_last:
                break
            log_chance_so_far += float(scores[token])
            constraint = self._token_filter.after(constraint, token)
        return Prediction(greedy, nats=-float(torch.tensor(log_chances_to_finish).logsumexp(0)))

    def _logits_along(self, request: Request, truth: list[int]) -> list[torch.Tensor]:
        """Return the logits before each token of `truth`: from `rehearsing` if it has them all, or else from a pass."""
        if rehearsal := self._cached_model and self._cached_model.rehearsal:
            rows = [rehearsal.logits([*request.ids, *truth[:place]]) for place in range(len(truth))]
            rehearsed = [row for row in rows if row is not None]
            if len(rehearsed) == len(truth):
                return rehearsed
        ids = torch.tensor([[*request.ids, *truth[:-1]]], device=self.model.device)
        with torch.no_grad(), running(self.files.id):
            return list(self.model(ids, use_cache=False).logits[0, -len(truth) :].float().cpu())

    def stream(self, request: Request, sampling: Sampling, on_text: Callable[[str, float], bool]) -> Ending:
        """Call `on_text` after each token, with the text that it adds and its chance, until that returns True."""
        next_token = NextToken(request, self._token_filter)
        sent = 0  # Characters.
        # In code, any control token ends the answer.
        control = set() if request.is_chat else set(self.encoder.control.values())

        def is_done(row: int, ids: list[int]) -> bool:
            nonlocal sent
            text = self.text_after(ids).rstrip("\ufffd")  # A character may take several tokens.
            if ids[-1] in control:
                return True
            new_text = text[sent:]
            sent += len(new_text)
            return on_text(new_text, next_token.chance_of(ids[-1]))

        cached = self._cached_model.known(request.ids[:-1]) if self._cached_model else 0
        reply = self.generate([request], sampling, is_done, next_token)[0]
        has_ended = reply.has_ended or reply.ids[-1] in control
        return Ending(len(reply.ids), has_ended, cached)

    def read(self, request: Request, forgets_rest: bool = False) -> None:
        """Read a prompt into the cache, if there is one.

        What the cache already has after the prompt stays, and serves as a guess, unless `forgets_rest` is set.
        """
        if self._cached_model and (forgets_rest or self._cached_model.known(request.ids) < len(request.ids)):
            with running(self.files.id):
                self._cached_model.logits(request.ids, count=1, lasting=request.lasting)

    def warm_up(self) -> None:
        """Generate one token, so that the first request need not wait for the weights."""
        constraint = Constraint(state=State() if self.traits.spy else None)
        self.generate([Request(self._letter, constraint)], Sampling(max_new_tokens=1))

    def _reply(self, ids: list[int]) -> Reply:
        end = next((index for index, token in enumerate(ids) if token in self.stops), None)
        return Reply(ids[:end], has_ended=end is not None)

    @functools.cached_property
    def stops(self) -> list[int]:
        """Return the ids that end an answer. A model without settings for generation names its own in its config."""
        ids = [*self.tokenizer.stops, *(self.files.stops or stops_in(self.files.config))]
        return [number for number in dict.fromkeys(ids) if number < self.tokenizer.size]

    @functools.cached_property
    def ends_of_code(self) -> list[int]:
        """Return the ids that end an answer in code, which any control token does."""
        return sorted({*self.stops, *self.encoder.control.values()})

    @functools.cached_property
    def _token_filter(self) -> TokenFilter:
        rows = range(self.model.get_output_embeddings().out_features)
        return TokenFilter([self.text_after([row]) for row in rows], self.stops)


def load_alike(generators: list[Generator], trust_remote_code: bool) -> None:
    """If one of some models that are compared must run in 4 bits, have them all do so."""
    if any(needs_four_bits(generator.files, trust_remote_code) for generator in generators):
        log.warning("A model is too large for the GPU in 16 bits. To be compared alike, all run in 4.")
        for generator in generators:
            generator.in_four_bits = True
