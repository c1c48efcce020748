"""A shard folder's manifest, in a few lines."""

import textwrap
from collections import defaultdict
from collections.abc import Iterator

from codetune.preprocess.resolve import SPY_FROM_TOKENS
from codetune.shards.manifest import UNKNOWN_LANGUAGE, Manifest, SourceInfo, Split
from codetune.spy import encoder
from codetune.units import counted, listing, size_text

_LANGUAGES = 6
_TEMPLATE_TITLES = {"chatml": "ChatML", "tokenizer": "the tokenizer's own"}


def contents(manifest: Manifest) -> list[tuple[str, object]]:
    """Return the labelled lines that say how much a folder holds."""
    documents = manifest.documents
    return [
        ("Documents read", f"{documents.read:,}"),
        ("  kept", f"{documents.kept:,}"),
        *((f"    changed: {name}", f"{count:,}") for name, count in documents.changed.items()),
        *((f"  dropped: {name}", f"{count:,}") for name, count in documents.dropped.items()),
        *((name.capitalize(), _amounts(split)) for name, split in manifest.splits.items()),
        *by_language(manifest.languages),
        ("Characters per token", f"{manifest.characters_per_token:.2f}"),
        ("Row fill", f"{manifest.row_fill:.1%} of {manifest.seq_length:,} tokens"),
        ("Shards", f"{len(manifest.shards):,}, {size_text(manifest.shard_bytes)}"),
        *_choices(manifest),
    ]


def _amounts(split: Split) -> str:
    documents = counted(split.documents, "document")
    return f"{split.tokens:,} tokens in {counted(split.rows, 'row')}, from {documents}"


def by_language(tokens: dict[str, int]) -> list[tuple[str, object]]:
    """Return one labelled line with the shares of the first few languages, or none if no language is known."""
    total = max(sum(tokens.values()), 1)
    counts = list(tokens.items())
    shown = counts[:_LANGUAGES]
    if len(counts) > _LANGUAGES:
        shown.append(("others", sum(count for _, count in counts[_LANGUAGES:])))
    shares = ", ".join(f"{name} {count / total:.1%}" for name, count in shown)
    return [("Tokens by language", shares)] if tokens.keys() - {UNKNOWN_LANGUAGE} else []


def origins(manifest: Manifest) -> list[tuple[str, object]]:
    """Return the labelled lines that say what a folder was made from."""
    tokenizer = manifest.tokenizer
    model = manifest.model
    return [
        ("Kind", manifest.kind),
        *(
            ("Source" if source.split == "train" else "Validation source", _source(source))
            for source in manifest.sources
        ),
        ("Model", f"{model.id} at {model.revision:.10}" if model.revision else model.id),
        (
            "Tokenizer",
            f"{tokenizer.vocab_size:,} tokens, {len(tokenizer.added_tokens):,} added, {tokenizer.sha256:.12}",
        ),
        ("Fingerprint", manifest.fingerprint),
        *([("Derived from", manifest.parent)] if manifest.parent else []),
        *(("Adds to", fingerprint) for fingerprint in manifest.previous),
    ]


def _source(source: SourceInfo) -> str:
    version = f"{source.version:.10}" if source.version else None
    terms = f"gated: {source.terms}" if source.terms else None
    details = [source.name, source.data_dir, source.repository, version, source.license, terms]
    return ", ".join(filter(None, details))


def _choices(manifest: Manifest) -> Iterator[tuple[str, object]]:
    """Yield the template and the encodings that were used, which the user may want to overrule."""
    if template := manifest.settings.get("template"):
        name = str(template).rpartition(" (")[0]  # It is stored as "name (hash)".
        yield "Template", _TEMPLATE_TITLES.get(name, name)
    files = defaultdict(list)
    for source in manifest.sources:
        for path, encoding in source.encodings.items():
            files[encoding].append(path)
    for encoding, names in files.items():
        yield f"Read as {encoding}", listing(names, most=1)


def rewriting_note(manifest: Manifest) -> str | None:
    """Return a note on what rewriting Python as SPy or with idioms saved and cost, or None if neither was measured."""
    is_spy = manifest.holds_spy
    idioms = manifest.settings.get("idioms")
    if not manifest.savings or not (is_spy or idioms):
        return None
    if is_spy:
        means = "SPy with idioms" if idioms else "SPy"
    else:
        means = "Idioms"
    notes = [f"{means} saved {manifest.savings.share:.1%} of the tokens in a sample."]
    if is_spy:
        notes.append(
            "A model needs training to learn SPy, and then writes it: `codetune generate` and `codetune spy decode` "
            "give Python back. To train on plain Python, pass --no-spy."
        )
    if is_spy and not encoder.IS_COMPILED:
        notes.append(
            "SPy was encoded in Python. For more speed, install a C compiler and then codetune again."
        )
    if idioms:
        notes.append("Idioms are harder to learn than SPy, and pay only from scratch or in a very long run.")
    lines = textwrap.wrap(" ".join(notes), width=100, break_on_hyphens=False)
    user_chose_spy = is_spy and "spy" not in manifest.choices  # `choices` has only the automatic ones.
    if user_chose_spy and manifest.splits["train"].tokens < SPY_FROM_TOKENS:
        lines.append("This corpus may be too small to teach SPy. Expect a better model with --no-spy.")
    return "\n".join(lines)
