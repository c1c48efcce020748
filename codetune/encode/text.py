"""Turns texts into token ids.

`tokenizers` defines the ids, and `fastokens` computes them many times faster. The fast one is trusted only as
far as it is checked: on a probe, on each unusual character that turns up, and on a sample of every batch.
"""

import functools
import itertools
import string
from typing import Any

import numpy as np
import orjson
import tokenizers

from codetune.arrays import Array
from codetune.models.tokenizer import Json, Tokenizer
from codetune.shards.rows import token_type

_USUAL = (string.ascii_letters + string.digits + string.punctuation + " \n").encode()
_PROBE = f"  def f(x1, y):\r\n\t'''It's 12345 or 中文 e\u0301 🙂'''  \n\n   7  +x \x0c{string.printable}  "
_SAMPLE_CHARACTERS = 2000
_PROBED_ADDED_TOKENS = 500


class FastTokenizerDiffersError(Exception):
    """A sample disagreed, so no batch that the fast tokenizer made can be trusted."""


class TextEncoder:
    """Encodes plain text. A control token that a text spells stays text, unless `keep_control` is set."""

    def __init__(self, tokenizer: Tokenizer, *, fast: bool, keep_control: bool = False) -> None:
        """With `fast`, `fastokens` is used if it passes the probe. The `reference` is the one from `tokenizers`."""
        controls = tokenizer.control_tokens
        added = [
            token | {"special": token["content"] in controls}
            for token in tokenizer.definition["added_tokens"]
        ]
        definition = {**tokenizer.definition, "added_tokens": added}
        self.reference = tokenizers.Tokenizer.from_buffer(orjson.dumps(definition))
        self.reference.encode_special_tokens = not keep_control
        self.control = {token["content"]: token["id"] for token in added if token["special"]}
        self.dtype = token_type(tokenizer.size)
        self.eos = tokenizer.ids[tokenizer.config["eos_token"]]
        self.bos = tokenizer.bos
        self._is_control = None if keep_control else self._reachable_control(tokenizer.size)
        self._fast = self._checked_fast(definition) if fast else None
        self._survives = functools.cache(self._survives_round_trip)
        self._agrees = functools.cache(self._agrees_on_character)

    @property
    def is_fast(self) -> bool:
        return self._fast is not None

    def encode(self, texts: list[str], *, sampled: bool = True) -> list[Array]:
        """Return each text's ids, with no BOS or EOS. The reference redoes any that the fast tokenizer may get wrong.

        With `sampled`, both tokenizers encode a sample, and FastTokenizerDiffersError is raised if they disagree.
        """
        if self._fast is None or not texts:
            return self._by_reference(texts)
        try:
            encoded = self._by_fast(texts)
            trusted = []
            for index, text in enumerate(texts):
                if text.isascii() or all(map(self._agrees, _unusual_characters(text))):
                    trusted.append(text)
                else:
                    encoded[index] = self._by_reference([text])[0]
            agreed = not sampled or self._same(_sample_of(trusted))
        except Exception:  # Such as a pattern that runs out of stack on one odd text.
            return self._by_reference(texts)
        if not agreed:
            raise FastTokenizerDiffersError
        return encoded

    def alters(self, text: str) -> bool:
        """Tell whether the ids lose or normalise a character of `text`. SmolLM2 has no token for 0x04, for one."""
        return not all(map(self._survives, _unusual_characters(text)))

    def has_control(self, ids: Array) -> bool:
        """Tell whether plain text became a control token, as it can if `</s>` is also an ordinary vocabulary entry."""
        return self._is_control is not None and bool(self._is_control[ids].any())

    def _reachable_control(self, size: int) -> Array | None:
        """Return a mask of the control tokens that plain text can turn into, or None if there are none."""
        reachable = [n for text, n in self.control.items() if n in self._by_reference([f"a{text} {text}"])[0]]
        return np.isin(np.arange(size), reachable) if reachable else None

    def _by_reference(self, texts: list[str]) -> list[Array]:
        return [
            np.array(self.reference.encode(text, add_special_tokens=False).ids, self.dtype) for text in texts
        ]

    def _by_fast(self, texts: list[str]) -> list[Array]:
        assert self._fast is not None
        ids, offsets = self._fast.encode_batch_flat(
            texts, add_special_tokens=False, split_special_tokens=self.reference.encode_special_tokens
        )
        flat = np.frombuffer(ids, "<u4").astype(self.dtype)
        return [flat[start:end] for start, end in itertools.pairwise(np.frombuffer(offsets, "<u8").tolist())]

    def _same(self, texts: list[str]) -> bool:
        return all(map(np.array_equal, self._by_fast(texts), self._by_reference(texts)))

    def _agrees_on_character(self, character: str) -> bool:
        return self._same(["a_1 __.  _'s\n_ b".replace("_", character)])

    def _survives_round_trip(self, character: str) -> bool:
        text = f"a{character}a"
        ids = self._by_reference([text])[0].tolist()
        return bool(self.reference.decode(ids, skip_special_tokens=False) == text)

    def _checked_fast(self, definition: Json) -> Any:
        """Set `_fast` to the fast tokenizer, and return it if it agrees with the reference on a probe. Else None."""
        added = definition["added_tokens"][-_PROBED_ADDED_TOKENS:]
        probes = [_PROBE, "x".join(token["content"] for token in added)]
        try:
            import fastokens

            self._fast = fastokens.Tokenizer.from_json_str(
                orjson.dumps(_with_digits_added(definition)).decode()
            )
            return self._fast if self._same(probes) else None
        except Exception:  # Whatever it does not support, the reference does.
            return None


