"""Finds the folders and files that hold other people's code.

A name is seldom enough, since `vendor` may be a shop's own module and `external` the team's clients of other services.
So most names only say where to look for evidence: a package manager's record, a licence, or another's copyright.
"""

import functools
import itertools
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from codetune.sources.authorship.texts import HEAD
from codetune.sources.checkouts import LICENSE_FILE, checkout_of, remote_of
from codetune.sources.languages import code_languages, language_of_path
from codetune.sources.walking import LocalFile

# Only a package manager or an engine makes these.
_SURE = re.compile(
    r"(?:^|/)(?:node_modules|bower_components|jspm_packages|site-packages|flow-typed|Pods|Carthage|Godeps|_vendored"
    r"|_vendor|vendored|wwwroot/lib|gradle/wrapper|Library/PackageCache|Standard Assets|TextMesh Pro"
    r"|Assets/TutorialInfo|Assets/Plugins/[^/]+|[Pp]ackages/[\w.]+\.\d+\.\d+\.\d+)$"
)
_LIKELY = re.compile(
    r"vendors?|(?:3rd|third)[-_ ]?party|extern(?:als?)?|deps|dependencies|bundled|libs|libraries|addons|(?-i:Plugins)",
    re.IGNORECASE,
)
_POSSIBLE = re.compile(r"lib|ext|contrib|plugins|assets|static|public|subprojects", re.IGNORECASE)
_VENDOR_WORD = re.compile(r"vendor|(?:3rd|third)[-_ ]?party", re.IGNORECASE)
_PARTS_OF_A_PROJECT = frozenset(
    ["src", "app", "pages", "components", "package.json", "pom.xml", "pubspec.yaml"]
)
_MANAGERS_RECORDS = ("modules.txt", "vendor.json", "vendor.txt", "autoload.php", "composer/installed.json")

_COPYRIGHT = re.compile(r"(?:copyright|©)[ :]*(?:\(c\)|©|\d{4})([^\n]{0,100})", re.IGNORECASE)
_NO_NAME = re.compile(
    r"the|and|inc|ltd|llc|gmbh|corp|corporation|all|rights|reserved|authors?|contributors|present|project|team|others"
    r"|https?|www|com|org|gmail|dot|free|software|foundation|fsf|copyright|licensed?|under|mit|individual"
)
_FILES_READ = 12  # Of one package.
_OWN_FILES_READ = 60
_FEWEST_FILES = 4  # Fewer may be one contributor's.
_SHARE_SIGNED = 0.25
_NEARLY_ALL = 0.95  # Of the files of code. Such a folder is the project itself.


def vendored_places(files: list[LocalFile], root: Path) -> dict[str, str]:
    """Map each vendored file's name to the folder of other people's code that holds it."""
    repositories = defaultdict(list)  # By the folder of a nested checkout, such as "libs/a/", or else by "".
    for file in files:
        repositories[file.name[: file.name_in_repo]].append(file)
    places: dict[str, str] = {}
    for prefix, own_files in repositories.items():
        if prefix and _is_anothers_submodule(root / prefix, root):
            places |= {file.name: prefix.rstrip("/") for file in own_files}
        else:
            places |= _Repository(own_files, prefix, root / prefix).vendored()
    return places


def _is_anothers_submodule(folder: Path, root: Path) -> bool:
    """Tell whether `folder` is a submodule from another owner. If a remote is unknown, a path like deps/ decides."""
    if not (folder / ".git").is_file() or not (root / ".gitmodules").is_file():
        return False
    theirs = remote_of(folder)
    ours = remote_of(root)
    if theirs and ours:
        return posixpath.dirname(theirs).lower() != posixpath.dirname(ours).lower()
    return any(map(_LIKELY.fullmatch, folder.relative_to(root).parts))


