"""Names a document's language, in the spelling of The Stack's folders."""

import functools
import posixpath
import re
from pathlib import Path

PYTHON = "python"

_EXTENSIONS = {
    PYTHON: "py pyi pyw",
    "assembly": "asm s",
    "c": "c h",
    "c-sharp": "cs",
    "cpp": "cc cpp cxx hh hpp hxx",
    "css": "css",
    "cuda": "cu cuh",
    "cython": "pyx pxd pxi",
    "dart": "dart",
    "elixir": "ex exs",
    "erlang": "erl",
    "fortran": "f f90",
    "go": "go",
    "haskell": "hs",
    "html": "htm html",
    "java": "java",
    "javascript": "cjs js jsx mjs",
    "julia": "jl",
    "kotlin": "kt kts",
    "lua": "lua",
    "ocaml": "ml mli",
    "perl": "pl pm",
    "php": "php",
    "powershell": "ps1",
    "r": "r",
    "ruby": "rb",
    "rust": "rs",
    "scala": "scala",
    "shell": "bash sh zsh",
    "sql": "sql",
    "swift": "swift",
    "typescript": "cts mts ts tsx",
    "zig": "zig",
}
_PROSE_AND_SETTINGS = {"markdown": "md", "restructuredtext": "rst", "text": "txt", "yaml": "yaml yml"}
_BY_EXTENSION = {
    extension: name
    for name, line in (_EXTENSIONS | _PROSE_AND_SETTINGS).items()
    for extension in line.split()
}
_ALIASES = _BY_EXTENSION | {
    "csharp": "c-sharp",
    "python3": PYTHON,
    "golang": "go",
}

PROGRAMMING_LANGUAGES = frozenset(_EXTENSIONS)


# Where these are most of a corpus's tokens, it is seldom what was meant.
_TRANSLATIONS = "po pot gettext-catalog xlf xliff resx arb strings stringsdict ftl properties"
_DATA = "json jsonl geojson topojson yaml xml plist svg csv tsv dat lock map snap log golden har"
_KEYS = "pem crt cer key pub asc"
DATA_AND_TRANSLATIONS = f"{_TRANSLATIONS} {_DATA} {_KEYS}".split()
_PROSE = "markdown restructuredtext text asciidoc tex org rdoc pod textile mediawiki groff creole rmarkdown"
_CONFIGURATION = "toml ini json5 jsonld diff dockerfile apacheconf nginx"
_NOT_CODE = frozenset([*DATA_AND_TRANSLATIONS, *_PROSE.split(), *_CONFIGURATION.split()])


def folder_name(name: str) -> str:
    """Spell a language as The Stack's folders do: `F#` as f-sharp, and `Graphviz (DOT)` as graphviz-dot."""
    return (
        re.sub("[()']", "", name.strip().lower()).replace(" ", "-").replace("#", "-sharp").replace("++", "pp")
    )


def languages_in(option: str | None) -> tuple[str, ...]:
    """Return the languages that a value of --language names."""
    names = [folder_name(name) for name in (option or "").split(",")]
    return tuple(dict.fromkeys(name for name in names if name))


@functools.lru_cache(1024)
def canonical(name: str) -> str:
    return _ALIASES.get(folder_name(name), folder_name(name))


@functools.cache
def known_languages() -> dict[str, tuple[str, ...]]:
    """Return each language with the endings of its files' names."""
    lines = Path(__file__).with_name("languages.txt").read_text().splitlines()
    rows = (line.split() for line in lines if not line.startswith("#"))
    return {name: tuple(f".{extension}" for extension in extensions) for name, *extensions in rows}


@functools.cache
def code_languages() -> frozenset[str]:
    """Return the names and extensions of languages in which people program, as opposed to prose and data."""
    languages = known_languages()
    names = languages.keys() - _NOT_CODE
    extensions = {ending[1:] for name in names for ending in languages[name]}
    other_extensions = {ending[1:] for name in languages.keys() - names for ending in languages[name]}
    only_of_code = (names | extensions) - other_extensions - _NOT_CODE
    return PROGRAMMING_LANGUAGES | only_of_code


def language_of_path(path: str) -> str | None:
    """Return a file's language. An unknown extension is its own language, so that it is never taken for Python."""
    extension = posixpath.splitext(path.strip())[1][1:].lower()
    return _BY_EXTENSION.get(extension, extension) or None


def among(wanted: tuple[str, ...], label: str | None, path: str | None) -> str | None:
    """Return which wanted language a document is in, if any: by `label`, its stated language, or else by its path.

    An extension may belong to several languages, as `.m` does. Then the first that is wanted wins.
    """
    name = "." + posixpath.basename(path or "").strip().lower()  # So that `Makefile` has an ending too.
    for language in wanted:
        endings = known_languages().get(language, ())
        named = canonical(label) if label else language_of_path(path or "")
        if named == canonical(language) or (not label and name.endswith(endings)):
            return canonical(language)
    return None
