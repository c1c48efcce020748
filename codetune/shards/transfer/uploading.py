"""Writes to a remote place. The Hub takes files in commits; any other store takes them one by one."""

import copy
import logging
import posixpath
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple

from codetune.buckets import RemotePath
from codetune.errors import CodetuneError, UsageError
from codetune.leases import Lease
from codetune.network import is_web_url, limit_hub_waits, with_retries
from codetune.shards.folder import ShardFolder
from codetune.shards.manifest import WORK

log = logging.getLogger(__name__)


class Kind(NamedTuple):
    """How shards or a model are named on the Hub."""

    repo_type: str
    form: str  # The URL as messages show it.
    pattern: str  # Matches such a URL, with the groups `repo` and `folder`.
    contents: str  # The word for the files in messages.


SHARDS = Kind(
    "dataset",
    "hf://datasets/OWNER/NAME",
    r"hf://datasets/(?P<repo>[\w.-]+/[\w.-]+)(?:/(?P<folder>[^@]*))?",
    "shards",
)
MODEL = Kind(
    "model",
    "hf://OWNER/NAME",
    r"hf://(?!datasets/|spaces/)(?P<repo>[\w.-]+/[\w.-]+)/?(?P<folder>)",
    "weights",
)


class Uploader:
    def __init__(self, place: ShardFolder, kind: Kind) -> None:
        self._place = place
        self._kind = kind
        self._parent: str | None = None  # The Hub's commit on which ours must build.
        self._hub = re.fullmatch(kind.pattern, place.name)  # None for any other store.
        if is_web_url(place.name) or (place.name.startswith("hf://") and not self._hub):
            raise UsageError(f"{place} cannot be written. For the Hub, name {kind.form}.")

    @property
    def replaces_at_once(self) -> bool:
        """Tell whether one commit can replace everything. A model has few files, but shards may exceed a commit."""
        return bool(self._hub) and self._kind == MODEL

    def prepare(self, public: bool) -> None:
        """On the Hub, make a private repository if there is none, and refuse a public one unless `public` allows it."""
        if self._hub:
            with self._place.errors_named():
                self._create_repository(self._hub["repo"], public)

    @contextmanager
    def alone(self) -> Iterator[Callable[[], None]]:
        """Keep other writers out, and yield a function that fails if one has come all the same.

        The Hub needs no lease, since it refuses a commit that does not follow our last.
        """
        if self._hub:
            yield lambda: None
            return
        with Lease(RemotePath(self._place.name.rstrip("/")) / WORK).held() as lease:
            yield lease.check

    def put(self, folder: Path, paths: list[str], check_alone: Callable[[], None]) -> None:
        """Upload `paths` from a local folder. Outside the Hub, `check_alone`, from `alone`, runs before each try."""
        filesystem, _ = self._place.remote
        with self._place.errors_named():
            if self._hub:
                from huggingface_hub import CommitOperationAdd

                self._commit([CommitOperationAdd(self._in_repo(path), folder / path) for path in paths])
            else:
                for path in paths:
                    (RemotePath(self._place.name.rstrip("/")) / path).upload(folder / path, check_alone)
            filesystem.invalidate_cache()

    def remove(self, paths: list[str]) -> None:
        filesystem, root = self._place.remote
        with self._place.errors_named():
            if self._hub and paths:
                from huggingface_hub import CommitOperationDelete

                log.warning(
                    "The Hub keeps old files in earlier commits. To honour an opt-out, run super_squash_history."
                )
                self._commit([CommitOperationDelete(self._in_repo(path)) for path in paths])
            else:
                for path in paths:
                    filesystem.rm_file(f"{root}/{path}")
            filesystem.invalidate_cache()

    def replace(self, folder: Path, paths: list[str], old: list[str]) -> None:
        """Remove `old` and put `paths` in one commit to the Hub."""
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete

        removals = [CommitOperationDelete(self._in_repo(path)) for path in old if path not in paths]
        with self._place.errors_named():
            additions = [CommitOperationAdd(self._in_repo(path), folder / path) for path in paths]
            self._commit([*removals, *additions])

    def _create_repository(self, name: str, public: bool) -> None:
        """Make the repository if it is missing, note its latest commit, and refuse a public one unless `public`."""
        from huggingface_hub import HfApi, errors

        limit_hub_waits()
        try:
            HfApi().create_repo(name, repo_type=self._kind.repo_type, private=True, exist_ok=True)
        except errors.HfHubHTTPError as error:
            raise CodetuneError(
                f"The Hub would not make {name} (status {error.response.status_code}). "
                "Run `hf auth login` with a token that may write there."
            ) from error
        repository = HfApi().repo_info(name, repo_type=self._kind.repo_type)
        self._parent = repository.sha
        if not (public or repository.private):
            raise CodetuneError(
                f"{name} is a public repository, so anyone could read these {self._kind.contents} and the code in "
                "them. Pass --public if they may, or name a private or a new repository."
            )

    def _in_repo(self, path: str) -> str:
        assert self._hub
        return posixpath.join(self._hub["folder"] or "", path)

    def _commit(self, operations: list[Any]) -> None:
        """Commit on top of the last commit that we know. The Hub refuses if someone else has committed since."""
        from huggingface_hub import HfApi, errors, utils

        assert self._hub
        commit = partial(
            HfApi().create_commit,
            self._hub["repo"],
            repo_type=self._kind.repo_type,
            commit_message=f"Copy {self._kind.contents}",
            parent_commit=self._parent,
        )
        try:
            with utils.disable_progress_bars():
                # A copy, because the client marks the operations that it has used.
                self._parent = with_retries(lambda: commit(copy.deepcopy(operations))).oid
        except errors.HfHubHTTPError as error:
            if error.response.status_code == HTTPStatus.PRECONDITION_FAILED:
                raise CodetuneError(
                    f"Someone else has written to {self._place} meanwhile. Wait for them, then run the same command."
                ) from error
            raise CodetuneError(
                f"The Hub refused a commit to {self._place} (status {error.response.status_code}: "
                f"{error.server_message}). Mend that, then run the same command again to carry on."
            ) from error
