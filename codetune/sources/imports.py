"""Which files of a repository import which, for Python, JavaScript and TypeScript."""

import posixpath
import re
from collections.abc import Iterator

_PYTHON = re.compile(r"\n[ \t]*(?:from +([\w.]+) +import +(?:\(([\w\s,]*)|([\w, ]*))|import +([\w., ]+))")
_SCRIPT = re.compile(r"""(?:from|import|require) ?\(?["'](\.[^"'\n]{0,200})["']""")
_LONGEST_IMPORT = 24  # Parts of a dotted name. The limit keeps the work linear in the depth of a path.
_SCRIPTS = (".ts", ".tsx", ".js", ".jsx", ".mjs", ".cjs", ".mts", ".cts")


def imports_of(path: str, text: str) -> list[str]:
    """Paths without extension. Those that open with / count from the root, and the rest from any folder of packages."""
    folder = posixpath.dirname(f"/{path}")
    found = []
    if path.endswith(_SCRIPTS):
        found = [
            _module(posixpath.normpath(f"{folder}/{name}").lstrip("/")) for name in _SCRIPT.findall(text)
        ]
        found = [f"/{name}" for name in found]
    elif path.endswith((".py", ".pyi")):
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
    return list(dict.fromkeys(found))


def resolve(paths: list[str], imports: list[list[str]]) -> list[list[int]]:
    """For each file, the files that it imports."""
    packages = {posixpath.dirname(path) for path in paths if path.endswith("__init__.py")}
    known: dict[str, int] = {}
    for number, path in enumerate(paths):
        if path.endswith((*_SCRIPTS, ".py", ".pyi")):
            module = _module(path)
            known.setdefault(f"/{module}", number)
            parts = module.split("/")
            if path.endswith(_SCRIPTS):
                continue
            for depth in range(max(len(parts) - _LONGEST_IMPORT, 0), len(parts)):
                if "/".join(parts[:depth]) not in packages or not depth:
                    known.setdefault("/".join(parts[depth:]), number)
    return [
        [other for other in dict.fromkeys(map(known.get, own)) if other is not None and other != number]
        for number, own in enumerate(imports)
    ]


def in_order(paths: list[str], imports: list[list[str]]) -> Iterator[int]:
    """By folder, but each file after those that it imports. In a cycle, the file that was met first goes last."""
    needs = resolve(paths, imports)
    seen = set[int]()
    stack = [(-1, iter(sorted(range(len(paths)), key=lambda number: posixpath.split(paths[number]))))]
    while stack:
        if (number := next((one for one in stack[-1][1] if one not in seen), None)) is not None:
            seen.add(number)
            stack.append((number, iter(needs[number])))
        elif (done := stack.pop()[0]) >= 0:
            yield done


def _module(path: str) -> str:
    stem, extension = posixpath.splitext(path)
    stem = stem if extension in (*_SCRIPTS, ".py", ".pyi") else path
    return posixpath.dirname(stem) if posixpath.basename(stem) in ("__init__", "index") else stem
