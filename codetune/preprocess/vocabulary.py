"""Prepares the folder's tokenizer: the user's, checked, with the tokens that this run needs added at the end."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from codetune.encode.chat.masking import ChatEncoder
from codetune.encode.chat.templates import CHATML_TOKENS, Template, choose_template, with_arguments
from codetune.encode.text import TextEncoder
from codetune.errors import CodetuneError
from codetune.models import repo_formats
from codetune.models.files import ModelFiles, find_model, is_shard_folder
from codetune.models.fim_formats import FORMATS, fim_format
from codetune.models.tokenizer import Tokenizer, load_tokenizer
from codetune.network import is_url
from codetune.preprocess.recipe import Encoding
from codetune.shards.folder import ShardFolder, local_files
from codetune.shards.manifest import MANIFEST, TokenizerInfo
from codetune.spy.grammar import PLACEHOLDERS

log = logging.getLogger(__name__)

_PYTHON_PROBE = 'def f(a, b):\n    if a  == B:\n\t\treturn "x" , a .b\n\n\n        pass \n'
# What the FIM tokens stand for, in the order of a format's tokens. A format may have fewer.
_SENTINEL_TEXTS = ("\n# Before\n", "\n# After\n", "\n# Between\n", "\n")
_SPY_PROBE = "<def_stmt>f a b<block_start><return>a <line_sep>x<is><none><block_end>"


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Tokenizer
    stands_for: dict[str, str]  # The text behind each token that codetune added.
    template: Template | None = None

    @property
    def template_name(self) -> str | None:
        if self.template is None:
            return None
        if self.template.name == "tokenizer":
            return "tokenizer's chat template"
        return f"template {self.template.name!r}"

    @property
    def idioms(self) -> list[int]:
        """Return the ids of the idioms: frequent runs that were learned as tokens, here or for --tokenizer."""
        added_but_not_spy = self.stands_for.keys() - PLACEHOLDERS.keys()
        added = self.tokenizer.definition["added_tokens"]
        return [
            token["id"] for token in added if token["content"] in added_but_not_spy and not token["special"]
        ]

    @property
    def first_idiom(self) -> int | None:
        return min(self.idioms, default=None)

    def adding(self, tokens: dict[str, str], *, special: bool) -> "Vocabulary":
        new = {token: text for token, text in tokens.items() if token not in self.tokenizer.ids}
        tokenizer = self.tokenizer.with_tokens(list(tokens), special=special)
        return replace(self, tokenizer=tokenizer, stands_for=self.stands_for | new)

    def info(self) -> TokenizerInfo:
        return TokenizerInfo(
            sha256=self.tokenizer.sha256, vocab_size=self.tokenizer.size, added_tokens=self.stands_for
        )


def read_vocabulary(files: ModelFiles, name: str) -> Vocabulary:
    """Return the tokenizer as it is, before any token is added. Errors call it `name`."""
    return Vocabulary(load_tokenizer(files.folder, name), files.stands_for)


def vocabulary_from(vocabulary: Vocabulary, settings: Encoding, name: str, kind: str) -> Vocabulary:
    """Add the tokens and the template that the settings need, and check that the result gives code back unchanged.

    Errors call the tokenizer `name`. `kind` is what the sources hold: code, conversations, or gaps (FIM examples).
    """
    vocabulary = _with_eos(vocabulary, settings.eos_token, name)
    if settings.spy:
        # Ordinary tokens, not special ones, which `skip_special_tokens` would delete from a model's output.
        vocabulary = vocabulary.adding(PLACEHOLDERS, special=False)
    has_gaps = settings.fim_rate or kind == "gaps"
    # A tokenizer keeps its own tokens for FIM and for repositories. One that has none gets those of FORMATS[0].
    if has_gaps:
        form = fim_format(vocabulary.tokenizer) or FORMATS[0]
        vocabulary = vocabulary.adding(dict(zip(form.tokens, _SENTINEL_TEXTS, strict=False)), special=True)
    if settings.repo_context:
        layout = repo_formats.repo_format(vocabulary.tokenizer) or repo_formats.FORMATS[0]
        tokens = {layout.repo: "# Repository "} if layout.repo else {}
        vocabulary = vocabulary.adding(tokens | {layout.file: "\n\n# File "}, special=True)
        config = vocabulary.tokenizer.config | {"eof_token": layout.file}
        vocabulary = replace(vocabulary, tokenizer=replace(vocabulary.tokenizer, config=config))
    if settings.spy or has_gaps or settings.idioms or settings.repo_context:
        vocabulary = replace(vocabulary, tokenizer=vocabulary.tokenizer.without_stray_spaces())
    _check(vocabulary.tokenizer, name, spy=bool(settings.spy))
    return _with_template(vocabulary, settings) if kind == "conversations" else vocabulary


def _with_template(vocabulary: Vocabulary, settings: Encoding) -> Vocabulary:
    """Set the chat template, and the tokens that end an answer (`eot_token`) and tool calls (`eoc_token`)."""
    encoder = TextEncoder(vocabulary.tokenizer, fast=False)
    bos = "".join(str(encoder.reference.id_to_token(number)) for number in encoder.bos)
    template = choose_template(settings.template, vocabulary.tokenizer.chat_template, bos)
    template = with_arguments(template, settings.template_arg)
    if template.name == "chatml":
        stand_for = ("\n\n", f"\n{vocabulary.tokenizer.config['eos_token']}")
        vocabulary = vocabulary.adding(dict(zip(CHATML_TOKENS, stand_for, strict=True)), special=True)
    tokenizer = replace(vocabulary.tokenizer, chat_template=template.jinja)
    vocabulary = replace(vocabulary, template=template)
    chat = ChatEncoder(tokenizer, str(vocabulary.template_name))
    end_token = chat.ending.token
    if end_token is None and settings.train_on_eos:
        raise CodetuneError(
            f"The {vocabulary.template_name} puts no control token after an answer, so the model would never stop. "
            "Add {{ eos_token }} there, or pass --no-train-on-eos."
        )
    config = tokenizer.config | {"eot_token": end_token or tokenizer.config["eos_token"]}
    calls_have_own_ending = chat.call_ending not in ("", config["eot_token"])
    if calls_have_own_ending:
        config["eoc_token"] = chat.call_ending
    return replace(vocabulary, tokenizer=replace(tokenizer, config=config))


def _with_eos(vocabulary: Vocabulary, chosen: str | None, name: str) -> Vocabulary:
    """Make `chosen`, or else the tokenizer's own choice, the token that ends a document, and add it if need be."""
    eos = chosen or vocabulary.tokenizer.config.get("eos_token")
    if not eos:
        raise CodetuneError(
            f"The tokenizer of {name} has no token that ends a text. Name one with --eos-token."
        )
    if eos not in vocabulary.tokenizer.ids:
        log.warning("The tokenizer has no %s, so it is added as a new token.", eos)
    vocabulary = vocabulary.adding({eos: "\n\n"}, special=True)
    tokenizer = replace(vocabulary.tokenizer, config=vocabulary.tokenizer.config | {"eos_token": eos})
    return replace(vocabulary, tokenizer=tokenizer)


