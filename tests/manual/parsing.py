"""Holds a command or a piece of Python to the real interface, without running it."""

import ast
import importlib
import inspect
import json
import re
from dataclasses import fields

import click

import ucm
from tests.manual.pages import ROOT
from ucm.base.settings import Settings, read_settings
from ucm.cli.main import ucm as command_line
from ucm.connectors.hf import Runner
from ucm.connectors.options import Options

SETTINGS = {setting.name for setting in fields(Settings)}

_PLACEHOLDER = re.compile(r"\$|\b[A-Z][A-Z_]{2,}\b")
# What the manual calls its objects.
_OBJECTS = {"ucm": ucm, "store": ucm.Store, "kv": ucm.KV, "spec": ucm.KVSpec, "load": ucm.Load, "runner": Runner}


def has_placeholder(text):
    return bool(_PLACEHOLDER.search(text))


def check_call(words, is_whole=True):
    """A sentence may name a command with only some of its words."""
    program, *arguments = words
    if program == "ucm":
        _check_ucm(arguments, is_whole)
    elif program == "make":
        _check_make(arguments)
    elif program.endswith("python") and arguments and arguments[0].startswith("tools/"):
        _check_tool(arguments)
    for word in arguments:
        if word.startswith("{"):
            _check_engine_options(json.loads(word))


def check_python(source):
    known, tree = dict(_OBJECTS), ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("ucm"):
            module = importlib.import_module(node.module)
            assert {each.name for each in node.names} <= set(module.__all__)
            known |= {each.name: getattr(module, each.name) for each in node.names}
    for node in ast.walk(tree):
        match node:
            case ast.Call(func=ast.Name(id=name)) if name in known:
                _check_arguments(known[name], node)
            case ast.Call(func=ast.Attribute(value=ast.Name(id=name), attr=member)) if name in known:
                _check_arguments(getattr(known[name], member), node)


def _check_arguments(function, call):
    keywords = {each.arg: None for each in call.keywords if each.arg}
    signature = inspect.signature(function)
    own = [None] * ("self" in signature.parameters)
    signature.bind_partial(*own, *call.args, **keywords)
    if "settings" in signature.parameters:
        assert keywords.keys() <= SETTINGS | signature.parameters.keys()


def _check_ucm(arguments, is_whole):
    command = command_line
    while isinstance(command, click.Group) and arguments and not arguments[0].startswith("-"):
        name, *arguments = arguments
        if has_placeholder(name) or "|" in name:
            return
        assert name in command.commands, f"ucm has no command {name}"
        command = command.commands[name]
    context = click.Context(command, help_option_names=["-h", "--help"])
    if not is_whole:
        flags = {flag for each in command.get_params(context) for flag in (*each.opts, *each.secondary_opts)}
        assert {word for word in arguments if word.startswith("--")} <= flags
        return
    values, extra, _ = command.make_parser(context).parse_args(list(arguments))
    assert not extra
    for parameter in command.params:
        value = values.get(parameter.name)
        if not isinstance(value, str | list | tuple):
            assert not parameter.required or "help" in values, f"{parameter.name} is missing"
        elif not has_placeholder(str(value)) and not isinstance(parameter.type, click.Path):
            parameter.type_cast_value(context, value)
            if parameter.name in SETTINGS:
                read_settings({parameter.name: value})


def _check_make(arguments):
    rules = re.findall(r"^([\w. -]+):(?!=)", (ROOT / "Makefile").read_text(), re.M)
    assert {word for word in arguments if re.fullmatch(r"[a-z][\w.-]*", word)} <= set(" ".join(rules).split())


def _check_tool(arguments):
    """Some tools need an engine to start, so their flags are looked for in their source."""
    tool = ROOT / arguments[0]
    source = "".join(file.read_text() for file in (tool.rglob("*.py") if tool.is_dir() else [tool]))
    for flag in (word for word in arguments if word.startswith("--")):
        assert f'"{flag}"' in source or f"    {flag[2:].replace('-', '_')}: " in source, flag  # or a dataclass's field


def _check_engine_options(config):
    if "hicache_storage_backend_extra_config_json" in config:
        _check_engine_options(json.loads(config["hicache_storage_backend_extra_config_json"]))
    elif "kv_connector_extra_config" in config:
        _read_options("vllm", config["kv_connector"], config["kv_connector_extra_config"])
    elif "linker" in config:
        _read_options("sglang", config["linker"], config["linker_extra_config"])
    elif "class_name" in config:
        _read_options("sglang", config["class_name"], config)


def _read_options(engine, connector, options):
    """A connector's own options are among the words that its source quotes; importing it would need the engine."""
    assert connector in importlib.import_module(f"ucm.connectors.{engine}").__all__
    source = "".join(file.read_text() for file in (ROOT / "connectors" / engine).rglob("*.py"))
    Options.read(options, re.findall(r'"(\w+)"', source))
