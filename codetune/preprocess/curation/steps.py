"""What happens to documents before they are tokenized. Each step returns the reason to drop one, or None."""

import functools
import hashlib
import itertools
import re
from collections.abc import Callable

from codetune.draws import draw
from codetune.errors import CodetuneError
from codetune.preprocess.curation import filters, secrets
from codetune.preprocess.curation.cleaning import clean_answers
from codetune.preprocess.curation.exclusions import Exclusions
from codetune.preprocess.curation.opt_outs import drop_opted_out
from codetune.preprocess.curation.path_patterns import matches_stored
from codetune.preprocess.curation.rewrite import rewrite
from codetune.preprocess.dedup import minhash
from codetune.preprocess.dedup.known import PreviousIndex, group_name
from codetune.preprocess.recipe import Curation, Splitting
from codetune.sources.authorship.reasons import GENERATED
from codetune.sources.authorship.texts import says_generated
from codetune.sources.document import ALWAYS, NEVER, Document
from codetune.sources.languages import PYTHON, among, canonical, language_of_path
from codetune.sources.patterns import matcher
from codetune.spy.syntax import is_python

_METADATA_LINE = re.compile(r"<(?:reponame|filename|gh_stars)>[^\n]*\n?")


def curate(
    documents: list[Document],
    settings: Curation,
    splitting: Splitting,
    exclusions: Exclusions,
    held_out: bool,
) -> list[Document]:
    """Run every step in order. Each document that is dropped is marked, and the others are returned.

    `held_out` says that the documents come from --validation-dataset. `exclusions.known` is what --previous holds.
    """

    def passing(step: Callable[[Document, Curation], str | None]) -> list[Document]:
        """Run a step on the documents that `kept` holds by now, and return those that it does not drop."""
        for document in kept:
            document.dropped = step(document, settings)
        return _staying(kept)

    kept = _staying(documents)
    kept = passing(_identify)
    if exclusions.opt_outs:
        drop_opted_out(documents, exclusions.opt_outs, functools.partial(matches_stored, exclusions.patterns))
        kept = _staying(kept)
    if known := exclusions.known:
        kept = passing(lambda document, _: known.drop_if_stored(document))
    kept = passing(_set_language_and_filter)
    if exclusions.held_out:
        for document in itertools.compress(kept, exclusions.held_out.found_in(kept)):
            document.dropped = "contaminated"
        kept = _staying(kept)
    if benchmarks := exclusions.benchmarks:
        kept = passing(lambda document, _: "contaminated" if benchmarks.found_in(document.text) else None)
    if settings.secrets != "keep":
        secrets.redact_origins(documents)
        kept = secrets.handle(kept, settings.secrets)
    if settings.clean_responses:
        kept = passing(lambda document, _: clean_answers(document))
    kept = passing(lambda document, _: _assign_draws(document, splitting, held_out, known))
    if settings.dedup == "near" or known:
        minhash.sign(kept)
    if known and settings.dedup == "near":
        known.drop_near_copies(kept)
        kept = _staying(kept)
    if known:
        known.place_near_copies(kept)
    return passing(rewrite)


def _staying(documents: list[Document]) -> list[Document]:
    return [document for document in documents if not document.dropped]


def _identify(document: Document, settings: Curation) -> str | None:
    """Remove starcoderdata's opening line of metadata, note the text's hash and size, and drop it if too large."""
    if found := _METADATA_LINE.match(document.text):
        document.change(document.text[found.end() :], "metadata_line_removed")
        named = dict(re.findall(r"<(\w+)>([^<\n]+)", found[0]))
        document.repo = document.repo or named.get("reponame")
        document.path = document.path or named.get("filename")
    data = document.text.encode()
    document.content_hash = hashlib.sha256(data).hexdigest()
    document.source_bytes = len(data)
    document.characters = len(document.text)
    document.plain_text = document.text
    return "too_large" if len(data) > settings.max_document_bytes else None


