"""Loss modules."""

from typing import Any

import torch
from torch import Tensor

import ridgeline


class CrossEntropyLoss(torch.nn.CrossEntropyLoss):
    """torch.nn.CrossEntropyLoss, with the `softcap` of `ridgeline.cross_entropy`."""

    def __init__(self, *args: Any, softcap: float | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.softcap = softcap

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return ridgeline.cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
            softcap=self.softcap,
        )
