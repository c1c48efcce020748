"""Choosing languages, the paths of a checkout, and warnings about what a corpus holds."""

import json
from pathlib import Path

import pytest

from codetune.preprocess import PreprocessSettings
from codetune.sources.languages import canonical, known_languages
from tests import tiny
from tests.encode.conftest import CASES


@pytest.fixture
def checkout():
    tiny.git("repo", "init", "--quiet")
    files = {
        "src/a.py": tiny.program(0),
        "src/b.js": "let size = 1;\n",
        "src/c.go": "package main\n",
    }
    for name, text in (files | {"po/de.po": 'msgid "name"\nmsgstr "Name"\n' * 99}).items():
        Path("repo", name).parent.mkdir(parents=True, exist_ok=True)
        Path("repo", name).write_text(text)


@pytest.mark.parametrize(
    "flags", [("--language", "python, JavaScript"), ("--language", "js", "--language", "python")]
)
def test_several_languages_mean_all_of_them(checkout, prepare, flags):
    folder = prepare("repo", "--spy", *flags)
    assert ([row["language"] for row in folder.kept], folder.changed) == (
        ["python", "javascript"],
        {"spy": 1},
    )
    assert PreprocessSettings(dataset="a", out="b", language="go").language == ("go",)


def test_every_language_of_the_stack_is_found_by_its_extensions(prepare):
    assert len(known_languages()) >= 358
    for some in (list(known_languages())[start::4] for start in range(4)):
        paths = [f"a{ending}" for name in some for ending in known_languages()[name]]
        records = [{"content": f"x{n} = 1\n", "path": path} for n, path in enumerate([*paths, "a.unknown"])]
        assert prepare(records, "--language", ",".join(some), "--no-spy").dropped == {"other_language": 1}


@pytest.mark.parametrize(
    ("label", "folder"),
    [
        ("F#", "f-sharp"),
        ("C#", "c-sharp"),
        ("Objective-C++", "objective-cpp"),
        ("Graphviz (DOT)", "graphviz-dot"),
        ("Cap'n Proto", "capn-proto"),
        ("HTML+Django", "html+django"),
        ("Emacs Lisp", "emacs-lisp"),
        ("Solidity", "solidity"),
    ],
)
def test_a_label_is_the_language_of_its_folder(prepare, label, folder):
    assert canonical(label) == folder in known_languages()
    records = [{"content": f"x = {lang}\n", "lang": lang} for lang in (label, "Go")]
    assert [row["language"] for row in prepare(records, "--language", folder).kept] == [folder]


def test_translations_are_left_out_unless_asked_for(checkout, attempt, prepare):
    unasked = prepare("repo", out="unasked")
    assert "po" not in unasked.manifest["languages"]
    assert unasked.dropped["data_file"] == 1
    for flags in (("--dry-run",), ()):
        outcome = attempt("repo", "--include", "*", *flags).ok()
        assert "data or translations (po)" in outcome.err
        assert outcome.out.split("Tokens by language")[1].split()[0] == "po"
    folder = tiny.Folder("out")
    assert folder.manifest["languages"] == {row["language"]: len(folder.ids(row)) for row in folder.kept}
    assert "Warning" not in attempt("repo/src", out="code").ok().err


def test_prose_that_the_filters_drop_names_the_cure(attempt):
    assert "--filters none" in attempt(CASES / "prose.jsonl").ok().err
    assert "Warning" not in attempt(CASES / "prose.jsonl", "--filters", "none", out="all").ok().err
    attempt([json.loads((CASES / "prose.jsonl").read_text().splitlines()[0])], out="none").refused(
        "--filters none"
    )


@pytest.mark.parametrize("source", ["repo/src", "repo/src/*.*", "repo/s*", "repo/src/a.py,repo/src/b.js"])
def test_paths_count_from_the_enclosing_checkout(checkout, prepare, codetune, source):
    assert [(row["repo"], row["path"]) for row in prepare(source, "--validation-fraction", 0).kept[:2]] == [
        ("repo", "src/a.py"),
        ("repo", "src/b.js"),
    ]
    codetune("remove", "out", "--path", "src/a.py", "--out", "fewer").ok()
    assert tiny.Folder("fewer").kept[0]["path"] == "src/b.js"


def test_patterns_still_count_from_the_source(checkout, prepare):
    assert [row["path"] for row in prepare("repo/src", "--exclude", "src/", "--exclude", "/b.js").kept] == [
        "src/a.py",
        "src/c.go",
    ]


def test_a_checkouts_files_without_an_extension_are_not_assumed_to_be_the_language(prepare):
    Path("repo").mkdir()
    for name, text in {
        "LICENSE": "Free to use.",
        "run": "#!/usr/bin/env node\nrun()",
        "a.js": "let a",
    }.items():
        Path("repo", name).write_text(text)
    assert [row["path"] for row in prepare("repo", "--language", "javascript").kept] == ["a.js", "run"]
