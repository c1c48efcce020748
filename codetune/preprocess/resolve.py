"""Turns what the user said into a recipe, once, and makes the automatic choices.

A setting comes from the first of these that has it: the user, --previous, the choices that --out has stored, a rule
in this file, and the recipe's default. A rule, `_choose_*`, gets the `values` that are set so far and the training
sources. It returns None where the default needs no explanation.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from codetune.errors import UsageError
from codetune.options import ConflictError, choice_line, refuse_unused
from codetune.preprocess.previous.inheriting import Previous, inherited_values, stored_value
from codetune.preprocess.recipe import Packing, Recipe
from codetune.preprocess.settings import PreprocessSettings
from codetune.shards.manifest import Manifest
from codetune.sources.languages import PYTHON, canonical
from codetune.sources.settings import CHAT_COLUMNS
from codetune.sources.unit import Source
from codetune.units import count_text

FIM_RATE = 0.5
SPY_FROM_TOKENS = 500_000_000  # The scale at which SimPy's paper matched plain Python.
VALIDATION_FILES = 10

_CHARACTERS_PER_TOKEN = 3.5
_FEWEST_CHARACTERS_PER_TOKEN = 2.5
_LONGEST_AUTOMATIC_ROW = 8192
_SHORTEST_ROW_FOR_FIM = 16
_SHORTEST_ROW_FOR_REPOSITORIES = 64
_THRESHOLDS = (
    "max_line_length",
    "max_mean_line_length",
    "min_alphanumeric",
    "keep_generated",
    "min_comment_share",
    "max_comment_share",
)


class ModelSkills(NamedTuple):
    """What the model to be trained can read already."""

    has_fim_tokens: bool
    reads_spy: bool
    context: int | None  # The most tokens that it takes at once, if that is known.


@dataclass(frozen=True)
class Resolved:
    recipe: Recipe
    choices: dict[str, str]  # For each setting that was chosen automatically, the line that says why.


class _Choice(NamedTuple):
    value: Any
    line: str


def settled_values(settings: PreprocessSettings, previous: Previous | None) -> dict[str, Any]:
    """Return the settings that are known before the sources are opened."""
    inherited = inherited_values(settings, previous) if previous else {}
    return inherited | settings.given()


def resolve(
    settings: PreprocessSettings,
    sources: list[Source],
    skills: ModelSkills,
    previous: Previous | None,
    existing: Manifest | None,
) -> Resolved:
    """Fill in every setting. `existing` is the manifest in --out, if this run is to repeat its choices."""
    asked = Recipe.of(settings.given())
    _refuse_unused_flags(asked, sources)
    _refuse_flags_for_other_content(asked, sources[0].kind)
    values = settled_values(settings, previous)
    training = [source for source in sources if source.description.split == "train"]
    choices = {}
    if previous:
        # Keep the previous folder's explanations, unless a flag overrules one. An update adds no validation_files.
        overruled = {*settings.given(), "validation_files"}
        choices = {name: line for name, line in previous.manifest.choices.items() if name not in overruled}
    # A rule sees what the rules before it chose.
    for name, rule in _RULES.items():
        if name in values:
            continue
        if existing and name in existing.choices:
            choice: _Choice | None = _Choice(stored_value(existing, name), existing.choices[name])
        else:
            choice = rule(values, training, skills)
        if choice:
            values[name] = choice.value
            choices[name] = choice.line
    recipe = Recipe.of(values)
    _refuse_conflicts(recipe, asked, sources[0].kind)
    return Resolved(recipe, choices)


def _choose_fim(values: dict[str, Any], sources: list[Source], skills: ModelSkills) -> _Choice | None:
    """Turn fill-in-the-middle on for code, unless SPy, the tokenizer or the packing stands in the way."""
    if sources[0].kind != "code":
        return None
    if values.get("spy") or values.get("spy_check"):
        obstacle: str | None = "SPy cannot be cut between characters"
    elif skills.reads_spy and "spy" not in values and _may_hold_python(Recipe.of(values)):
        obstacle = "the model reads SPy, which cannot be cut between characters"
    elif not skills.has_fim_tokens:
        obstacle = "the model's tokenizer has no FIM tokens"
    else:
        obstacle = _obstacle_to_whole_pieces(Recipe.of(values), _SHORTEST_ROW_FOR_FIM)
    if obstacle:
        return _Choice(0.0, choice_line("Fill-in-the-middle is off", obstacle, "--fim-rate"))
    choice = f"Fill-in-the-middle is on for {FIM_RATE:.0%} of the documents"
    return _Choice(FIM_RATE, choice_line(choice, "the model's tokenizer has FIM tokens", "--fim-rate"))


def _choose_spy(values: dict[str, Any], sources: list[Source], skills: ModelSkills) -> _Choice | None:
    """Turn SPy on for Python if it is asked for, if the model reads it, or if there is enough to learn it from."""

    def on(reason: str) -> _Choice:
        return _Choice(True, choice_line("SPy is on", reason, "--no-spy"))

    def off(reason: str) -> _Choice:
        return _Choice(False, choice_line("SPy is off", reason, "--spy"))

    recipe = Recipe.of(values)
    if sources[0].kind != "code" or not _may_hold_python(recipe):
        return None
    if recipe.encoding.fim_rate:
        return off("fill-in-the-middle cuts between characters")
    if recipe.curation.spy_check:
        return on("--spy-check asks for it")
    if skills.reads_spy:
        return on("the model reads it already")
    tokens = _python_tokens(recipe, sources)
    if tokens >= SPY_FROM_TOKENS:
        return on(f"about {count_text(tokens)} tokens of Python are enough for a model to learn it")
    return off(f"a model needs about {count_text(SPY_FROM_TOKENS)} tokens of Python to learn it")


def _choose_repo_context(
    values: dict[str, Any], sources: list[Source], skills: ModelSkills
) -> _Choice | None:
    """Turn repository context on if every source is a folder of code, and the packing allows it."""
    if sources[0].kind != "code":
        return None
    if all(source.is_folder and not source.holds_records for source in sources):
        obstacle = _obstacle_to_whole_pieces(Recipe.of(values), _SHORTEST_ROW_FOR_REPOSITORIES)
    else:
        obstacle = "the source is not a folder of code"
    if obstacle:
        return _Choice(False, choice_line("Repository context is off", obstacle, "--repo-context"))
    reason = "the source is a folder of code"
    return _Choice(True, choice_line("Repository context is on", reason, "--no-repo-context"))


def _choose_hold_out_by(values: dict[str, Any], sources: list[Source], skills: ModelSkills) -> _Choice | None:
    """Split by file where documents have paths, and else by text, unless no validation is drawn at random."""
    if values.get("validation_dataset") or values.get("hold_out") or values.get("validation_fraction") == 0:
        return None
    if any(source.sample.has_paths for source in sources):
        return _Choice("file", choice_line("The split is by file", "documents have paths", "--hold-out-by"))
    reason = "documents have no paths of their own"
    return _Choice("text", choice_line("The split is by text", reason, "--hold-out-by"))


def _choose_validation_files(
    values: dict[str, Any], sources: list[Source], skills: ModelSkills
) -> _Choice | None:
    """Choose how many files to hold out if the default share gives fewer, unless a setting decides validation."""
    if values.keys() & {"validation_fraction", "validation_size", "validation_dataset", "hold_out"}:
        return None
    share = f"Validation gets {Recipe.of(values).splitting.validation_fraction:.1%} of the documents"
    if values.get("idioms"):
        reason = "idioms must know what is held out before anything is tokenized"
        return _Choice(0, choice_line(share, reason, "--validation-size"))
    choice = f"{share}, or up to {VALIDATION_FILES} files as far as a tenth of the tokens allows"
    return _Choice(VALIDATION_FILES, choice_line(choice, "fewer say little of a model", "--validation-size"))


def _choose_seq_length(values: dict[str, Any], sources: list[Source], skills: ModelSkills) -> _Choice | None:
    """Double the row length until long conversations fit, since one that exceeds a row is lost. Code is just cut."""
    if sources[0].kind != "conversations":
        return None
    needed = max(source.sample.long_document for source in sources) / _FEWEST_CHARACTERS_PER_TOKEN
    longest = min(skills.context or _LONGEST_AUTOMATIC_ROW, _LONGEST_AUTOMATIC_ROW)
    length = Packing.seq_length
    while length < needed and 2 * length <= longest:
        length *= 2
    if length == Packing.seq_length:
        return None
    reason = "shorter rows would drop many conversations"
    return _Choice(length, choice_line(f"A row has up to {length:,} tokens", reason, "--seq-length"))


_RULES = {
    "seq_length": _choose_seq_length,
    "fim_rate": _choose_fim,
    "spy": _choose_spy,
    "repo_context": _choose_repo_context,
    "hold_out_by": _choose_hold_out_by,
    "validation_files": _choose_validation_files,
}


def _obstacle_to_whole_pieces(recipe: Recipe, shortest_row: int) -> str | None:
    """Return what rules out FIM examples or a repository's pieces, each of which must lie whole in one row."""
    if recipe.packing.packing == "concat":
        return "--packing concat cuts wherever a row ends"
    if recipe.packing.seq_length < shortest_row:
        return f"rows have fewer than {shortest_row} tokens"
    if recipe.encoding.control_tokens == "keep":
        return "the documents bring their own control tokens"
    return None


