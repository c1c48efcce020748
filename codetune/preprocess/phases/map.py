"""Phase one, in a worker: curates and tokenizes a unit, into a file of tokens and a record for each document."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from codetune.arrays import Array
from codetune.buckets import on_this_machine
from codetune.encode.chat.masking import ChatEncoder
from codetune.encode.fim import FimOptions, Infiller
from codetune.encode.text import TextEncoder
from codetune.models.chat_template import RejectedError
from codetune.models.tokenizer import Tokenizer, load_tokenizer
from codetune.preprocess.curation.exclusions import Exclusions
from codetune.preprocess.curation.steps import curate
from codetune.preprocess.execution.scratch import RECORDS, WorkerContext, write_array
from codetune.preprocess.phases.bin_packing import pieces_with_bos
from codetune.preprocess.phases.repositories import FileEncoder
from codetune.preprocess.recipe import Recipe
from codetune.sources.document import Document
from codetune.sources.unit import Unit

_SAVINGS_SAMPLE = 128_000  # This many characters of each unit are also tokenized as they came.
_NEAR_AN_END = 200  # Characters.


@dataclass(frozen=True)
class Mapped:
    records: pa.Table
    tokens: Array
    mask: Array | None


def map_unit(context: WorkerContext, number: int, unit: Unit) -> None:
    mapped = _mapper(context).map(unit)
    write_array(context.scratch.tokens(number), mapped.tokens)
    if mapped.mask is not None:
        write_array(context.scratch.mask(number), mapped.mask)
    context.scratch.write_records(number, mapped.records)


class Mapper:
    def __init__(
        self,
        recipe: Recipe,
        kind: str,
        tokenizer: Tokenizer,
        exclusions: Exclusions,
        template_name: str | None,
        first_idiom: int | None,
        fast: bool,
    ) -> None:
        """Build the encoders for a `kind` of document: "code", "gaps", or conversations, which have a `template_name`.

        Idioms are tokens added for common phrases, with ids from `first_idiom` on. `fast` allows `fastokens`.
        """
        settings = recipe.encoding
        self._recipe = recipe
        self._kind = kind
        self._control = tokenizer.control_pattern
        self._keeps_control = settings.control_tokens == "keep"
        self._encoder = TextEncoder(
            tokenizer, fast=fast and not template_name, keep_control=self._keeps_control
        )
        # The tokens that SPy and idioms save are measured against this encoder. It is None if neither is used.
        self._plain_encoder = self._encoder if settings.spy else None
        if first_idiom and kind == "code":
            self._plain_encoder = TextEncoder(_without_idioms(tokenizer, first_idiom), fast=fast)
        self._chat = ChatEncoder(tokenizer, template_name, self._keeps_control) if template_name else None
        self._infiller = Infiller(tokenizer, self._encoder) if settings.fim_rate or kind == "gaps" else None
        self._fim = FimOptions(
            settings.fim_rate, settings.fim_spm_rate, settings.seed, recipe.packing.seq_length
        )
        self._repo_context = (
            FileEncoder(tokenizer, self._encoder, self._infiller, self._fim)
            if settings.repo_context
            else None
        )
        self._exclusions = exclusions

    def map(self, unit: Unit) -> Mapped:
        """Return a record for each of the unit's documents, and the tokens of those that are kept."""
        documents = unit.documents()
        kept = curate(
            documents, self._recipe.curation, self._recipe.splitting, self._exclusions, unit.held_out
        )
        masks: list[Array] | None = None
        if self._chat:
            tokens, masks = self._conversations(kept, self._chat)
        elif self._infiller and self._kind == "gaps":
            tokens, masks = self._gaps(kept, self._infiller)
        elif files := self._repo_context:
            tokens = [files.stored(document, ids) for document, ids in _tokenized(kept, files.encoder)]
        else:
            tokens = self._code(kept)
        if not self._keeps_control:
            for document in kept:
                document.spells_control = self._spells_control(document)
        if self._plain_encoder:
            self._measure_savings(kept, self._plain_encoder)
        dtype = np.dtype(np.uint8) if self._repo_context else self._encoder.dtype  # A stored file is bytes.
        return Mapped(
            records=records_of(documents),
            tokens=np.concatenate([np.empty(0, dtype), *tokens]),
            mask=None if masks is None else np.concatenate([np.empty(0, bool), *masks]),
        )

    def _code(self, documents: list[Document]) -> list[Array]:
        """Return the documents' token sequences in order, note their lengths, and drop what cannot be tokenized."""
        parts: list[Array] = []
        bos = np.array(self._encoder.bos, self._encoder.dtype)
        eos = np.array([self._encoder.eos], self._encoder.dtype)
        for document, ids in _tokenized(documents, self._encoder):
            sequences: list[Array] | None = None
            if self._infiller:  # Only some documents draw fill-in-the-middle examples.
                sequences = self._infiller.examples(document.text, len(ids), document.key, self._fim)
            if sequences:
                document.changes.append("fim")
            else:
                sequences = self._framed(ids, bos, eos)
            parts += sequences
            document.lengths = tuple(map(len, sequences))
        return parts

    def _framed(self, ids: Array, bos: Array, eos: Array) -> list[Array]:
        """Return a document between its BOS and EOS, cut into pieces if it exceeds a row and each needs a BOS.

        With `concat` the cuts are not known yet, so the pack phase adds the BOS at each.
        """
        packing = self._recipe.packing
        if self._keeps_control:  # The text may already spell out a BOS and an EOS.
            ids = _without_bos_and_eos(ids, bos, int(eos[0]))
        is_too_long = len(bos) + len(ids) + len(eos) > packing.seq_length
        if len(bos) and is_too_long and packing.packing != "concat":
            return pieces_with_bos(np.concatenate([ids, eos]), bos, packing.seq_length)
        return [np.concatenate([bos, ids, eos])]

    def _spells_control(self, document: Document) -> bool:
        """Tell whether a text seems formatted for a model, by control tokens near its ends."""
        is_code_file = document.path_in_source and document.is_code
        if is_code_file:
            return False
        text = document.plain_text
        return bool(self._control.search(f"{text[:_NEAR_AN_END]} {text[-_NEAR_AN_END:]}"))

    def _conversations(self, documents: list[Document], chat: ChatEncoder) -> tuple[list[Array], list[Array]]:
        """Return the tokens and the masks of the conversations that can be trained on, and drop the others."""
        tokens = []
        masks = []
        settings = self._recipe.encoding
        seq_length = self._recipe.packing.seq_length
        for document in documents:
            assert document.conversation
            try:
                example = chat.example(
                    document.conversation, document.location, seq_length, settings.train_on_eos
                )
            except RejectedError as error:
                document.location = f"{document.location} ({error})"
                example = "rejected_by_template"
            if isinstance(example, str):  # The reason why there is none.
                document.dropped = example
                continue
            document.whole_tokens = example.whole_length
            is_cut = "truncated" in example.changes
            if is_cut and settings.too_long == "drop":
                document.dropped = "too_long"
            elif not example.mask[1:].any():  # The first token is never a target.
                document.dropped = "prompt_too_long" if is_cut else "no_answer"
            if document.dropped:
                continue
            tokens.append(example.ids)
            masks.append(example.mask)
            document.lengths = (len(example.ids),)
            document.changes = document.changes + example.changes
            document.source_bytes = example.source_bytes
            document.characters = example.characters
        return tokens, masks

    def _gaps(self, documents: list[Document], infiller: Infiller) -> tuple[list[Array], list[Array]]:
        """Return the tokens and masks of ready-made fill-in-the-middle records that fit a row, and drop the others."""
        tokens = []
        masks = []
        for document in documents:
            assert document.gap
            example = infiller.recorded(document.gap, self._recipe.packing.seq_length)
            if isinstance(example, str):  # The reason why there is none.
                document.dropped = example
                continue
            tokens.append(example.ids)
            masks.append(example.mask)
            document.lengths = (len(example.ids),)
            document.source_bytes = len(document.gap.middle.encode())
            if example.is_cut:
                document.changes.append("context_cut")
            if self._encoder.alters("".join(document.gap)):
                document.changes.append("altered_by_tokenizer")
        return tokens, masks

    def _measure_savings(self, documents: list[Document], plain_encoder: TextEncoder) -> None:
        """Note the tokens that a sample, chosen by the documents' hashes, would take without SPy and idioms."""
        sample = []
        characters = 0
        for document in sorted(documents, key=lambda document: document.key):
            if characters < _SAVINGS_SAMPLE:
                sample.append(document)
                characters += len(document.plain_text)
        plain = plain_encoder.encode([document.plain_text for document in sample], sampled=False)
        for document, ids in zip(sample, plain, strict=True):
            document.plain_tokens = len(self._encoder.bos) + len(ids) + 1  # With its EOS.


