"""Names a document's language, in the spelling of The Stack's folders."""

import posixpath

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
    "typescript": "ts tsx",
    "zig": "zig",
}
_PROSE_AND_SETTINGS = {"markdown": "md", "restructuredtext": "rst", "text": "txt", "yaml": "yaml yml"}
_BY_EXTENSION = {
    extension: name
    for name, line in (_EXTENSIONS | _PROSE_AND_SETTINGS).items()
    for extension in line.split()
}
_ALIASES = _BY_EXTENSION | {
    "c++": "cpp",
    "c#": "c-sharp",
    "csharp": "c-sharp",
    "python3": PYTHON,
    "golang": "go",
}

PROGRAMMING_LANGUAGES = frozenset(_EXTENSIONS)


def canonical(name: str) -> str:
    name = name.strip().lower().replace(" ", "-")
    return _ALIASES.get(name, name)


def language_of_path(path: str) -> str | None:
    """An extension that is not listed names its own language, so that its file is never taken for Python."""
    extension = posixpath.splitext(path.strip())[1][1:].lower()
    return _BY_EXTENSION.get(extension, extension) or None
