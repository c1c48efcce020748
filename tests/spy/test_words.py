import argparse
import ast
import asyncio.tasks
import inspect
import re

import pytest

from codetune.spy import encode, grammar
from codetune.spy.words import words_of


@pytest.mark.parametrize("module", [argparse, ast, asyncio.tasks, grammar])
def test_the_words_are_those_of_the_source(module):
    source = inspect.getsource(module) + "for a, (b, c) in d:\n    from ... import e, f\n"
    assert re.findall(r"\w+", words_of(encode(source))) == re.findall(r"\w+", source)
