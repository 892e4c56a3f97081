"""Modules that run Ridgeline's operators. Those that PyTorch has are its subclasses and load its state_dict."""

from ridgeline.nn.attention import SelfAttention
from ridgeline.nn.hyper_connection import HyperConnection
from ridgeline.nn.losses import CrossEntropyLoss
from ridgeline.nn.mlp import SwiGLU
from ridgeline.nn.norms import GroupNorm, LayerNorm, RMSNorm

__all__ = ["CrossEntropyLoss", "GroupNorm", "HyperConnection", "LayerNorm", "RMSNorm", "SelfAttention", "SwiGLU"]
