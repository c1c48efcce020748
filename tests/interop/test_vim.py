"""A real Vim with the llama.vim of llama.cpp's source tree, against `codetune serve`."""

import shutil
from pathlib import Path

import pytest

from tests import tiny
from tests.conftest import COMMAND
from tests.interop.runtimes import TOOLS, free_port, run, server
from tests.serve import clients
from tests.serve.samples import PROGRAM
from tests.serve.servers import eventually

TYPED = PROGRAM[: PROGRAM.index("ze >=")]


@pytest.fixture(scope="module")
def url(make_shards, learn):
    """A model that knows the program by heart."""
    final = learn(make_shards([PROGRAM], validation_size=None, seq_length=128))
    port = free_port()
    address = f"http://127.0.0.1:{port}"
    with server(
        [COMMAND, "serve", "--model", str(final), "--port", str(port)], final.parent, f"{address}/health"
    ):
        yield address


def test_vim_shows_a_suggestion_and_takes_it_into_the_buffer(url, tmp_path):
    assert shutil.which("vim"), "This needs Vim 9, tmux and curl."
    above, _, line = TYPED.rpartition("\n")
    settings = [
        "set nocompatible noautoindent noswapfile viminfo= encoding=utf-8",
        f"set runtimepath+={tmp_path}",
        "call llama#init()",
        f"let g:llama_config.endpoint = '{url}/infill'",
        "let g:llama_config.show_info = 1",
        "set laststatus=2",
    ]
    plugin = (TOOLS / "llama.cpp/examples/llama.vim").read_bytes()
    tiny.write_tree({"autoload/llama.vim": plugin, "vimrc": "\n".join(settings), "total.py": f"{above}\n"})

    def tmux(*arguments):
        return run(["tmux", "-S", "tmux", "-f", "/dev/null", *arguments], no_proxy="*")

    def screen():
        return tmux("capture-pane", "-p")

    tmux("new-session", "-d", "-x", 200, "-y", 20, "vim -u vimrc total.py")
    try:
        assert eventually(lambda: "Add the data" in screen())
        tmux("send-keys", "-l", f"Go{line}")
        assert eventually(lambda: "    if size >= 0:" in screen()), screen()
        assert " / 256, " in screen(), "The status line must show the server's context."
        tmux("send-keys", "Tab")
        tmux("send-keys", "C-c")
        tmux("send-keys", ":w", "Enter")
        wanted = f"{above}\n    if size >= 0:\n"
        assert eventually(lambda: Path("total.py").read_text() == wanted), screen()
    finally:
        tmux("kill-server")


@pytest.mark.parametrize("editor", clients.EDITORS)
def test_each_editors_request_gets_the_rest_of_the_line(url, editor):
    assert clients.EDITORS[editor](url, TYPED, "\n") == "ze >= 0:"
