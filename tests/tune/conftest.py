import json

import pytest

from tests import tiny


def code(number, functions=3):
    """Return a file that shares its shape with all others, but no run of twelve words."""
    return "".join(
        f"def load_{number}_{part}(path, size):\n    rows = read_rows(path, limit_{number}_{part})\n"
        f"    total_{number}_{part} = count_rows(rows, size)\n    return check_{number}_{part}(rows)\n\n\n"
        for part in range(functions)
    )


OLD = {f"old/m{number} [a].py": code(number) for number in range(20)}
NEW = {f"new/n{number}.py": code(100 + number, 2) for number in range(5)}


def commit(files, folder="project"):
    tiny.write_tree(files, folder)
    tiny.git(folder, "add", "--all")
    tiny.git(folder, "commit", "--quiet", "--message", "Change")


def result_of(outcome):
    return json.loads(outcome.ok().out)


def trained(shards):
    return {row["path"] for row in tiny.Folder(shards).kept if row["split"] == "train"}


@pytest.fixture
def project():
    tiny.git("project", "init", "--quiet")
    commit(OLD)
    commit(NEW)


@pytest.fixture
def tune(codetune, model):
    def run(*flags, folder="project", model=model):
        return codetune("tune", folder, "--model", model, "--gaps", 20, "--json", *flags)

    return run
