"""Datasets on the Hub. `datasets` says which files make up a split; they are then read in ranges, at one commit."""

import logging
import posixpath
from functools import partial
from typing import Any

from huggingface_hub import HfApi, HfFileSystem, RepoFolder, errors

from codetune.errors import CodetuneError, first_line
from codetune.network import limit_hub_waits
from codetune.preprocess.languages import PROGRAMMING_LANGUAGES, PYTHON, canonical
from codetune.preprocess.sources.datafile import DataFile, format_of
from codetune.preprocess.sources.formats import records
from codetune.preprocess.sources.options import SourceOptions
from codetune.preprocess.sources.patterns import path_filter
from codetune.preprocess.sources.splits import choose_split, holds_records
from codetune.preprocess.sources.unit import Source
from codetune.shards import manifest

log = logging.getLogger(__name__)


def open_hub(name: str, split: str, settings: SourceOptions) -> Source:
    page = f"https://huggingface.co/datasets/{name}"
    try:
        return _open(name, split, page, settings)
    except errors.GatedRepoError as error:
        raise CodetuneError(
            f"{name} is gated. Accept its terms at {page}, then run `hf auth login`."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise CodetuneError(f"{name} has no revision {settings.revision}. Check --revision.") from error
    except errors.RepositoryNotFoundError as error:
        raise CodetuneError(
            f"{name} is neither a file or folder here nor a dataset on the Hub. "
            "Check the name; a private dataset needs `hf auth login`."
        ) from error
    except CodetuneError:
        raise
    except Exception as error:  # The client's network errors share no narrower class.
        raise CodetuneError(
            f"{name} is not a file or folder here, and the Hub did not serve it ({first_line(error)}). "
            "Check the name and the network."
        ) from error


def _open(name: str, split: str, page: str, settings: SourceOptions) -> Source:
    limit_hub_waits()
    api = HfApi()
    api.auth_check(name, repo_type="dataset")
    info = api.dataset_info(name, revision=settings.revision, expand=["sha", "gated", "cardData"])
    commit = str(info.sha)
    data_dir = settings.data_dir or (
        None if settings.subset else _language_folder(api, name, commit, settings)
    )
    part = {"name": settings.subset, "data_dir": data_dir}
    # Given a folder, `datasets` ignores the card's splits. So a language's own subset is taken in its place.
    for config in (info.card_data and not settings.data_dir and info.card_data.get("configs")) or ():
        if data_dir and canonical(str(config.get("config_name"))) == canonical(posixpath.basename(data_dir)):
            part = {"name": config["config_name"]}
    wanted = path_filter(settings)
    files = [file for file in _files(name, commit, part, split, settings.split) if wanted(file.name)]
    if not files:
        raise CodetuneError(f"No file of {name} is left to read. Check --include and --exclude.")
    if unknown := [file.name for file in files if not format_of(file.name)]:
        raise CodetuneError(
            f"{name} holds {unknown[0]}, a format that codetune does not read. Skip it with --exclude."
        )
    files = [file.with_encoding(settings.encoding or "utf-8") for file in files]
    licenses = info.card_data.get("license") if info.card_data else None
    description = manifest.SourceInfo.model_validate(
        {
            "name": name,
            "split": split,
            "revision": commit,
            "data_dir": data_dir,
            "license": ", ".join(licenses) if isinstance(licenses, list) else licenses,
            "encodings": records.encodings(files),
            "terms": page if info.gated else None,
        }
    )
    size = sum(file.size for file in files)
    return Source(
        description,
        size,
        partial(records.chunks, files, settings),
        has_splits=True,
        has_text=records.has_text(files),
    )


def _language_folder(api: HfApi, name: str, commit: str, settings: SourceOptions) -> str | None:
    """In a dataset with one folder for each language, at its top or under data/, the folder to read."""

    def folders(path: str | None) -> dict[str, str]:
        entries = api.list_repo_tree(name, path, revision=commit, repo_type="dataset")
        return {canonical(e.path.rpartition("/")[2]): e.path for e in entries if isinstance(e, RepoFolder)}

    found = folders(None)
    if "data" in found:
        found = folders(found["data"]) or found
    if len(PROGRAMMING_LANGUAGES & found.keys()) < 2:
        return None
    language = canonical(settings.language or PYTHON)
    if language not in found:
        listed = ", ".join(sorted(PROGRAMMING_LANGUAGES & found.keys()))
        raise CodetuneError(
            f"{name} has no folder for {language}. Pass --data-dir, or --language with one of: {listed}."
        )
    if not settings.language:
        log.info(
            "%s has a folder for each language. Taking %s; --language picks another.", name, found[language]
        )
    return found[language]


def _files(name: str, commit: str, part: dict[str, str | None], role: str, asked: str) -> list[DataFile]:
    import datasets

    try:
        builder = datasets.load_dataset_builder(name, revision=commit, **part)
    except (ValueError, FileNotFoundError, RuntimeError) as error:
        reason = " ".join(str(error).split("Example of usage")[0].split())[:400].rstrip(".")
        raise CodetuneError(
            f"{name} cannot be read as asked ({reason}). Check --subset and --data-dir."
        ) from error
    splits = {str(split): urls for split, urls in builder.config.data_files.items()}
    everything = [url for urls in splits.values() for url in urls]
    urls = splits.get(choose_split(name, splits, role, asked), everything)
    filesystem: Any = HfFileSystem()
    files = [
        DataFile(url, filesystem.resolve_path(url).path_in_repo, filesystem.info(url)["size"]) for url in urls
    ]
    # Of several formats in one folder, `datasets` keeps the commonest and says nothing.
    formats = set(map(format_of, everything))
    beside = (
        path for folder in sorted(set(map(posixpath.dirname, urls))) for path in filesystem.ls(folder, False)
    )
    if others := [path for path in beside if holds_records(path) and format_of(path) not in formats]:
        example = filesystem.resolve_path(others[0]).path_in_repo
        log.warning("%s also has files of another format, such as %s. They are not read.", name, example)
    return files
