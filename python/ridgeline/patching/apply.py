"""Patches a module by giving that instance a subclass with another `forward`.

The object, its parameters, children and hooks stay as they are, and no stock class changes.
"""

import functools
from typing import Any, ClassVar, SupportsIndex

from torch import nn

from ridgeline.patching.families import REPLACEMENTS
from ridgeline.patching.replacements import class_path
from ridgeline.patching.report import Entry, Report

# Nothing to gain in these, so they would only crowd the report.
_UNREPORTED = (nn.Linear, nn.Embedding, nn.Identity, nn.ModuleList, nn.ModuleDict, nn.ParameterDict, nn.Sequential)


class _Patched(nn.Module):
    stock_class: ClassVar[type]

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        if type(self) is not _patched_class(self.stock_class):
            return super().__reduce_ex__(protocol)
        # Pickle cannot find a class that was made at run time, so it is made again from the stock one.
        return _new_patched, (self.stock_class,), self.__getstate__()  # type: ignore[no-untyped-call]


@functools.cache
def _patched_class(stock: type) -> type[nn.Module]:
    members = {"forward": REPLACEMENTS[class_path(stock)].forward, "stock_class": stock}
    # The name stays: Transformers, PEFT and Accelerate pick modules by the name of their class.
    return type(stock.__name__, (stock, _Patched), members)


def _new_patched(stock: type) -> nn.Module:
    return object.__new__(_patched_class(stock))


def _stock_class(module: nn.Module) -> type:
    """Undoes our subclass, but not one that another library has put on top of it."""
    return vars(type(module)).get("stock_class", type(module)) if isinstance(module, _Patched) else type(module)


def _modules(function: str, model: nn.Module) -> list[tuple[str, nn.Module]]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{function}: model must be a torch.nn.Module, not {type(model).__name__}")
    return list(model.named_modules())


def _obstacle(module: nn.Module) -> str | None:
    stock = _stock_class(module)
    if class_path(stock) not in REPLACEMENTS:
        return "no replacement for this class"
    if "forward" in vars(module) and type(module) is stock:
        return "another library has replaced its forward"
    return REPLACEMENTS[class_path(stock)].obstacle(module)


def patch(model: nn.Module) -> Report:
    """Makes the norms and gated MLPs of this one model run on Ridgeline. Doing it again changes nothing."""
    report = Report()
    absorbed: set[nn.Module] = set()  # a replaced module's activation
    for name, module in _modules("patch", model):
        stock = _stock_class(module)
        if reason := _obstacle(module):
            if stock not in _UNREPORTED and module not in absorbed:
                report.skipped[name] = Entry(stock.__name__, reason)
            continue
        module.__class__ = _patched_class(stock)
        report.replaced[name] = Entry(stock.__name__, REPLACEMENTS[class_path(stock)].operator)
        absorbed.update(child for child in module.children() if not child.state_dict())
    return report


def unpatch(model: nn.Module) -> Report:
    """Gives every patched module its stock `forward` back."""
    report = Report()
    for name, module in _modules("unpatch", model):
        if not isinstance(module, _Patched):
            continue
        stock = module.stock_class
        if type(module) is _patched_class(stock) and "forward" not in vars(module):
            module.__class__ = stock
            report.replaced[name] = Entry(stock.__name__, "its stock forward")
        else:
            report.skipped[name] = Entry(stock.__name__, "another library has wrapped it since; undo that first")
    return report
