"""The forward passes that patched modules run. Each reads the stock module's own attributes on every call."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

import ridgeline


@dataclass(frozen=True)
class Replacement:
    operator: str
    forward: Callable[..., Any]
    obstacle: Callable[[nn.Module], str | None] = lambda _: None
    """Says why one module of the right class must be left alone."""


def class_path(cls: type) -> str:
    return f"{cls.__module__}.{cls.__name__}"


def _in_dtype_of(source: Tensor, result: Tensor) -> Tensor:
    """Autocast may widen a norm's result, which the stock modules narrow again."""
    return result if result.dtype == source.dtype else result.to(source.dtype)


def _llama_norm(self: Any, hidden_states: Tensor) -> Tensor:
    weight, eps = self.weight, self.variance_epsilon
    if weight.dtype != hidden_states.dtype:  # the stock product promotes, and the next layer expects that
        promoted: Tensor = weight * _in_dtype_of(
            hidden_states, ridgeline.rms_norm(hidden_states, weight.shape, None, eps)
        )
        return promoted
    normed = ridgeline.rms_norm(hidden_states, weight.shape, weight, eps, round_before_weight=True)
    return _in_dtype_of(hidden_states, normed)


def _gemma_norm(self: Any, x: Tensor) -> Tensor:
    weight = self.weight
    return _in_dtype_of(x, ridgeline.rms_norm(x, weight.shape, weight, self.eps, weight_offset=1.0))


def _swiglu(gate: Tensor, up: Tensor | None) -> Tensor:
    return ridgeline.swiglu(gate, up)


def _geglu(gate: Tensor, up: Tensor | None, approximate: str) -> Tensor:
    return ridgeline.geglu(gate, up, approximate)


_GATES: Mapping[str, Callable[[Tensor, Tensor | None], Tensor]] = {
    "torch.nn.modules.activation.SiLU": _swiglu,
    "transformers.activations.SiLUActivation": _swiglu,
    "transformers.activations.GELUActivation": functools.partial(_geglu, approximate="none"),
    "transformers.activations.GELUTanh": functools.partial(_geglu, approximate="tanh"),
    "transformers.activations.NewGELUActivation": functools.partial(_geglu, approximate="tanh"),
}


def _is_hooked(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def _gate(activation: nn.Module, gate: Tensor, up: Tensor | None) -> Tensor:
    """`activation(gate) * up`; without `up`, they are the halves of `gate`."""
    fused = _GATES.get(class_path(type(activation)))
    if fused is not None and not _is_hooked(activation):
        return fused(gate, up)
    if up is None:
        gate, up = gate.chunk(2, -1)
    product: Tensor = activation(gate) * up
    return product


def _gated_mlp(self: Any, x: Tensor) -> Any:
    return self.down_proj(_gate(self.act_fn, self.gate_proj(x), self.up_proj(x)))


def _packed_mlp(self: Any, hidden_states: Tensor) -> Any:
    return self.down_proj(_gate(self.activation_fn, self.gate_up_proj(hidden_states), None))


def _unknown_activation(attribute: str, mlp: nn.Module) -> str | None:
    activation = type(getattr(mlp, attribute))
    return None if class_path(activation) in _GATES else f"no fused form of its activation, {activation.__name__}"


LLAMA_NORM = Replacement("rms_norm", _llama_norm)
GEMMA_NORM = Replacement("rms_norm", _gemma_norm)
GATED_MLP = Replacement("swiglu or geglu", _gated_mlp, functools.partial(_unknown_activation, "act_fn"))
PACKED_MLP = Replacement("swiglu or geglu", _packed_mlp, functools.partial(_unknown_activation, "activation_fn"))
