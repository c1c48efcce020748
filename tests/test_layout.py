"""What import-linter cannot say about the package."""

import graphlib
import pkgutil
import re
import types
from pathlib import Path

import grimp
import pytest

import codetune
from codetune import CodetuneError
from codetune.train import compat


def test_no_modules_import_each_other():
    graph = grimp.build_graph("codetune", cache_dir=None)
    packages = {name for name in graph.modules if graph.find_children(name)}  # These only name the surface.
    imports = {name: graph.find_modules_directly_imported_by(name) - packages for name in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 100


@pytest.mark.parametrize(
    "name", ["preprocess", "train", "evaluate", "shards", "spy", "report", "serve", "tune"]
)
def test_no_submodule_hides_a_public_function(name):
    package = pkgutil.resolve_name(f"{codetune.__name__}.{name}")
    assert not {module.name for module in pkgutil.iter_modules(package.__path__)} & set(package.__all__)


def test_a_private_name_that_is_gone_is_an_error():
    with pytest.raises(CodetuneError, match="DeepSpeed has no _hp_mapping"):
        compat.fp32_fragment(types.SimpleNamespace())
    with pytest.raises(CodetuneError, match="peft"):
        compat.trainable_token_rows(types.SimpleNamespace(modules=list))


def test_no_test_module_imports_another():
    files = list(Path(__file__).parent.rglob("test_*.py"))
    assert len(files) > 50
    assert not [
        file.name for file in files if re.search(r"^from tests\S*\.test_", file.read_text(), re.MULTILINE)
    ]
