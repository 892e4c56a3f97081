"""Loads the native library and gives access to its back ends."""

import importlib
from typing import Any

import torch

__all__ = ["ArgumentError", "backend_name", "cpu_backends", "select_cpu_backend"]

# In the order of rl_dtype.
DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.int32, torch.int64, torch.uint8, torch.complex64)
_DEVICE_TYPES = {"cpu": 0, "cuda": 1}


class ArgumentError(RuntimeError, ValueError):
    """An argument does not fit. PyTorch raises one base or the other, so code written for it catches this too."""

    __module__ = "ridgeline"


class ArgumentTypeError(ArgumentError, TypeError):
    """For a dtype that newer versions of PyTorch refuse with a TypeError."""


native: Any = importlib.import_module("ridgeline.lib._native")
native.connect(torch.Tensor, torch.nn.Parameter, ArgumentError)

__version__: str = native.version()


def cpu_backends() -> list[str]:
    """The CPU back ends that this machine can run, fastest first."""
    names: str = native.cpu_backends()
    return names.split(",")


def select_cpu_backend(name: str) -> None:
    """Switches the whole process to one of `cpu_backends()`."""
    native.select_cpu_backend(name)


def backend_name(device_type: str) -> str:
    """The back end that serves "cpu" or "cuda", such as "avx2". Raises RuntimeError if there is none."""
    if device_type not in _DEVICE_TYPES:
        raise ArgumentError(f"backend_name: device_type must be 'cpu' or 'cuda', got {device_type!r}")
    name: str = native.backend_name(_DEVICE_TYPES[device_type])
    return name