def _may_hold_python(recipe: Recipe) -> bool:
    return PYTHON in map(canonical, recipe.source.languages or [PYTHON])


def _python_tokens(recipe: Recipe, sources: list[Source]) -> float:
    """Estimate the training tokens of Python from the size of each source and its first unit."""
    splitting = recipe.splitting
    characters = sum(source.characters for source in sources)
    python_characters = sum(source.characters * source.sample.python_share for source in sources)
    python_share = python_characters / max(characters, 1)
    tokens = characters / _CHARACTERS_PER_TOKEN * splitting.sample
    if splitting.limit:
        documents = sum(source.documents for source in sources)
        tokens *= min(splitting.limit / max(documents, 1), 1)
    if splitting.max_tokens:
        tokens = min(tokens, splitting.max_tokens)
    return tokens * round(python_share, 1)


def _refuse_unused_flags(asked: Recipe, sources: list[Source]) -> None:
    """Refuse flags for what the sources lack, such as columns or splits. `asked` has only the user's own flags."""
    training = [source for source in sources if source.description.split == "train"]
    if not any(source.is_on_the_hub for source in training):
        refuse_unused(asked.source, "subset", "revision", where="without a Hub dataset")
        if not any(source.is_folder for source in training):
            refuse_unused(asked.source, "data_dir", where="without a Hub dataset or a folder")
    if not any(source.has_splits for source in training):
        refuse_unused(asked.source, "split", where="without a Hub dataset or a folder of splits")
    if not any(source.has_text for source in sources):
        refuse_unused(asked.source, "encoding", where="on parquet and Arrow")
    if not any(source.holds_records for source in sources):
        where = "on source files, which have no columns"
        refuse_unused(asked.source, "text_column", "where", "license", *CHAT_COLUMNS, where=where)

    if asked.splitting.hold_out_by == "file" and not any(source.sample.has_paths for source in training):
        raise UsageError(
            "--hold-out-by file needs a path of its own for each document, and this source has none. "
            "Add such a column, or leave the option out."
        )