def _tokenized(documents: list[Document], encoder: TextEncoder) -> Iterator[tuple[Document, Array]]:
    """Yield each document with its ids. Drop what cannot be tokenized, and note what the tokenizer alters."""
    encoded = encoder.encode([document.text for document in documents])
    for document, ids in zip(documents, encoded, strict=True):
        if not len(ids) or encoder.has_control(ids):
            document.dropped = "untokenizable"
            continue
        if encoder.alters(document.text):
            document.changes.append("altered_by_tokenizer")
        yield document, ids


@functools.lru_cache(1)
def _mapper(context: WorkerContext) -> Mapper:
    """Build the mapper, once in each worker."""
    return Mapper(
        context.recipe,
        context.kind,
        load_tokenizer(on_this_machine(context.scratch.tokenizer)),
        Exclusions.load(on_this_machine(context.scratch.exclusions)),
        context.template_name,
        context.first_idiom,
        context.fast,
    )


def _without_idioms(tokenizer: Tokenizer, first_idiom: int) -> Tokenizer:
    added = [token for token in tokenizer.definition["added_tokens"] if token["id"] < first_idiom]
    return replace(tokenizer, definition=tokenizer.definition | {"added_tokens": added})


def _without_bos_and_eos(ids: Array, bos: Array, eos: int) -> Array:
    start = len(bos) if np.array_equal(ids[: len(bos)], bos) else 0
    end = len(ids) - 1 if ids[-1] == eos else len(ids)
    return ids[start:end]


def records_of(documents: list[Document]) -> pa.Table:
    return pa.table(
        {name: [getattr(document, name) for document in documents] for name in RECORDS.names}, RECORDS
    )
