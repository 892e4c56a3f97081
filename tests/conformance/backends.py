"""The back ends that this machine can run."""

import contextlib
import os
from dataclasses import dataclass

import pytest
import torch

import ridgeline

# Odd, so that work does not divide evenly.
THREADS = 3


@dataclass(frozen=True)
class Backend:
    name: str
    device: str
    thorough: bool  # A slower instruction set shares its loops with the fastest, and gets a thinner matrix.

    def as_parameter(self, id=None):
        return pytest.param(self, id=id or self.name, marks=getattr(pytest.mark, self.device))

    @contextlib.contextmanager
    def selected(self):
        threads = torch.get_num_threads()
        torch.set_num_threads(THREADS if self.device == "cpu" else 1)
        if self.device == "cpu":
            ridgeline.select_cpu_backend(self.name)
        try:
            yield
        finally:
            torch.set_num_threads(threads)
            ridgeline.select_cpu_backend(os.environ.get("RIDGELINE_CPU") or CPUS[0].name)


CPUS = [Backend(name, "cpu", thorough=index == 0) for index, name in enumerate(ridgeline.cpu_backends())]
GPUS = [Backend("cuda", "cuda", thorough=True)] if torch.cuda.is_available() else []
BACKENDS = CPUS + GPUS
DEVICES = CPUS[:1] + GPUS
