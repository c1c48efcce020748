"""A shard folder's manifest, in a few lines."""

import textwrap
from collections import defaultdict
from collections.abc import Iterator

from codetune.preprocess.resolve import SPY_FROM_TOKENS
from codetune.shards.manifest import UNKNOWN_LANGUAGE, Manifest, SourceInfo
from codetune.spy import encoder
from codetune.units import counted, size_text

_LANGUAGES = 6


def contents(manifest: Manifest) -> list[tuple[str, object]]:
    documents = manifest.documents
    splits = manifest.splits
    return [
        ("Documents read", f"{documents.read:,}"),
        ("  kept", f"{documents.kept:,}"),
        *((f"    changed: {name}", f"{count:,}") for name, count in documents.changed.items()),
        *((f"  dropped: {name}", f"{count:,}") for name, count in documents.dropped.items()),
        *(
            (
                name.capitalize(),
                f"{split.tokens:,} tokens in {counted(split.rows, 'row')}, from {counted(split.documents, 'document')}",
            )
            for name, split in splits.items()
        ),
        *by_language(manifest.languages),
        ("Characters per token", f"{manifest.characters_per_token:.2f}"),
        ("Row fill", f"{manifest.row_fill:.1%} of {manifest.seq_length:,} tokens"),
        ("Shards", f"{len(manifest.shards):,}, {size_text(manifest.shard_bytes)}"),
        *_choices(manifest),
    ]


def by_language(tokens: dict[str, int]) -> list[tuple[str, object]]:
    total = max(sum(tokens.values()), 1)
    counts = list(tokens.items())
    shown = counts[:_LANGUAGES]
    if len(counts) > _LANGUAGES:
        shown.append(("others", sum(count for _, count in counts[_LANGUAGES:])))
    shares = ", ".join(f"{name} {count / total:.1%}" for name, count in shown)
    return [("Tokens by language", shares)] if tokens.keys() - {UNKNOWN_LANGUAGE} else []


def origins(manifest: Manifest) -> list[tuple[str, object]]:
    tokenizer = manifest.tokenizer
    return [
        ("Kind", manifest.kind),
        *(
            ("Source" if source.split == "train" else "Validation source", _source(source))
            for source in manifest.sources
        ),
        (
            "Model",
            manifest.model.id + (f" at {manifest.model.revision:.10}" if manifest.model.revision else ""),
        ),
        (
            "Tokenizer",
            f"{tokenizer.vocab_size:,} tokens, {len(tokenizer.added_tokens):,} added, {tokenizer.sha256:.12}",
        ),
        ("Fingerprint", manifest.fingerprint),
        *([("Derived from", manifest.parent)] if manifest.parent else []),
        *(("Adds to", fingerprint) for fingerprint in manifest.previous),
    ]


def _source(source: SourceInfo) -> str:
    version = source.commit or source.revision or source.content_hash or ""
    details = [source.data_dir, source.repository, f"{version:.10}", source.license]
    return ", ".join(filter(None, [source.name, *details, source.terms and f"gated: {source.terms}"]))


def _choices(manifest: Manifest) -> Iterator[tuple[str, object]]:
    """Yield the template and the encodings that were used, which the user may want to overrule."""
    if template := manifest.settings.get("template"):
        name = str(template).rpartition(" (")[0]
        yield "Template", {"chatml": "ChatML", "tokenizer": "the tokenizer's own"}.get(name, name)
    files = defaultdict(list)
    for name, encoding in (item for source in manifest.sources for item in source.encodings.items()):
        files[encoding].append(name)
    for encoding, names in files.items():
        more = f" and {len(names) - 1:,} more" if len(names) > 1 else ""
        yield f"Read as {encoding}", f"{names[0]}{more}"


def rewriting_note(manifest: Manifest) -> str | None:
    """Return a note on what SPy and idioms saved, and what they cost."""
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
    lines = textwrap.wrap(" ".join(notes), 100, break_on_hyphens=False)
    if is_spy and "spy" not in manifest.choices and manifest.splits["train"].tokens < SPY_FROM_TOKENS:
        lines.append("This corpus may be too small to teach SPy. Expect a better model with --no-spy.")
    return "\n".join(lines)