def _refuse_flags_for_other_content(asked: Recipe, kind: str) -> None:
    """Refuse the user's flags for code, conversations or Python if the sources hold something else."""
    if kind != "code":
        where = f"on {kind}"
        refuse_unused(asked.curation, *_THRESHOLDS, "require_syntax", "spy_check", where=where)
        refuse_unused(asked.encoding, "idioms", "fim_rate", "repo_context", where=where)
    if kind == "conversations":
        refuse_unused(asked.curation, "filters", where="on conversations")
    else:
        where = f"on {kind}, and this source holds no conversations"
        refuse_unused(asked.curation, "clean_responses", where=where)
        refuse_unused(asked.encoding, "template", "template_arg", "train_on_eos", "too_long", where=where)
    if not _may_hold_python(asked):
        where = f"on {asked.source.language}, only on Python"
        refuse_unused(
            asked.curation, "spy", "spy_check", "min_comment_share", "max_comment_share", where=where
        )
        if asked.curation.require_syntax:
            refuse_unused(asked.curation, "require_syntax", where=where)


def _refuse_conflicts(recipe: Recipe, asked: Recipe, kind: str) -> None:
    """Refuse settings that cannot work together. `recipe` has them all, and `asked` only the user's own flags."""
    encoding = recipe.encoding
    if recipe.curation.filters == "none":
        refuse_unused(asked.curation, *_THRESHOLDS, where="with --filters none")
    if not encoding.spy:
        refuse_unused(asked.curation, "spy_check", where="without SPy")
    if not encoding.fim_rate:
        refuse_unused(asked.encoding, "fim_spm_rate", where="without --fim-rate")
    if kind != "code" and encoding.spy:
        raise UsageError(f"--spy rewrites files of code, and this source holds {kind}. Leave it out.")
    if kind != "code" and recipe.packing.packing == "concat":
        raise UsageError(f"--packing concat cuts documents, and this source holds {kind}. Leave it out.")
    if encoding.fim_rate and encoding.spy:
        raise UsageError("--fim-rate cuts between characters, which SPy does not allow. Pass --no-spy.")

    for name, is_on, shortest_row in (
        ("--fim-rate", encoding.fim_rate, _SHORTEST_ROW_FOR_FIM),
        ("--repo-context", encoding.repo_context, _SHORTEST_ROW_FOR_REPOSITORIES),
    ):
        # FIM could cut a kept control token in two, and a file's text could spell the token that starts a file.
        if is_on and encoding.control_tokens == "keep":
            raise ConflictError(["--control-tokens", name])
        if is_on and _obstacle_to_whole_pieces(recipe, shortest_row):
            raise UsageError(
                f"{name} keeps each piece in one row. Use best-fit rows of {shortest_row} tokens or more."
            )
