"""Datasets on the Hub. `datasets` says which files make up a split; they are then read in ranges, at one commit."""

import itertools
import logging
import posixpath
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from huggingface_hub import HfApi, HfFileSystem, RepoFile, RepoFolder, errors

from codetune.errors import CodetuneError, first_line
from codetune.network import limit_hub_waits, with_retries
from codetune.shards import manifest
from codetune.sources import formats
from codetune.sources.datafile import DataFile, format_of
from codetune.sources.document import Document
from codetune.sources.languages import (
    PROGRAMMING_LANGUAGES,
    PYTHON,
    canonical,
    folder_name,
    known_languages,
)
from codetune.sources.patterns import path_filter
from codetune.sources.settings import SourceSettings
from codetune.sources.splits import choose_split, files_of_split, holds_records
from codetune.sources.unit import Chunk, Source

log = logging.getLogger(__name__)

_LONGEST_REASON = 400  # Characters that are quoted from an error of `datasets`.

# Datasets also name folders for a format or a stage of their work.
_ALSO_PLAIN_WORDS = {
    "json",
    "csv",
    "xml",
    "text",
    "markdown",
    "svg",
    "clean",
    "formatted",
    "mask",
    "diff",
    "numpy",
    "pickle",
}


def open_hub(name: str, split: str, settings: SourceSettings) -> Source:
    """Open a dataset for use as `split`, "train" or "validation", and turn the Hub's errors into advice."""
    page = f"https://huggingface.co/datasets/{name}"
    try:
        return with_retries(partial(_open, name, split, page, settings), only_if_limited=True)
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


def _open(name: str, split: str, page: str, settings: SourceSettings) -> Source:
    """Open a dataset at one commit. `split` is what it is used for, and `page` is its address on the Hub."""
    limit_hub_waits()
    api = HfApi()
    api.auth_check(name, repo_type="dataset")
    info = api.dataset_info(name, revision=settings.revision, expand=["sha", "gated", "cardData"])
    commit = str(info.sha)
    folders = _language_folders(api, name, commit, settings)
    configs: Iterable[Any] = ()  # The subsets that the dataset's card declares.
    if info.card_data and not settings.data_dir:
        configs = info.card_data.get("configs") or ()
    data_dirs: list[str | None] = [*folders] if folders else [settings.data_dir]
    wanted = path_filter(settings)
    groups = []  # The files of each folder.
    for folder in data_dirs:
        part = _part_to_load(folder, settings.subset, configs)
        found = _files(name, commit, part, folder, split, settings.split)
        selected = [file for file in found if wanted(file.name)]
        groups.append([file.with_encoding(settings.encoding or "utf-8") for file in selected])
    files = [file for group in groups for file in group]
    if not files:
        raise CodetuneError(f"No file of {name} is left to read. Check --include and --exclude.")
    if unknown := [file.name for file in files if not format_of(file.name)]:
        raise CodetuneError(
            f"{name} holds {unknown[0]}, a format that codetune does not read. Skip it with --exclude."
        )
    licenses = info.card_data.get("license") if info.card_data else None
    description = manifest.SourceInfo.model_validate(
        {
            "name": name,
            "split": split,
            "revision": commit,
            "data_dir": ", ".join(folders) or settings.data_dir,
            "license": ", ".join(licenses) if isinstance(licenses, list) else licenses,
            "encodings": formats.encodings(files),
            "terms": page if info.gated else None,
        }
    )
    size = sum(file.size for file in files)
    if folders and settings.languages:
        chunks = partial(_by_language, folders, groups, settings)
    else:
        chunks = partial(formats.chunks, files, settings)
    has_text = formats.has_text(files)
    return Source(description, size, chunks, has_splits=True, is_on_the_hub=True, has_text=has_text)


def _part_to_load(folder: str | None, subset: str | None, configs: Iterable[Any]) -> dict[str, str | None]:
    """Return the arguments with which `datasets` loads a folder or a subset. `configs` are the card's subsets."""
    part = {"name": subset, "data_dir": folder}
    if folder:
        # Given a folder, `datasets` ignores the card's splits. So a subset named like the folder is loaded instead.
        language = folder_name(posixpath.basename(folder))
        for config in configs:
            if folder_name(str(config.get("config_name"))) == language:
                part = {"name": config["config_name"]}
    return part


