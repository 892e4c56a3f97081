"""The entries. Every module here lists its own in `ENTRIES`, and is found by being here."""

import importlib
import pkgutil

import pytest

OPERATORS = {
    entry.name: entry
    for module in pkgutil.iter_modules(__path__)
    for entry in importlib.import_module(f"{__name__}.{module.name}").ENTRIES
}


def each_operator(condition=lambda operator: True):
    """Runs a test for every entry that meets the condition, with the operator's name in its id."""
    return pytest.mark.parametrize("operator", [entry for entry in OPERATORS.values() if condition(entry)], ids=repr)