class _Repository:
    """Weighs the folders of one repository. A `head` is a file's start, and `holders` the names in its copyrights."""

    def __init__(self, files: list[LocalFile], prefix: str, folder: Path) -> None:
        """`folder` is the repository's root on disk, and `prefix`, such as "libs/a/", opens its files' names."""
        self._folder = folder
        self._files = {file.name: file for file in files}
        self._prefix = prefix
        self._under: dict[str, list[LocalFile]] = defaultdict(list)  # At any depth; outer folders come first.
        for file in files:
            for slash in re.finditer("/", file.name[len(prefix) :]):
                self._under[file.name[: len(prefix) + slash.start()]].append(file)

    def vendored(self) -> dict[str, str]:
        """Map each vendored file's name to the outermost folder in which it was judged vendored."""
        places: dict[str, str] = {}
        for folder, files in self._under.items():
            if all(file.name in places for file in files):
                continue
            for file in self._vendored_in(folder, files):
                places.setdefault(file.name, folder)
        return places

    def _vendored_in(self, folder: str, files: list[LocalFile]) -> list[LocalFile]:
        """Return which of a folder's files are vendored. The less its name says, the more evidence is needed."""
        inner = folder.removeprefix(self._prefix)
        *above, name = inner.split("/")
        if _SURE.search(inner):
            return files
        if _LIKELY.fullmatch(name):
            return self._vendored_in_likely(folder, files, is_at_the_top=not above)
        if any(map(_POSSIBLE.fullmatch, above)) and self._has_anothers_licence(folder, files):
            return files
        return files if self._is_signed_by_others(files) else []

    def _is_signed_by_others(self, files: list[LocalFile]) -> bool:
        """Tell whether most sampled files have a copyright notice and none names the project, which signs its own."""
        code = _code(files)
        if len(code) < _FEWEST_FILES or not self._signature:
            return False
        signed = []
        for head in _heads(code, _FILES_READ):
            if any(word in head.lower() for word in self._signature):
                return False
            signed.append(bool(_holders(head)))
        return 2 * sum(signed) > len(signed)

    def _vendored_in_likely(
        self, folder: str, files: list[LocalFile], is_at_the_top: bool
    ) -> list[LocalFile]:
        """Return the vendored files of a folder such as vendor/ or libs/, in which each entry is judged as one package.

        Packages that name no owner count as vendored too if most of the code is, or if the folder has another's
        licence. If no package is known to be another's, a vendor/ or third_party/ at the repository's top is
        vendored whole, unless it seems the team's.
        """
        if any(f"{folder}/{record}" in self._files for record in _MANAGERS_RECORDS):
            return files
        is_called_vendor = _VENDOR_WORD.fullmatch(posixpath.basename(folder))
        if not is_called_vendor and len(_code(files)) > _NEARLY_ALL * len(self._all_code):
            return []
        packages = defaultdict(list)
        for file in files:
            packages[file.name[len(folder) + 1 :].partition("/")[0]].append(file)
        by_verdict: dict[bool | None, list[LocalFile]] = defaultdict(list)
        for package in packages.values():
            by_verdict[self._is_anothers(package)] += package
        theirs, undecided = by_verdict[True], by_verdict[None]
        if 2 * len(_code(theirs)) > len(_code(files)) or self._has_anothers_licence(folder, files):
            return theirs + undecided
        if theirs or not (is_at_the_top and is_called_vendor):
            return theirs
        return [] if _seems_own_module(folder, files, packages) else files

    def _is_anothers(self, package: list[LocalFile]) -> bool | None:
        """Tell whether a package is another's, by its licence or by most of its notices. None means no evidence."""
        licences = [file for file in package if _is_licence(file)]
        if licences:
            return self._are_anothers_licences(licences)
        holders = list(filter(None, map(_holders, _heads(_code(package), _FILES_READ))))
        if not holders:
            return None
        notices_of_others = sum(map(self._own_holders.isdisjoint, holders))
        return 2 * notices_of_others > len(holders)

    def _has_anothers_licence(self, folder: str, files: list[LocalFile]) -> bool:
        """Tell whether another's licence lies directly in a folder.

        A folder with half or more of the code may be the project itself. Its licence counts only if the team is known
        by some name besides that of the remote's owner.
        """
        licences = [file for file in files if posixpath.dirname(file.name) == folder and _is_licence(file)]
        can_tell = 2 * len(_code(files)) < len(self._all_code) or bool(self._own_holders - self._owner)
        return bool(licences) and can_tell and self._are_anothers_licences(licences)

    def _are_anothers_licences(self, licences: list[LocalFile]) -> bool:
        """Tell whether licences name none of the team or, if they name nobody, all differ from the project's own."""
        heads = list(_heads(licences, _FILES_READ))
        if holders := set().union(*map(_holders, heads)):
            return self._own_holders.isdisjoint(holders)
        return self._own_licences.isdisjoint(head.strip() for head in heads)

    @functools.cached_property
    def _all_code(self) -> list[LocalFile]:
        return _code(self._files.values())

    @functools.cached_property
    def _own_licences(self) -> set[str]:
        at_the_top = (file for file in self._files.values() if "/" not in file.name[len(self._prefix) :])
        return {head.strip() for head in _heads(list(filter(_is_licence, at_the_top)), _FILES_READ)}

    @functools.cached_property
    def _signature(self) -> set[str]:
        """Return the words with which the project signs its copyright notices, or none if too few files have them."""
        checkout = checkout_of(self._folder)
        if checkout is None:
            return set()
        project_name = remote_of(checkout) or checkout.name
        words = _words(project_name).union(*map(_holders, self._own_licences))
        heads = list(_heads(self._all_code, _OWN_FILES_READ))
        signed = sum(not words.isdisjoint(_holders(head)) for head in heads)
        return words if signed > _SHARE_SIGNED * len(heads) else set()

    @functools.cached_property
    def _own_holders(self) -> set[str]:
        """Return the words that name the team: the remote's owner, and the holders in its own licences and code."""

        def is_surely_own(file: LocalFile) -> bool:
            folders = file.name[len(self._prefix) :].split("/")[:-1]
            return not any(
                _LIKELY.fullmatch(name) or _POSSIBLE.fullmatch(name) or _SURE.match(name) for name in folders
            )

        headers = _heads(list(filter(is_surely_own, self._all_code)), _OWN_FILES_READ)
        return self._owner.union(*map(_holders, itertools.chain(self._own_licences, headers)))

    @functools.cached_property
    def _owner(self) -> set[str]:
        checkout = checkout_of(self._folder)
        remote = remote_of(checkout) if checkout else None
        return _words(posixpath.basename(posixpath.dirname(remote or "")))