def _language_folders(api: HfApi, name: str, commit: str, settings: SourceSettings) -> list[str]:
    """Return the folders of the wanted languages, by default Python's, from the dataset's top or from data/.

    There are none if --data-dir or --subset makes the choice, or if the dataset is not laid out by language.
    """
    if settings.data_dir or settings.subset:
        return []

    def folders(path: str | None) -> dict[str, str]:
        entries = api.list_repo_tree(name, path, revision=commit, repo_type="dataset")
        return {
            folder_name(entry.path.rpartition("/")[2]): entry.path
            for entry in entries
            if isinstance(entry, RepoFolder)
        }

    found = folders(None)
    if "data" in found:
        found = folders(found["data"]) or found
    # data/js serves for `javascript`, but only if there is no data/javascript.
    by_language = {canonical(key): path for key, path in found.items()} | found
    offered = sorted({canonical(key) for key in by_language} & known_languages().keys() - _ALSO_PLAIN_WORDS)
    if len(offered) < 2:
        return []
    chosen = []
    for language in settings.languages or [PYTHON]:
        folder = by_language.get(language) or by_language.get(canonical(language))
        if not folder:
            listed = [key for key in offered if key in PROGRAMMING_LANGUAGES]
            raise CodetuneError(
                f"{name} has no folder for {language}. Pass --data-dir, "
                f"or a --language such as: {', '.join(listed or offered)}."
            )
        chosen.append(folder)
    if not settings.language:
        log.info("%s has a folder for each language. Taking %s; --language picks others.", name, chosen[0])
    return list(dict.fromkeys(chosen))


def _by_language(
    folders: list[str], groups: list[list[DataFile]], settings: SourceSettings
) -> Iterator[Chunk]:
    """Yield the languages' chunks in turns, so that --max-tokens gets some of each."""
    streams = [formats.chunks(files, settings) for files in groups]
    for turn in itertools.zip_longest(*streams):
        for folder, chunk in zip(folders, turn, strict=True):
            if chunk:
                yield replace(chunk, read=partial(_labelled, chunk.read, posixpath.basename(folder)))


def _labelled(read: Callable[[], Iterable[Document]], language: str) -> Iterator[Document]:
    """Yield a chunk's documents with the language of their folder, whatever their extensions say."""
    for document in read():
        document.language = language
        yield document


def _files(
    name: str, commit: str, part: dict[str, str | None], folder: str | None, role: str, asked: str
) -> list[DataFile]:
    """Return one split's files, as `datasets` lists them given the arguments in `part`. Warn of omitted formats.

    `role` is "train" or "validation", and `asked` is --split. `folder` only matters for a dataset with a script.
    """
    import datasets

    try:
        builder = datasets.load_dataset_builder(name, revision=commit, **part)
    except (ValueError, FileNotFoundError, RuntimeError) as error:
        if "scripts are no longer supported" in str(error):
            return _files_beside_script(name, commit, folder, None if folder else part["name"], role, asked)
        complaint = str(error).partition("Example of usage")[0]
        reason = " ".join(complaint.split())[:_LONGEST_REASON].rstrip(".")
        raise CodetuneError(
            f"{name} cannot be read as asked ({reason}). Check --subset and --data-dir."
        ) from error
    splits = {str(split): urls for split, urls in builder.config.data_files.items()}
    everything = [url for urls in splits.values() for url in urls]
    urls = splits.get(choose_split(name, splits, role, asked), everything)  # For --split all.
    filesystem: Any = HfFileSystem()
    files = [
        DataFile(url, filesystem.resolve_path(url).path_in_repo, filesystem.info(url)["size"]) for url in urls
    ]
    # Of several formats in one folder, `datasets` keeps the commonest and says nothing.
    formats_read = set(map(format_of, everything))
    parents = sorted(set(map(posixpath.dirname, urls)))
    beside = (path for parent in parents for path in filesystem.ls(parent, detail=False))
    if others := [path for path in beside if holds_records(path) and format_of(path) not in formats_read]:
        example = filesystem.resolve_path(others[0]).path_in_repo
        log.warning("%s also has files of another format, such as %s. They are not read.", name, example)
    return files


def _files_beside_script(
    name: str, commit: str, folder: str | None, subset: str | None, role: str, asked: str
) -> list[DataFile]:
    """Return one split's files of records for a dataset with a loading script, which is never run.

    They lie in `folder`, else in the subset's folder, else in data/ or anywhere. `role` and `asked` pick the split.
    """
    entries = HfApi().list_repo_tree(name, folder, revision=commit, repo_type="dataset", recursive=True)
    sizes = {
        entry.path: entry.size
        for entry in entries
        if isinstance(entry, RepoFile) and holds_records(entry.path)
    }
    if folder:
        prefixes = [""]
    else:
        prefixes = [f"data/{subset}/", f"{subset}/"] if subset else ["data/", ""]
    paths: list[str] = []
    for prefix in prefixes:
        paths = sorted(path for path in sizes if path.startswith(prefix))
        if paths:
            break
    if not paths:
        cure = (
            "Leave out --subset, and choose with --language or --data-dir"
            if subset
            else "Download its data, and pass that"
        )
        raise CodetuneError(
            f"{name} needs its loading script, which codetune does not run, to find those records. {cure}."
        )
    log.info("%s has a loading script, which is not run. Its data files are read as they are.", name)
    files = [DataFile(f"hf://datasets/{name}@{commit}/{path}", path, sizes[path]) for path in paths]
    of_split = files_of_split(name, files, role, asked)
    if of_split is None:
        choose_split(name, ["train"], role, asked)  # Raises unless --split is train or all.
    return of_split or files
