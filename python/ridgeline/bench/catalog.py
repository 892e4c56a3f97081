"""Finds the operators in `ridgeline.bench.cases` and picks cases from them."""

import functools
import importlib
import pkgutil
from collections.abc import Mapping, Sequence

import torch

from ridgeline.bench import cases
from ridgeline.bench.case import Case, Operator, UsageError


@functools.cache
def operators() -> Mapping[str, Operator]:
    families = [
        importlib.import_module(f"{cases.__name__}.{file.name}") for file in pkgutil.iter_modules(cases.__path__)
    ]
    return {item.name: item for family in families for item in vars(family).values() if isinstance(item, Operator)}


def find(name: str) -> Operator:
    if name not in operators():
        raise UsageError(f"unknown operator {name!r}; choose from: {', '.join(sorted(operators()))}")
    return operators()[name]


def parse(title: str) -> Case:
    name, *words = title.split() or [""]
    return find(name).case(" ".join(words))


def built_in(names: Sequence[str], device: torch.device, quick: bool) -> list[Case]:
    """The cases of the named operators, or of all. A named operator gives at least one, even when `quick`."""
    chosen: list[Case] = []
    for operator in map(find, dict.fromkeys(names) or operators()):
        texts = list(operator.targets(device))
        if quick:
            texts = list(operator.quick) or (texts[:1] if names else [])
        chosen += map(operator.case, texts)
    return chosen