def _check(tokenizer: Tokenizer, name: str, *, spy: bool) -> None:
    """Refuse a tokenizer whose ids have gaps, or that does not give a probe of code back unchanged."""
    built = tokenizer.build()
    added = tokenizer.definition["added_tokens"]
    if any(built.token_to_id(token["content"]) != token["id"] for token in added):
        raise CodetuneError(f"The tokenizer of {name} has gaps in its ids. Pass another with --tokenizer.")
    cures = {_PYTHON_PROBE: "Pass another with --tokenizer"}
    if spy:
        cures[_SPY_PROBE] = "Pass --no-spy"
    for probe, cure in cures.items():
        back = built.decode(built.encode(probe, add_special_tokens=False).ids, skip_special_tokens=False)
        if back != probe:
            raise CodetuneError(
                f"The tokenizer of {name} changes code: {probe[:24]!r}... comes back as {back[:24]!r}... {cure}."
            )


def find_tokenizer(name: str) -> ModelFiles:
    """Return the files of a shard folder's tokenizer, or of whatever `find_model` takes."""
    folder = Path(name).expanduser()
    if not is_url(name) and folder.name == "tokenizer" and (folder.parent / MANIFEST).exists():
        name = str(folder.parent)  # The shard folder around it knows what the added tokens stand for.
    has_manifest = is_url(name) and ShardFolder(name).manifest_bytes() is not None
    if not (has_manifest or is_shard_folder(name)):
        return find_model(name, with_weights=False)
    manifest = ShardFolder(name).manifest()
    local = local_files(ShardFolder(name), manifest, manifest.tokenizer_files) / "tokenizer"
    return ModelFiles(str(local.resolve()), None, local, manifest.tokenizer.added_tokens)