def _seems_own_module(folder: str, files: list[LocalFile], entries: Iterable[str]) -> bool:
    """Tell whether a folder called vendor/ is the team's own, as a shop's module about its vendors would be."""
    has_code_at_its_top = any(posixpath.dirname(file.name) == folder for file in _code(files))
    is_a_project = not _PARTS_OF_A_PROJECT.isdisjoint(entries)
    speaks_of_vendors = any(_VENDOR_WORD.search(head) for head in _heads(_code(files), _FILES_READ))
    return has_code_at_its_top or is_a_project or speaks_of_vendors


def _is_licence(file: LocalFile) -> bool:
    return bool(LICENSE_FILE.fullmatch(posixpath.basename(file.name))) and not _code([file])


def _code(files: Iterable[LocalFile]) -> list[LocalFile]:
    return [file for file in files if language_of_path(file.name) in code_languages()]


def _heads(files: list[LocalFile], most: int) -> Iterator[str]:
    """Yield the start of up to `most` files, taken at even steps. Links and unreadable files are skipped."""
    for file in files[:: len(files) // most + 1]:
        path = Path(file.path)
        try:
            if not path.is_symlink():
                with path.open(encoding="utf-8-sig", errors="replace") as stream:
                    yield stream.read(HEAD)
        except OSError:
            continue


def _holders(head: str) -> set[str]:
    """Return the words of the names in a text's copyright notices."""
    return _words(" ".join(_COPYRIGHT.findall(head)))


def _words(names: str) -> set[str]:
    words = re.findall(r"[^\W\d_]{3,}", names.lower())
    return {word for word in words if not _NO_NAME.fullmatch(word)}
