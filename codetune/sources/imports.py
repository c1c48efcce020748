"""Finds which files of a repository import which, for Python, JavaScript and TypeScript."""

import posixpath
import re
from collections.abc import Iterator

_PYTHON = re.compile(r"\n[ \t]*(?:from +([\w.]+) +import +(?:\(([\w\s,]*)|([\w, ]*))|import +([\w., ]+))")
_SCRIPT = re.compile(r"""(?:from|import|require) ?\(?["'](\.[^"'\n]{0,200})["']""")
_LONGEST_IMPORT = 24  # Parts of a dotted name. The limit keeps the work linear in the depth of a path.
_SCRIPTS = (".ts", ".tsx", ".js", ".jsx", ".mjs", ".cjs", ".mts", ".cts")


def imports_of(path: str, text: str) -> list[str]:
    """Return the paths that a file may import, without extensions.

    "/a/b" is from the repository's root. "a/b" comes from Python's `import a.b`, and may lie under a folder like src/.
    """
    folder = posixpath.dirname(f"/{path}")
    found = []
    if path.endswith(_SCRIPTS):
        targets = [posixpath.normpath(f"{folder}/{name}").lstrip("/") for name in _SCRIPT.findall(text)]
        found = [f"/{_module(target)}" for target in targets]
    elif path.endswith((".py", ".pyi")):
        found = _python_imports(folder, text)
    return list(dict.fromkeys(found))


def _python_imports(folder: str, text: str) -> list[str]:
    """Return the paths that a Python file in `folder` may import: `from a import b` gives "a" and "a/b"."""
    found = []
    # The three forms are `from module import (bracketed)`, `from module import bare` and `import plain`.
    for module, bracketed, bare, plain in _PYTHON.findall(f"\n{text}"):
        names = [part.split()[0] for part in (bracketed or bare or plain).split(",") if part.strip()]
        if plain:
            found += [name.replace(".", "/") for name in names]
            continue
        dots = len(module) - len(module.lstrip("."))
        base = module[dots:].replace(".", "/")
        if dots:
            base = posixpath.normpath(posixpath.join(folder, *[".."] * (dots - 1), base))
        found += [base, *(posixpath.join(base, name) for name in names)]
    return found


def resolve(paths: list[str], imports: list[list[str]]) -> list[list[int]]:
    """Return, for each file, the numbers of the files that it imports. `imports` has `imports_of` for each path."""
    known = _numbers_by_import(paths)
    return [
        [other for other in dict.fromkeys(map(known.get, wanted)) if other is not None and other != number]
        for number, wanted in enumerate(imports)
    ]


def _numbers_by_import(paths: list[str]) -> dict[str, int]:
    """Return each file's number under every name by which it can be imported. Of two files, the first keeps a name."""
    packages = {posixpath.dirname(path) for path in paths if path.endswith("__init__.py")}
    known: dict[str, int] = {}
    for number, path in enumerate(paths):
        if path.endswith((*_SCRIPTS, ".py", ".pyi")):
            module = _module(path)
            known.setdefault(f"/{module}", number)
            if path.endswith(_SCRIPTS):
                continue
            # A Python import may count from the root, or from any folder that is not itself a package.
            parts = module.split("/")
            for depth in range(max(len(parts) - _LONGEST_IMPORT, 0), len(parts)):
                if "/".join(parts[:depth]) not in packages or not depth:
                    known.setdefault("/".join(parts[depth:]), number)
    return known


def in_order(paths: list[str], imports: list[list[str]]) -> Iterator[int]:
    """Yield the files' numbers by folder, but each after those that it imports.

    In a cycle, the file that was met first goes last.
    """
    needs = resolve(paths, imports)
    by_folder = sorted(range(len(paths)), key=lambda number: posixpath.split(paths[number]))
    seen: set[int] = set()
    # Each entry is a file and what it still needs. The bottom one is no file, and needs them all.
    stack: list[tuple[int | None, Iterator[int]]] = [(None, iter(by_folder))]
    while stack:
        file, remaining = stack[-1]
        needed = next((number for number in remaining if number not in seen), None)
        if needed is not None:
            seen.add(needed)
            stack.append((needed, iter(needs[needed])))
        else:
            stack.pop()
            if file is not None:
                yield file


def _module(path: str) -> str:
    """Return the path by which a file is imported."""
    stem, extension = posixpath.splitext(path)
    stem = stem if extension in (*_SCRIPTS, ".py", ".pyi") else path
    return posixpath.dirname(stem) if posixpath.basename(stem) in ("__init__", "index") else stem
