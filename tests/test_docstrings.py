"""Every public name has a docstring that gives its arguments and an example, and the examples run."""

import doctest
import inspect
import re
from importlib import import_module

import numpy as np
import pytest

import moose_py as pm
from tests.golden.interface import RETURNED_CLASSES, members

MODULES = ["moose_py", "moose_py.predictors", "moose_py.debug"]


def public_names():
    """The functions and classes of the public modules. A dtype such as `pm.int32` is a value of its class."""
    found = {f"returned.{cls.__name__}": cls for cls in RETURNED_CLASSES}
    for module in map(import_module, MODULES):
        found |= {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}
    first_names = {}
    for name, value in found.items():
        if inspect.isroutine(value) or inspect.isclass(value):
            first_names.setdefault(value, name)
    return {name: value for value, name in first_names.items()}


def public_members(cls):
    return {
        name: member
        for name, member in members(cls).items()
        if not name.startswith("_") and (inspect.isroutine(member) or inspect.isdatadescriptor(member))
        if not inspect.ismemberdescriptor(member) and name not in getattr(cls, "_fields", ())  # which `Args:` describes
    }


def inherits_public_constructor(value):
    """Whether a class takes the same arguments as a public base, which describes them."""
    return inspect.isclass(value) and any(
        base in NAMES.values() and base.__init__ is value.__init__ and base.__new__ is value.__new__
        for base in value.__bases__
    )


def parameters(value):
    if not callable(value):  # a property
        return []
    try:
        names = inspect.signature(value).parameters
    except ValueError:  # an exception that takes what its base in Python takes
        return []
    return [name for name in names if name not in ("self", "cls") and not name.startswith("_")]


def faults_of(name, value):
    text = inspect.getdoc(value) or ""
    if not re.match(r"[A-Z`].*\.$", text.split("\n\n")[0], re.DOTALL):
        yield f"{name} does not open with a sentence"
    section = re.search(r"^Args:\n((?: .*\n?)+)", text, re.MULTILINE)
    described = re.findall(r"^    \**(\w+): \S", section[1], re.MULTILINE) if section else []
    if section or not inherits_public_constructor(value):
        yield from (f"{name} does not describe `{each}`" for each in parameters(value) if each not in described)
    taken = inspect.signature(value).parameters if described and callable(value) else {}
    if not any(each.kind is each.VAR_KEYWORD for each in taken.values()):
        yield from (f"{name} describes `{each}`, which it does not take" for each in described if each not in taken)


NAMES = public_names()


@pytest.mark.parametrize("name", NAMES)
def test_a_public_name_is_described_and_its_example_runs(name, tmp_path, monkeypatch):
    value = NAMES[name]
    described = {name: value}
    if inspect.isclass(value):
        described |= {f"{name}.{key}": member for key, member in public_members(value).items()}
    assert [fault for entry in described.items() for fault in faults_of(*entry)] == []
    assert ">>>" in value.__doc__, f"{name} has no example"

    monkeypatch.chdir(tmp_path)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for key, each in described.items():
        if key == name or key.rpartition(".")[2] in vars(value):  # an inherited example runs with its own class
            runner.run(doctest.DocTestParser().get_doctest(inspect.getdoc(each), {"pm": pm, "np": np}, key, None, 0))
    assert runner.tries > 0 and runner.failures == 0
