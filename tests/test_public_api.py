"""Pins the public names. After adding one, run: python -m tests.regenerate"""

import argparse
import dataclasses
import enum
import importlib
import inspect
import re
from collections import Counter

from tests.support import ROOT
from ts_wire import Wire
from ts_wire.cli import main

PINNED = ROOT / "tests/public_api.txt"
MODULES = ["", ".msgpack", ".capture", ".schema", ".transport", ".testing", ".testing.strategies"]
PROTOCOLS = {"__enter__", "__aenter__", "__iter__", "__aiter__", "__await__"}
PROTOCOLS |= {"__array__", "__dlpack__"}
# Only the library calls these constructors.
MADE_BY_US = {
    *("AsyncClient", "Client", "EngineEndpoint", "SimulatedEngine", "ExecutionHandle"),
    "StepStream",
    *("TokenStream", "Operation", "ReadyJobBuilder", "InferenceJob", "Entry", "Finding", "Schema"),
    *("Generation", "EngineChange", "EngineStatus", "CallRecord", "RequestRecord", "StateRecord"),
    *("EngineCheck", "CheckReport", "Verdict", "Breach"),
}
# A schema's model is internal: its file is the stable form.
SCHEMA_MODEL = {"enums", "find", "messages", "request_types", "unions"}


def parameters(function):
    """The names, their kinds and which are optional: what a caller relies on."""
    signature = inspect.signature(function)
    bare = [
        each.replace(
            annotation=each.empty, default=each.empty if each.default is each.empty else ...
        )
        for each in signature.parameters.values()
        if each.name != "self"
    ]
    text = str(signature.replace(parameters=bare, return_annotation=signature.empty))
    return text.replace("Ellipsis", "...")


def own_members(cls, bases):
    members = {}
    for owner in reversed(cls.__mro__):
        if owner.__module__.startswith("ts_wire") and not any(owner in b.__mro__ for b in bases):
            members |= vars(owner) | dict.fromkeys(inspect.get_annotations(owner))
    hidden = {"__init__"} if cls.__name__ in MADE_BY_US else set()
    if cls.__name__ == "Schema":
        hidden |= SCHEMA_MODEL
    if issubclass(cls, Wire) and cls is not Wire:  # the released schemas pin the fields
        hidden |= {"__init__", *(field.name for field in dataclasses.fields(cls))}
    return {key: member for key, member in members.items() if key not in hidden}


def class_lines(name, cls, public):
    bases = [base for base in cls.__mro__[1:-1] if base in public or base.__module__ == "builtins"]
    nearest = [base for base in bases if not any(base in other.__mro__[1:] for other in bases)]
    yield f"{name}: class({', '.join(base.__name__ for base in nearest)})"
    if issubclass(cls, enum.Enum):
        yield from (f"{name}.{member.name} = {member.value}" for member in cls)
        return
    for key, member in sorted(own_members(cls, bases).items()):
        if key == "__init__" or (key[0] != "_" and inspect.isroutine(member)):
            yield f"{name}.{key}{parameters(getattr(cls, key))}"
        elif key[0] != "_" or key in PROTOCOLS:
            yield f"{name}.{key}"


def command_lines(name, parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for word, command in action.choices.items():
                yield from command_lines(f"{name} {word}", command)
        elif action.dest != "help":
            choices = f" {{{','.join(map(str, action.choices))}}}" if action.choices else ""
            yield f"{name} {' '.join(action.option_strings) or action.dest.upper()}{choices}"


def public_lines():
    modules = [importlib.import_module("ts_wire" + suffix) for suffix in MODULES]
    found = {f"{m.__name__}.{name}": getattr(m, name) for m in modules for name in m.__all__}
    classes = [value for value in found.values() if inspect.isclass(value)]
    for name, value in sorted(found.items()):
        if inspect.isclass(value):
            yield from class_lines(name, value, classes)
        else:
            yield name + (parameters(value) if inspect.isfunction(inspect.unwrap(value)) else "")
    for word in main.COMMANDS:
        lines = command_lines("ts-wire", main.parser_for(word))
        yield from (line for line in lines if line.startswith(f"ts-wire {word} "))


def test_the_public_names_are_the_pinned_ones():
    assert list(public_lines()) == PINNED.read_text().splitlines()


def test_only_released_classes_share_a_name():
    sources = "".join(path.read_text("utf-8") for path in (ROOT / "ts_wire").rglob("*.py"))
    names = Counter(re.findall(r"^class (\w+)", sources, re.M))
    assert {name: count for name, count in names.items() if count > 1} == dict.fromkeys(
        ["Decoder", "Encoder", "Finding"], 2
    )
