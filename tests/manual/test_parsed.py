"""All code in the manual fits the real commands and signatures, whether or not it can run here."""

import contextlib
import json
import re
import subprocess
import tomllib

import click
import pytest

from tests.manual.pages import PAGES, Block, Command
from tests.manual.parsing import check_call, check_python
from ucm import InvalidArgumentError

BLOCKS = [block for page in PAGES for block in page.blocks()]
# A changelog names what earlier releases had.
CURRENT_PAGES = [page for page in PAGES if page.name != "CHANGELOG.md"]


def check_block(block):
    if block.language == "python":
        check_python(block.text)
    elif block.language == "toml":
        tomllib.loads(block.text)
    elif block.language == "json":
        for document in re.split(r"\n(?=\{)", block.text):
            json.loads(document)
    elif commands := block.commands():
        subprocess.run(["bash", "-n"], input="\n".join(command.text for command in commands), text=True, check=True)
        for command in commands:
            for words in command.calls():
                check_call(words)


@pytest.mark.parametrize("block", [block for block in BLOCKS if block.language], ids=lambda block: block.place)
def test_a_block_fits(block):
    check_block(block)


@pytest.mark.parametrize("page", CURRENT_PAGES, ids=repr)
def test_commands_and_calls_within_sentences_fit(page):
    for span in page.spans():
        if re.match(r"(ucm|make|python) ", span):
            check_call(Command(span, []).calls()[0], is_whole=False)
        elif re.fullmatch(r"\w+\.\w+\(.*\)", span) and "..." not in span:
            with contextlib.suppress(SyntaxError):  # as in "kv.hint(keys, ttl_s=)"
                check_python(span)


@pytest.mark.parametrize(
    ("language", "text"),
    [
        ("sh", "ucm stats"),
        ("sh", "ucm stat --wach"),
        ("console", "$ ucm serve --listen ADDRESS \\\n  --host-size lots &"),
        ("sh", "ucm warm"),
        ("sh", "make tests"),
        ("sh", "python tools/soak.py --no-such-flag"),
        ("sh", """vllm serve M -k '{"kv_connector": "UCMConnector",\n"kv_connector_extra_config": {"hostsize": 1}}'"""),
        ("python", "ucm.open(hostsize=1)"),
        ("python", "store.flush(True)"),
        ("python", "kv.look_up(keys)"),
        ("python", "from ucm.sparse import Sparse\nSparse(kept=1)"),
    ],
)
def test_a_mistake_is_noticed(language, text):
    with pytest.raises((AssertionError, AttributeError, TypeError, click.UsageError, InvalidArgumentError)):
        check_block(Block("a test", language, None, text))
