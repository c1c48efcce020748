"""Writes to a remote place. The Hub takes files in commits; any other store takes them one by one."""

import copy
import logging
import posixpath
import re
from functools import partial
from pathlib import Path
from typing import Any

from codetune.errors import CodetuneError, UsageError
from codetune.network import is_web_url, limit_hub_waits, with_retries
from codetune.shards.folder import ShardFolder

log = logging.getLogger(__name__)

_ON_THE_HUB = re.compile(r"hf://datasets/(?P<repo>[\w.-]+/[\w.-]+)(?:/(?P<folder>[^@]*))?")


class Uploader:
    def __init__(self, place: ShardFolder) -> None:
        self._place, self._hub = place, _ON_THE_HUB.fullmatch(place.name)
        if is_web_url(place.name) or (place.name.startswith("hf://") and not self._hub):
            raise UsageError(f"{place} cannot be written. For the Hub, name hf://datasets/OWNER/NAME.")

    def prepare(self) -> None:
        """On the Hub, makes a private repository if there is none."""
        if self._hub:
            with self._place.errors_named():
                self._create_repository(self._hub["repo"])

    def put(self, folder: Path, paths: list[str]) -> None:
        filesystem, root = self._place.remote
        with self._place.errors_named():
            if self._hub:
                from huggingface_hub import CommitOperationAdd

                self._commit([CommitOperationAdd(self._in_repo(path), folder / path) for path in paths])
            else:
                for path in paths:
                    self._put_file(folder / path, f"{root}/{path}")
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

    def _put_file(self, file: Path, target: str) -> None:
        filesystem, _ = self._place.remote
        if "s3" not in filesystem.protocol:  # There it would make a bucket, which is for the user to do.
            filesystem.makedirs(posixpath.dirname(target), exist_ok=True)
        try:
            filesystem.put_file(str(file), target)
        except FileNotFoundError as error:
            raise CodetuneError(
                f"{self._place} is in a bucket that does not exist. Make it first."
            ) from error

    def _create_repository(self, name: str) -> None:
        from huggingface_hub import HfApi, errors

        limit_hub_waits()
        try:
            HfApi().create_repo(name, repo_type="dataset", private=True, exist_ok=True)
        except errors.HfHubHTTPError as error:
            raise CodetuneError(
                f"The Hub would not make {name} (status {error.response.status_code}). "
                "Run `hf auth login` with a token that may write there."
            ) from error
        if not HfApi().dataset_info(name).private:
            log.warning("%s is a public repository, so anyone can read these shards.", name)

    def _in_repo(self, path: str) -> str:
        assert self._hub
        return posixpath.join(self._hub["folder"] or "", path)

    def _commit(self, operations: list[Any]) -> None:
        from huggingface_hub import HfApi, errors, utils

        assert self._hub
        commit = partial(
            HfApi().create_commit, self._hub["repo"], repo_type="dataset", commit_message="Copy shards"
        )
        try:
            with utils.disable_progress_bars():
                # A copy, because the client marks the operations that it has used.
                with_retries(lambda: commit(copy.deepcopy(operations)))
        except errors.HfHubHTTPError as error:
            raise CodetuneError(
                f"The Hub refused a commit to {self._place} (status {error.response.status_code}: "
                f"{error.server_message}). Mend that, then run the same command again to carry on."
            ) from error