def inner_encoder(tokenizer: Tokenizer, encoder: TextEncoder) -> TextEncoder:
    """Return an encoder for text after a control token, without the space with which SentencePiece opens a text."""
    inner = tokenizer.without_stray_spaces(opening="never")
    is_same = inner.definition["pre_tokenizer"] == tokenizer.definition.get("pre_tokenizer")
    return encoder if is_same else TextEncoder(inner, fast=encoder.is_fast)


def _sample_of(texts: list[str]) -> list[str]:
    """Return the start of the first text, and the end of the one in the middle."""
    if not texts:
        return []
    return [texts[0][:_SAMPLE_CHARACTERS], texts[len(texts) // 2][-_SAMPLE_CHARACTERS:]]


def _unusual_characters(text: str) -> set[str]:
    """Return the characters of a text that are neither printable ASCII nor a newline."""
    data = text.encode()
    values = np.frombuffer(data, np.uint8)
    # Printable ASCII is the 95 bytes from 32 on. Lower bytes wrap around, so one comparison finds all the others.
    unprintable = np.count_nonzero(values - 32 >= 95)
    if unprintable == np.count_nonzero(values == ord("\n")):  # Most texts, told quickly.
        return set()
    return set(data.translate(None, _USUAL).decode())


def _with_digits_added(definition: Json) -> Json:
    """Replace the pre-tokenizer that isolates digits, as SmolLM2 and StarCoder have it, by ten added tokens.

    What remains is gpt2's pattern, for which `fastokens` has a scanner that is three times as fast. A text with a
    digit of another script fails the check of its unusual characters, and goes to the reference.
    """
    match (definition.get("pre_tokenizer") or {}).get("pretokenizers"):
        case [
            {"type": "Digits", "individual_digits": True},
            {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True} as byte_level,
        ] if not definition.get("normalizer"):
            ids = definition["model"]["vocab"]
            plain = {
                "single_word": False,
                "lstrip": False,
                "rstrip": False,
                "normalized": True,
                "special": False,
            }
            digits = [{"id": ids[digit], "content": digit, **plain} for digit in string.digits]
            return {
                **definition,
                "pre_tokenizer": byte_level,
                "added_tokens": [*definition["added_tokens"], *digits],
            }
    return definition
