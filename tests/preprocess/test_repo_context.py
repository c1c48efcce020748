"""Repositories as pieces, checked on the decoded rows alone."""

import re
from collections import defaultdict
from pathlib import Path

import pytest

from codetune import spy
from codetune.sources.imports import imports_of, in_order
from tests import tiny
from tests.repositories import FILES, RECORDS

FLAGS = ("--repo-context", "--seq-length", 256, "--validation-fraction", 0)


def pieces(folder, split="train"):
    for row in folder.rows(split):
        start = 0
        for length in row["seq_lengths"]:
            yield folder.tokenizer.decode(row["input_ids"][start : start + length], False)
            start += length


def parts(folder, split="train"):
    """The texts under each repository and path."""
    found = defaultdict(list)
    for piece in pieces(folder, split):
        opening, *files = piece.removesuffix(tiny.EOS).split("<|file_sep|>")
        for file in files:
            path, _, text = file.partition("\n")
            found[re.fullmatch(r"<\|repo_name\|>(.*)\n", opening)[1], path].append(text)
    return found


def check_whole(folder, expected):
    """Each file's tokens are stored once, under its own header, where the ledger says."""
    assert parts(folder).keys() == expected.keys() == {(row["repo"], row["path"]) for row in folder.kept}
    for row in folder.kept:
        texts = [folder.tokenizer.decode(ids, False) for ids in folder.pieces(row)]
        bodies = [text.removesuffix(tiny.EOS).split(f"<|file_sep|>{row['path']}\n")[1] for text in texts]
        assert "".join(bodies) == expected[row["repo"], row["path"]]
        assert sorted(bodies) == sorted(parts(folder)[row["repo"], row["path"]])


@pytest.mark.parametrize("with_spy", [False, True])
def test_scattered_files_come_together_and_leave_with_their_headers(prepare, codetune, small_units, with_spy):
    flags = (*FLAGS, "--spy" if with_spy else "--no-spy", "--shard-size", 3000)
    folder = prepare(RECORDS, *flags, "--workers", 1)
    expected = {name: spy.encode(text) if with_spy else text for name, text in FILES.items()}
    check_whole(folder, expected)
    assert max(piece.count("<|file_sep|>") for piece in pieces(folder)) > 1
    assert max(map(len, parts(folder).values())) > 1
    codetune(
        "remove",
        "out",
        "--path",
        "src/pkg/d0/m2.py",
        "--path",
        "src/pkg/d0/m0.py",
        "--repo",
        "owner/r1",
        "--out",
        "fewer",
    ).ok()
    left = {
        name: text for name, text in expected.items() if name[0] != "owner/r1" and name[1][-4] not in "02"
    }
    check_whole(tiny.Folder("fewer"), left)
    for name in ("out", "fewer"):
        codetune("verify", name).ok()


@pytest.mark.slow
def test_the_bytes_do_not_depend_on_the_workers(prepare, small_units):
    one, two = (
        prepare(RECORDS, *FLAGS, "--fim-rate", 0.5, "--workers", n, out=f"out{n}").files() for n in (1, 2)
    )
    assert one == two


def test_gaps_are_cut_as_people_leave_them(prepare):
    folder = prepare(RECORDS, *FLAGS, "--fim-rate", 1, "--fim-spm-rate", 0)
    found = [
        re.fullmatch("<fim_prefix>(.*)<fim_suffix>(.*)<fim_middle>(.*)", text, re.DOTALL)
        for own in parts(folder).values()
        for text in own
    ]
    assert sum(len(one[0]) - 36 for one in found) == sum(map(len, FILES.values()))
    ended = [one for one in found if one[2].startswith("\n")]
    assert len(ended) > len(found) / 2
    assert {(bool(one[1].rpartition("\n")[2].strip()), "\n" in one[3]) for one in ended} >= {
        (True, False),
        (False, False),
        (False, True),
    }


def test_starcoder2s_tokens_give_its_layout(prepare, tmp_path):
    own = tiny.save_tokenizer(
        tmp_path / "own", tiny.byte_level(special=(tiny.EOS, "<repo_name>", "<file_sep>"))
    )
    folder = prepare(
        [{"repo": "r", "path": "a.py", "content": "x = 1\n"}],
        *FLAGS,
        "--tokenizer",
        own,
        "--fim-rate",
        1,
        "--fim-spm-rate",
        0,
    )
    assert next(pieces(folder)).startswith("<repo_name>r<file_sep><fim_prefix>a.py\n")
    assert "<|file_sep|>" not in folder.manifest["tokenizer"]["added_tokens"]


@pytest.mark.parametrize(
    ("files", "order"),
    [
        (
            {
                "src/p/__init__.py": "",
                "src/p/a.py": "from p import z\nimport json",
                "src/p/json.py": "",
                "src/p/z.py": "",
            },
            [0, 3, 1, 2],
        ),
        (
            {"p/a/x.py": "from ..b import (\n y,\n)", "p/b/y.py": "from . import z as w", "p/b/z.py": ""},
            [2, 1, 0],
        ),
        (
            {"a.ts": "import {x} from './lib'", "b.js": "", "lib/index.ts": "require('../z.js')", "z.ts": ""},
            [3, 2, 0, 1],
        ),
        ({"a.py": "import b", "b.py": "import a"}, [1, 0]),
        ({"b/x.go": "", "a/y.go": "", "b/c/z.go": "", "b/y.go": ""}, [1, 0, 3, 2]),
    ],
)
def test_a_file_comes_after_what_it_imports(files, order):
    assert list(in_order(list(files), [imports_of(*file) for file in files.items()])) == order


@pytest.mark.parametrize(
    ("kind", "name"),
    [("file", tuple), ("folder", lambda key: (key[0], Path(key[1]).parent)), ("repo", lambda key: key[0])],
)
def test_a_name_keeps_its_side_whatever_its_text(prepare, kind, name):
    flags = (*FLAGS[:3], "--hold-out-by", kind, "--validation-fraction", 0.4)
    folder = prepare(RECORDS, *flags)
    sides = [set(map(name, parts(folder, split))) for split in ("train", "validation")]
    assert all(sides)
    assert not sides[0] & sides[1]
    edited = prepare([record | {"content": record["content"] + "y = 2\n"} for record in RECORDS], *flags)
    assert (
        parts(edited, "validation").keys()
        == parts(prepare(RECORDS, *flags, out="again"), "validation").keys()
    )


def test_what_cannot_work_is_refused(attempt):
    attempt(["x = 1"], "--hold-out-by", "repo").refused("no repository")
    attempt(RECORDS, "--repo-context", "--packing", "concat").refused("best-fit", code=2)
