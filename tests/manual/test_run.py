"""Each page's commands and Python run, from its top to its bottom."""

import ast
import re
import shlex

import huggingface_hub.constants
import pytest
from click.testing import CliRunner

from tests.manual.pages import PAGES
from tests.manual.scratch import TIER_SIZE, Scratch, make_samples
from ucm.cli.main import ucm as command_line

_NO_QUICK_END = {"serve", "bench", "demo", "--watch"}
_SHORTER = {"eval": ["--cases", "1", "--max-new-tokens", "2"], "generate": ["--max-new-tokens", "4"]}


def steps_of(page):
    """(block, text) for each piece of Python, and each call of `ucm` that ends soon and needs no unmade file."""
    unmade_files = set(re.findall(r"> (\S+)$", page.path.read_text(), re.M))
    for block in page.blocks():
        if block.needs:
            continue
        if block.language == "python":
            yield block, ast.unparse(ast.parse(block.text))  # with no comments
        for command in block.commands():
            for words in command.calls():
                if words[0] == "ucm" and not (_NO_QUICK_END | unmade_files) & set(words):
                    yield block, shlex.join(words[1:])


def run_command(arguments):
    result = CliRunner().invoke(command_line, arguments + _SHORTER.get(arguments[0], []), catch_exceptions=False)
    is_finding = result.exit_code == 1 and "Error" not in result.output  # such as "nothing is stored under that name"
    assert result.exit_code == 0 or is_finding, f"ucm {shlex.join(arguments)}\n{result.output}"


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    make_samples(folder := tmp_path_factory.mktemp("samples"))
    return folder


@pytest.mark.parametrize("page", [p for p in PAGES if any(steps_of(p)) and p.name != "docs/tutorial.md"], ids=repr)
def test_a_page_runs(page, samples, tmp_path_factory, monkeypatch, start_daemon, open_store):
    scratch = Scratch(folder := tmp_path_factory.mktemp("m"), samples)
    monkeypatch.chdir(folder)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    for variable in ("XDG_CACHE_HOME", "XDG_RUNTIME_DIR"):
        monkeypatch.setenv(variable, str(folder))
    steps = [(block, text) for block, shown in steps_of(page) if (text := scratch.adapted(shown))]
    if not steps:
        pytest.skip("its commands name what only the reader has")
    if any(scratch.address in text for _, text in steps):
        start_daemon(listen=scratch.address, host_size=TIER_SIZE, disk_size=TIER_SIZE)
    objects = {}
    for block, text in steps:
        if block.language == "python":
            objects = objects or scratch.objects(open_store(host_size=TIER_SIZE))
            exec(compile(text, block.place, "exec"), objects)
        else:
            run_command(shlex.split(text))