def _set_language_and_filter(document: Document, settings: Curation) -> str | None:
    """Settle a document's language, and apply the filters that need nothing but the document."""
    is_wanted_language = _set_language(document, settings.languages)
    if not document.text or document.text.isspace():
        return "empty"
    if not is_wanted_language:
        return "other_language"
    path = document.path_in_source or document.path
    if settings.exclude and path and matcher(settings.exclude)(path):
        return "excluded"
    if settings.license and not filters.is_allowed(document.licenses, settings.license):
        return "license"
    if document.conversation or document.gap:
        return None
    if settings.filters == "default":
        allows_generated = settings.keep_generated or document.may_be_generated
        if not allows_generated and says_generated(document.text, document.is_code):
            return GENERATED
        reason = filters.low_quality(document, settings)
        if reason:
            return reason
    if document.language is None and is_python(document.text):
        document.language = PYTHON
    return filters.comment_share(document.text, settings) if document.language == PYTHON else None


def _set_language(document: Document, wanted: tuple[str, ...]) -> bool:
    """Set a document's language, and tell whether it is among the `wanted` ones, or `wanted` is empty."""
    label = document.language
    # The source's label comes before the file's extension, and a match with --language before both.
    named = canonical(label or "") or language_of_path(document.path or "")
    matched = among(wanted, label, document.path)
    if wanted and not (named or matched):
        matched = among(wanted, _assumed_language(document, wanted), path=None)
    document.language = matched or named
    return bool(matched) or not wanted


def _assumed_language(document: Document, wanted: tuple[str, ...]) -> str:
    """Guess an unlabelled document's language: the only `wanted` one, or else Python if it parses. It may be empty."""
    if len(wanted) == 1:
        assumed = wanted[0]
    else:
        assumed = PYTHON if is_python(document.text) else ""
    # A source file must also look like that language, or a checkout's LICENSE would count as code.
    if document.path_in_source and not _may_be(assumed, document.text):
        return ""
    return assumed


def _split_name(document: Document, settings: Splitting) -> str | None:
    """Return the name that --hold-out-by hashes in the place of the text, or None if the text itself is hashed."""
    kind = settings.hold_out_by
    if kind == "text" or (kind == "file" and not document.path):
        return None
    if not (document.repo if kind == "repo" else document.path):
        raise CodetuneError(
            f"{document.location} names no {'repository' if kind == 'repo' else 'path'}, which --hold-out-by {kind} "
            "needs. Add such a column, or leave the option out."
        )
    return group_name(kind, document.repo, document.path)


def _may_be(language: str, text: str) -> bool:
    """Tell whether a file without an extension is in a language, by its shebang or its syntax."""
    shebang = text.partition("\n")[0] if text.startswith("#!") else ""
    interpreter = {"javascript": "node", "shell": "sh"}.get(canonical(language), language)
    if language and interpreter in shebang:
        return True
    return canonical(language) == PYTHON and is_python(text)


def _assign_draws(
    document: Document, settings: Splitting, held_out: bool, known: PreviousIndex | None
) -> str | None:
    """Set a document's key for dedup and its seeded draws for the split and --sample. Return any reason to drop it.

    The text is hashed as curated, so files that differ only in a secret count as copies. `held_out` says that the
    document comes from --validation-dataset. `known` is what --previous holds.
    """
    digest = bytes.fromhex(str(document.content_hash))
    if document.text is not document.plain_text:  # A step has changed the text since it was hashed.
        digest = hashlib.sha256(document.text.encode()).digest()
        document.plain_text = document.text
    document.key = int.from_bytes(digest[:8])
    name = None if held_out else _split_name(document, settings)
    must_be_held_out = _must_be_held_out(document, name, settings, known)
    if held_out and known and known.was_trained(document):
        return "trained_before"
    if held_out or must_be_held_out is not None:
        document.validation_draw = ALWAYS if held_out or must_be_held_out else NEVER
    else:
        document.validation_draw = draw(settings.seed, "validation", name.encode() if name else digest)
    document.sampled = settings.sample == 1 or draw(settings.seed, "sample", digest) < settings.sample
    # --sample thins only the training split, so a document that may be held out stays.
    may_validate = settings.validation_size or document.validation_draw < settings.held_out_share
    return None if document.sampled or may_validate else "not_sampled"


def _must_be_held_out(
    document: Document, split_name: str | None, settings: Splitting, known: PreviousIndex | None
) -> bool | None:
    """Tell whether --previous, or else --hold-out, holds a document out. None means that neither decides."""
    must_be_held_out = known.must_be_held_out(document, split_name) if known else None
    if must_be_held_out is None and settings.hold_out:
        path = document.location if document.path_in_source else document.path
        return bool(path) and matcher(settings.hold_out)(str(path))
    return must_be_held_out
