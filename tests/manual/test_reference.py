"""The reference pages say what the code has, and all of it."""

import importlib
import inspect
import re

import click
import pytest

from tests.manual.pages import page
from ucm.cli.main import ucm as command_line

MODULES = ["ucm", "ucm.connectors.hf", "ucm.compression", "ucm.sparse", "ucm.reuse", "ucm.speculation"]
# Members that only UCM's own packages use. Any other must be in the reference.
INTERNAL = {
    "KVSpec": "namespace page_groups root_key",
    "KVView": "hold locate match needed_parts shards why_lost why_missed",
    "KV": "load_held",
    "Load": "secure_layer settle speed_sample_s succeeded",
    "Save": "commit_whole settle",
    "Runner": "start_generation",
    "UCMCache": "announce",
    "CompressedCache": "end_prompt feed hand_over learn read_context report start_on_exact_prefix",
    "Compress": "changes_nothing head_floor is_capped layer_budgets milder removed_share scorer",
    "Guard": "add_sample collect takes_sample watch",
    "Sparse": "dense_among has_limit kept_share",
    "ChunkReuse": "has_share recomputed_share repaired_start_tokens",
    "PMRTree": "erase_owner new_drafter new_planner size_bytes",
}


def listed():
    """(module, heading, name): declaration, for the code at the start of each item of a list."""
    declarations, module, heading = {}, None, None
    for line in page("docs/reference.md").path.read_text().splitlines():
        if line.startswith("## "):
            module, heading = line[3:], None
        elif line.startswith("### "):
            heading = line[4:]
        elif start := re.match(r"- `[^`]+`(, `[^`]+`)*", line):
            for declaration in re.findall(r"`([^`]+)`", start[0]):
                declarations[module, heading, re.match(r"\w+", declaration)[0]] = declaration
    return declarations


LISTED = listed()
PUBLIC = [(module, name) for module in MODULES for name in importlib.import_module(module).__all__]


def type_text(annotation):
    return re.sub(r"(\w+\.)+|'", "", inspect.formatannotation(annotation))


def call_text(name, function):
    signature = inspect.signature(function)
    parameters = [each.replace(annotation=each.empty) for each in signature.parameters.values() if each.name != "self"]
    text = name + str(inspect.Signature(parameters)).replace("<factory>", "{}")
    return text if inspect.isclass(function) else f"{text} -> {type_text(signature.return_annotation)}"


def members_of(owner):
    """Declarations by name. What a class has from a base that is documented elsewhere is left out."""
    members = {name: f"{name}: {type_text(kind)}" for name, kind in inspect.get_annotations(owner).items()}
    for name, member in vars(owner).items():
        if name in members or any(hasattr(base, name) for base in owner.__mro__[1:] if not is_ours(base)):
            continue
        if getter := getattr(member, "fget", None) or getattr(member, "func", None):
            members[name] = f"{name}: {type_text(inspect.signature(getter).return_annotation)}"
        elif inspect.isroutine(member):
            members[name] = call_text(name, getattr(owner, name))
    return {name: text for name, text in members.items() if not name.startswith("_")}


def is_ours(owner):
    return owner.__module__.startswith("ucm.")


@pytest.mark.parametrize(("module", "name"), PUBLIC)
def test_a_public_name_is_listed_as_it_is(module, name):
    public = getattr(importlib.import_module(module), name)
    if not inspect.isclass(public):
        assert LISTED.get((module, None, name)) == call_text(name, public)
        return
    if issubclass(public, Exception):
        bases = ", ".join(base.__name__ for base in public.__bases__)
        assert LISTED.get((module, "Errors", name)) == f"{name}({bases})"
        return
    shown = {key[2]: text for key, text in LISTED.items() if key[:2] == (module, name)}
    members = members_of(public)
    for member in INTERNAL.get(name, "").split():
        del members[member]
    if name in shown:  # its fields are in its signature
        members = {key: text for key, text in members.items() if key not in inspect.signature(public).parameters}
        members[name] = call_text(name, public)
    for member in shown.keys() - members.keys():
        if f"self.{member} = " in inspect.getsource(public.__init__):
            members[member] = shown[member]
    assert shown and shown == members


def test_nothing_else_is_listed():
    names = {(module, name if heading in (None, "Errors") else heading) for module, heading, name in LISTED}
    assert names == set(PUBLIC)


def test_every_command_is_listed():
    text = page("docs/cli.md").path.read_text()
    assert set(re.findall(r"^\| `ucm (\w+)", text, re.M)) == set(command_line.commands)
    for name, group in command_line.commands.items():
        if isinstance(group, click.Group):
            (row,) = re.findall(rf"^\| `ucm {name} (.*?)`", text, re.M)
            assert set(row.split("\\|")) == set(group.commands)
